"""llama.cpp's KV cache, addressed by sequence."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from worker.buffers import take_buffer
from worker.engine import native
from worker.engine.interface import Capabilities, SavedState
from worker.engine.library import constant, llama_cpp
from worker.engine.native import Pointer


class KvCache:
    """The `Memory` of one context. That protocol, in `interface.py`, documents the methods."""

    def __init__(self, context: Pointer, capabilities: Capabilities) -> None:
        self._context = context
        self._capabilities = capabilities
        self._memory = llama_cpp.llama_get_memory(context)
        self._empty_state: SavedState | None = None
        self._far_window: SavedState | None = None

    def prepare_drop_partial(self, decode_at: Callable[[int], None]) -> None:
        """Make the partial states that `drop_partial` loads, while the cache is empty.

        llama.cpp has no call that drops only a recurrent state or a window, but a load replaces
        them. An empty state drops a recurrent one. It leaves a window alone, so that is replaced
        with one cell beyond every real position. `decode_at` puts a token there, in sequence 0.
        """
        self._empty_state = self.save(0, partial=True)
        if self._capabilities.window:
            decode_at(self._capabilities.n_ctx)
            self.load(0, self._empty_state, partial=True)
            self._far_window = self.save(0, partial=True)
            self.clear(0)

    def length(self, sequence: int) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def clear(self, sequence: int) -> None:
        if self._memory:
            llama_cpp.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def truncate(self, sequence: int, n: int) -> bool:
        if n >= self.length(sequence):
            return True
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, sequence)
        if oldest > max(0, n - max(self._capabilities.window, 1)):
            return False
        return self.roll_back(sequence, n)

    def roll_back(self, sequence: int, n: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, sequence, n, -1))

    def rewind(self, sequence: int, n: int, partial_state: SavedState) -> bool:
        loaded = self.load(sequence, partial_state, partial=True)
        return loaded and self.roll_back(sequence, n)

    def share(self, source: int, target: int, start: int = -1, end: int = -1) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)

    def snapshot(self, source: int, target: int) -> None:
        end = self.length(source)
        self.share(source, target, max(end - self._capabilities.window, 0), end)

    def drop_partial(self, sequence: int) -> bool:
        assert self._empty_state is not None
        if self._far_window is None:
            return self.load(sequence, self._empty_state, partial=True)
        loaded = self.load(sequence, self._far_window, partial=True)
        return loaded and self.roll_back(sequence, self._capabilities.n_ctx)

    def cut(self, sequence: int, start: int, n: int) -> bool:
        if not (self._capabilities.rewinds and llama_cpp.llama_memory_can_shift(self._memory)):
            return False
        llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, start + n)
        llama_cpp.llama_memory_seq_add(self._memory, sequence, start + n, -1, -n)
        return True

    def wait(self) -> None:
        llama_cpp.llama_synchronize(self._context)

    def size(self, sequence: int, *, partial: bool = False) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, sequence, _flags(partial)))

    def save(self, sequence: int, *, partial: bool = False) -> SavedState:
        state = take_buffer(self.size(sequence, partial=partial))
        self.save_into(sequence, state, partial=partial)
        return state

    def save_into(self, sequence: int, state: SavedState, *, partial: bool = False) -> None:
        llama_cpp.llama_state_seq_get_data_ext(
            self._context, _address(state), len(state), sequence, _flags(partial)
        )

    def load(self, sequence: int, state: SavedState, *, partial: bool = False) -> bool:
        if not partial:
            self.clear(sequence)
        with native.captured_errors():
            read = llama_cpp.llama_state_seq_set_data_ext(
                self._context, _address(state), len(state), sequence, _flags(partial)
            )
        if not read:
            self.clear(sequence)
        return bool(read)


def _flags(partial: bool) -> int:
    return constant("LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY") if partial else 0


def _address(state: SavedState) -> Any:
    return np.frombuffer(state, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
