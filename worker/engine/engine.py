"""A model and its context: run a plan, or embed a batch."""

import ctypes
import time
from collections.abc import Sequence

import llama_cpp
import numpy as np

from protocol.model import Adapter, ModelInfo, Pooling
from protocol.tasks import Scales
from worker.engine import native
from worker.engine.batch import Batch
from worker.engine.cache import KvCache
from worker.engine.candidates import Candidates, Logits
from worker.engine.context import create_context
from worker.engine.native import EngineError, c_array
from worker.engine.plan import CacheFull, Chunk, Plan
from worker.engine.splitting import checks_worth_a_batch, split
from worker.engine.vocabulary import Vocabulary
from worker.engine.weights import Weights
from worker.settings.model import MAX_SLOTS, Switch
from worker.settings.spec import Spec

_SPARE_OUTPUTS = 64  # rows of logits beyond one a slot, for drafts and for scoring prompts
_SEQUENCES_A_SLOT = 4


def _spare_sequences(spec: Spec, n_outputs: int) -> range:
    """For caches that lost their slot. Only flash attention passes over their cells for free."""
    settings, sizes = spec.settings, spec.sizes
    if not settings.generates or settings.flash_attention is Switch.OFF:
        return range(0)
    end = min(_SEQUENCES_A_SLOT * sizes.n_slots, n_outputs, sizes.n_ubatch, MAX_SLOTS)
    return range(sizes.n_slots, end)


