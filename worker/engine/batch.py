"""llama.cpp's `llama_batch`, allocated once and filled through numpy."""

import ctypes
from collections.abc import Sequence

import numpy as np

from worker.engine.interface import States
from worker.engine.library import llama_cpp
from worker.engine.native import Pointer
from worker.engine.plan import Chunk


class Batch:
    """The input of `llama_decode`. An MTP head's also has a row of `states` for each token."""

    def __init__(self, capacity: int, n_sequences: int, states: States | None = None) -> None:
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._output_flags = np.zeros(capacity, np.int8)
        self._ones = np.ones(capacity, np.int32)
        # Each token points at the id of its one sequence.
        self._ids = np.arange(n_sequences, dtype=np.int32)
        self._id_addresses = np.zeros(capacity, np.uintp)
        self.n_outputs = 0
        self._ids_address = self._ids.ctypes.data
        integers = ctypes.POINTER(ctypes.c_int32)
        self._struct = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(integers),
            pos=self._positions.ctypes.data_as(integers),
            n_seq_id=self._ones.ctypes.data_as(integers),
            seq_id=self._id_addresses.ctypes.data_as(ctypes.POINTER(integers)),
            logits=self._output_flags.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )
        if states is not None:
            self._struct.embd = states.ctypes.data_as(ctypes.POINTER(ctypes.c_float))

    def fill(self, chunks: Sequence[Chunk]) -> Pointer:
        """Write the chunks into the buffers, and return the struct that points at them."""
        tokens: list[int] = []
        positions: list[int] = []
        addresses: list[int] = []
        output_flags: list[int] = []
        for sequence, position, chunk_tokens, n_outputs, n_padding in chunks:
            n_tokens = len(chunk_tokens)
            if n_tokens == n_outputs == 1 and not n_padding:  # a fast path for nearly all chunks
                tokens += chunk_tokens
                positions.append(position)
                addresses.append(self._ids_address + 4 * sequence)
                output_flags.append(1)
                continue
            width = n_tokens + n_padding
            tokens += chunk_tokens + chunk_tokens[-1:] * n_padding
            positions += range(position, position + width)
            addresses += [self._ids_address + 4 * sequence] * width
            output_flags += [0] * (n_tokens - n_outputs) + [1] * n_outputs + [0] * n_padding
        self.n_outputs = output_flags.count(1)
        n = self._struct.n_tokens = len(tokens)
        self._tokens[:n] = tokens
        self._positions[:n] = positions
        self._id_addresses[:n] = addresses
        self._output_flags[:n] = output_flags
        return self._struct

    def set_tokens(self, tokens: list[int]) -> None:
        self._tokens[: len(tokens)] = tokens
