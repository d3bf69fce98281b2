"""A batch with encoded media in it, which llama.cpp takes an entry at a time."""

import ctypes

import llama_cpp
import numpy as np

from worker.engine.folds import FoldedCache
from worker.engine.native import Pointer
from worker.engine.plan import Chunk, Plan

_FLOATS, _POSITIONS = ctypes.POINTER(ctypes.c_float), ctypes.POINTER(ctypes.c_int32)


class MediaBatch:
    def __init__(self, context: Pointer, folded: FoldedCache | None) -> None:
        self._context, self._folded = context, folded
        self._batch = llama_cpp.llama_batch_ext_init(context)

    def decode(self, plan: Plan, *, causal: bool) -> int:
        """Returns llama.cpp's status."""
        if self._folded:
            self._folded.book(plan)
        llama_cpp.llama_batch_ext_clear(self._batch)
        for chunk in plan.chunks:
            self._add(chunk, plan)
        if not causal:  # the switch is the whole context's
            llama_cpp.llama_set_causal_attn(self._context, False)
        status = llama_cpp.llama_process(
            self._context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch
        )
        if not causal:
            llama_cpp.llama_set_causal_attn(self._context, True)
        return int(status)

    def _position_of(self, sequence: int, cell: int) -> int:
        return self._folded.position_of(sequence, cell) if self._folded else cell

    def _add(self, chunk: Chunk, plan: Plan) -> None:
        batch, id, end = self._batch, chunk.sequence, chunk.position + len(chunk.tokens)
        spans = [span for span in plan.media if span.sequence == id]
        for cell, token in enumerate(chunk.tokens, chunk.position):
            if token >= 0:
                index = llama_cpp.llama_batch_ext_add_token(batch, id, token)
                position = np.array([self._position_of(id, cell)], np.int32)
            else:
                _, offset, encoded = next(s for s in spans if s.offset <= cell < s.end)
                row, start = encoded.rows[cell - offset], self._position_of(id, offset)
                entry = llama_cpp.llama_embd(row.ctypes.data_as(_FLOATS), 1, len(row))
                index = llama_cpp.llama_batch_ext_add_embd(batch, id, entry)
                position = encoded.positions[cell - offset] + start * encoded.moving[cell - offset]
            llama_cpp.llama_batch_ext_set_pos(batch, index, position.ctypes.data_as(_POSITIONS))
            if cell >= end - chunk.n_outputs:
                llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