class Engine:
    def __init__(self, spec: Spec, path: str) -> None:
        self._spec = spec
        self._weights = Weights(path, spec)
        self.vocabulary = Vocabulary(self._weights)
        self.candidates = Candidates(self.vocabulary.size)
        sizes = spec.sizes
        self._encodes = not spec.settings.generates
        if not self._encodes and llama_cpp.llama_model_has_encoder(self._weights.pointer):
            raise EngineError(f"{path} is an encoder-decoder model, which is not supported")
        self.n_outputs = sizes.n_batch
        if not self._encodes:
            self.n_outputs = min(sizes.n_slots + _SPARE_OUTPUTS, sizes.n_batch)
        shares_on_cpu = sizes.unified and self._weights.rewinds and not spec.placement.devices
        spare = _spare_sequences(spec, self.n_outputs) if shares_on_cpu else range(0)
        self._context = create_context(
            self._weights, spec, self.n_outputs, sizes.n_slots + len(spare)
        )
        self.n_batch: int = llama_cpp.llama_n_batch(self._context)
        self.n_ubatch: int = llama_cpp.llama_n_ubatch(self._context)
        self.cache = KvCache(self._weights, self._context, sizes.unified, spare)
        self._batch = Batch(self.n_batch, sizes.n_slots)
        self._adapters = [self._weights.load_adapter(a.path) for a in spec.settings.all_adapters]
        self._scales: Scales = ()
        self._pooling = Pooling(max(llama_cpp.llama_pooling_type(self._context), 0))
        self._n_embd: int = llama_cpp.llama_model_n_embd_out(self._weights.pointer)
        self._most_checks: int | None = None
        if shares_on_cpu:
            self._most_checks = checks_worth_a_batch(
                llama_cpp.llama_model_n_params(self._weights.pointer),
                llama_cpp.llama_model_n_head(self._weights.pointer),
                llama_cpp.llama_model_n_layer(self._weights.pointer),
            )
        self._logits_address = 0
        self._logits = np.empty((0, 0), np.float32)

    def run(self, plan: Plan) -> list[Logits]:
        """The logits that each chunk asked for, a row a token. The next run overwrites them."""
        if self._most_checks is not None and len(plan.chunks) > 1:
            batches = split(plan.chunks, self._most_checks)
            if len(batches) > 1:
                return self._run_in_turn(plan, batches)
        return self._run_batch(plan)

    def embed(self, inputs: Sequence[list[int]], scales: Scales) -> list[bytes]:
        """Each input's pooled vector, its score, or without pooling a vector for each token."""
        chunks = [Chunk(sequence, 0, own, len(own)) for sequence, own in enumerate(inputs)]
        self._decode(Plan(chunks, scales))
        width = 1 if self._pooling is Pooling.RANK else self._n_embd
        outputs, row = [], 0
        for sequence, own in enumerate(inputs):
            if self._pooling is Pooling.NONE:
                rows = range(row, row := row + len(own))
                vectors = [llama_cpp.llama_get_embeddings_ith(self._context, i) for i in rows]
            else:
                vectors = [llama_cpp.llama_get_embeddings_seq(self._context, sequence)]
            outputs.append(b"".join(ctypes.string_at(vector, 4 * width) for vector in vectors))
            self.cache.clear(sequence)
        return outputs

    def warm_up(self) -> float:
        """Decode, so that a broken build or device fails now. Returns the seconds it took."""
        started, tokens = time.monotonic(), [0, 0][: self.n_batch]
        if self._encodes:
            self.embed([tokens], ())
        else:
            self.run(Plan([Chunk(0, 0, tokens, 1)], ()))
            self.cache.clear(0)
        return time.monotonic() - started

    def info(self, fingerprint: str) -> ModelInfo:
        settings, sizes, weights = self._spec.settings, self._spec.sizes, self._weights
        n_ctx_train = llama_cpp.llama_model_n_ctx_train(weights.pointer)
        n_ctx = min(sizes.n_ctx, n_ctx_train or sizes.n_ctx)
        return ModelInfo(
            path=self._spec.path,
            fingerprint=fingerprint,
            purpose=settings.purpose,
            pooling=self._pooling,
            n_slots=sizes.n_slots,
            n_ctx=min(n_ctx, self.n_ubatch) if self._encodes else n_ctx,
            n_ctx_total=sizes.n_ctx_total,
            n_ctx_train=n_ctx_train,
            n_batch=self.n_batch,
            n_embd=self._n_embd,
            n_params=llama_cpp.llama_model_n_params(weights.pointer),
            n_bytes=llama_cpp.llama_model_size(weights.pointer),
            vocabulary=self.vocabulary.info(),
            chat_template=weights.template(),
            tool_template=weights.template("tool_use"),
            rerank_template=weights.template("rerank"),
            second_segment_offset=int(weights.metadata("slotpool.second_segment_offset") or 0),
            adapters=tuple(
                Adapter(adapter.path, 0.0) if settings.adapters_off else adapter
                for adapter in settings.all_adapters
            ),
            defaults=weights.recommended_params(),
            speculates=settings.speculation and self.cache.rewinds and not self._encodes,
            saves_slots=bool(settings.slot_save_path),
            build=native.build(),
        )

    def _run_in_turn(self, plan: Plan, batches: list[list[Chunk]]) -> list[Logits]:
        outputs: dict[int, Logits] = {}
        try:
            for batch in batches:
                for chunk, rows in zip(
                    batch, self._run_batch(Plan(batch, plan.scales)), strict=True
                ):
                    outputs[chunk.sequence] = rows.copy()
        except CacheFull:
            for chunk in plan.chunks:
                self.cache.truncate(chunk.sequence, chunk.position)
            raise
        return [outputs[chunk.sequence] for chunk in plan.chunks]

    def _run_batch(self, plan: Plan) -> list[Logits]:
        self._decode(plan)
        if any(chunk.n_outputs for chunk in plan.chunks):
            self._view_logits()
        else:
            llama_cpp.llama_synchronize(self._context)  # so that the step's time is its own
        outputs, row = [], 0
        for chunk in plan.chunks:
            outputs.append(self._logits[row : row + chunk.n_outputs])
            row += chunk.n_outputs
        return outputs

    def _decode(self, plan: Plan) -> None:
        if plan.scales != self._scales:
            self._apply_adapters(plan.scales)
        status = llama_cpp.llama_decode(self._context, self._batch.fill(plan.chunks))
        if status == 1:
            raise CacheFull
        if status:
            raise EngineError(f"llama.cpp failed to decode, with status {status}")

    def _apply_adapters(self, scales: Scales) -> None:
        used = {index: scale for index, scale in enumerate(scales) if scale}
        adapters = c_array(llama_cpp.llama_adapter_lora_p_ctypes, [self._adapters[i] for i in used])
        llama_cpp.llama_set_adapters_lora(
            self._context, adapters, len(used), c_array(ctypes.c_float, [*used.values()])
        )
        self._scales = scales

    def _view_logits(self) -> None:
        """Rows past this step's outputs may lie outside llama.cpp's buffer, and are never read."""
        pointer = llama_cpp.llama_get_logits(self._context)
        if (where := ctypes.addressof(pointer.contents)) != self._logits_address:
            self._logits = np.ctypeslib.as_array(pointer, (self.n_outputs, self.vocabulary.size))
            self._logits_address = where
