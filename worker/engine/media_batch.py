"""llama.cpp's `llama_batch_ext`, which can hold both tokens and encoded media."""

import ctypes

import numpy as np

from worker.engine.library import llama_cpp
from worker.engine.mrope import MropeCache
from worker.engine.native import Pointer
from worker.engine.plan import Chunk, Plan

_FLOATS = ctypes.POINTER(ctypes.c_float)
_POSITIONS = ctypes.POINTER(ctypes.c_int32)


class MediaBatch:
    """The batch for plans with media, which is filled one cell at a time."""

    def __init__(self, context: Pointer, mrope: MropeCache | None) -> None:
        self._context = context
        self._mrope = mrope
        self._batch = llama_cpp.llama_batch_ext_init(context)

    def decode(self, plan: Plan, *, causal: bool) -> int:
        """Decode a plan, and return llama.cpp's status."""
        if self._mrope:
            self._mrope.record_media(plan)
        llama_cpp.llama_batch_ext_clear(self._batch)
        for chunk in plan.chunks:
            self._add_chunk(chunk, plan)
        if not causal:  # the switch applies to the whole context
            llama_cpp.llama_set_causal_attn(self._context, False)
        status = llama_cpp.llama_process(
            self._context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch
        )
        if not causal:
            llama_cpp.llama_set_causal_attn(self._context, True)
        return int(status)

    def _position_of(self, sequence: int, cell: int) -> int:
        return self._mrope.position_of(sequence, cell) if self._mrope else cell

    def _add_chunk(self, chunk: Chunk, plan: Plan) -> None:
        batch = self._batch
        id = chunk.sequence
        first_output = chunk.position + len(chunk.tokens) - chunk.n_outputs
        spans = [span for span in plan.media if span.sequence == id]
        for cell, token in enumerate(chunk.tokens, chunk.position):
            if token >= 0:
                index = llama_cpp.llama_batch_ext_add_token(batch, id, token)
                position = np.array([self._position_of(id, cell)], np.int32)
            else:
                _, offset, encoded = next(s for s in spans if s.offset <= cell < s.end)
                row = encoded.rows[cell - offset]
                start = self._position_of(id, offset)
                entry = llama_cpp.llama_embd(row.ctypes.data_as(_FLOATS), 1, len(row))
                index = llama_cpp.llama_batch_ext_add_embd(batch, id, entry)
                position = encoded.positions[cell - offset] + start * encoded.moving[cell - offset]
            llama_cpp.llama_batch_ext_set_pos(batch, index, position.ctypes.data_as(_POSITIONS))
            if cell >= first_output:
                llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
