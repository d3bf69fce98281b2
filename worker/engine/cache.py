"""The KV cache, by sequence."""

import ctypes
from collections.abc import Callable

import llama_cpp
import numpy as np

from worker.engine import native
from worker.engine.native import Pointer
from worker.engine.weights import Weights

_WHOLE, _PARTIAL = 0, 1  # llama_state_seq_flags

State = bytes | bytearray | memoryview


class KvCache:
    def __init__(
        self, weights: Weights, context: Pointer, unified: bool, spare_sequences: range
    ) -> None:
        self._context, self._unified = context, unified
        self._memory = llama_cpp.llama_get_memory(context)
        self.window, self.rewinds = weights.window, weights.rewinds
        self.spare_sequences = spare_sequences  # beyond those of the slots
        self.on_full: Callable[[], bool] = lambda: False
        """Asked to free some cells when a state does not fit. False when it has no more to free."""

    def clear(self, sequence: int) -> None:
        if self._memory:
            llama_cpp.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def truncate(self, sequence: int, n: int) -> bool:
        """Keep the first n tokens. False if what they need is gone, and decoding on is wrong."""
        if n > llama_cpp.llama_memory_seq_pos_max(self._memory, sequence):
            return True
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, sequence)
        if oldest > max(0, n - max(self.window, 1)):
            return False
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, sequence, n, -1))

    def rewind(self, sequence: int, n: int, partial_state: State) -> bool:
        """Go back to the first n tokens, through a partial state that was saved there."""
        loaded = self.load(sequence, partial_state, partial=True)
        return loaded and bool(llama_cpp.llama_memory_seq_rm(self._memory, sequence, n, -1))

    def cut(self, sequence: int, start: int, n: int) -> bool:
        """Drop n tokens from the middle and close the gap. False if it cannot be done."""
        if not (self.rewinds and llama_cpp.llama_memory_can_shift(self._memory)):
            return False
        # Moving a cell moves it for every sequence that shares it, so take cells of its own first.
        if self._unified and not self.load(sequence, self.save(sequence)):
            return False
        llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, start + n)
        llama_cpp.llama_memory_seq_add(self._memory, sequence, start + n, -1, -n)
        return True

    def copy(self, source: int, target: int) -> None:
        """In a shared cache the two then share their cells.

        Between separate caches llama.cpp would put the copy off until the next decode, after any
        state that is saved or loaded in between. So that one goes through the host.
        """
        if self._unified:
            self.clear(target)
            llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        else:
            self._put({target: self.save(source)})

    def swap(self, first: int, second: int) -> None:
        """Between separate caches."""
        last = llama_cpp.llama_memory_seq_pos_max
        held = [sequence for sequence in (first, second) if last(self._memory, sequence) >= 0]
        states = {first + second - sequence: self.save(sequence) for sequence in held}
        self.clear(first)
        self.clear(second)
        self._put(states)

    def save(self, sequence: int, *, partial: bool = False) -> bytearray:
        """A sequence's state. A partial one holds only what cannot be rewound."""
        flags = _PARTIAL if partial else _WHOLE
        state = bytearray(llama_cpp.llama_state_seq_get_size_ext(self._context, sequence, flags))
        target = (ctypes.c_uint8 * len(state)).from_buffer(state)
        llama_cpp.llama_state_seq_get_data_ext(self._context, target, len(state), sequence, flags)
        return state

    def load(self, sequence: int, state: State, *, partial: bool = False) -> bool:
        """False, with the sequence left empty, when the state does not fit."""
        while not self._read(sequence, state, partial):
            if not self.on_full():
                return False
        return True

    def _read(self, sequence: int, state: State, partial: bool) -> bool:
        if not partial:
            self.clear(sequence)
        source = np.frombuffer(state, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        flags = _PARTIAL if partial else _WHOLE
        with native.captured_errors():
            read = llama_cpp.llama_state_seq_set_data_ext(
                self._context, source, len(state), sequence, flags
            )
        if not read:
            self.clear(sequence)
        return bool(read)

    def _put(self, states: dict[int, bytearray]) -> None:
        if not all(self.load(sequence, state) for sequence, state in states.items()):
            raise native.EngineError("llama.cpp cannot read back a sequence's state")
