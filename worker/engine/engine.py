"""A model and its context: launch a plan and collect its logits, or embed a batch."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from functools import partial

import llama_cpp
import numpy as np

from protocol.costs import Costs
from protocol.drafts import DraftSource
from protocol.launch.spec import Spec
from protocol.model import Adapter, ModelInfo, Pooling
from protocol.tasks import Scales
from worker.engine import native
from worker.engine.batch import Batch
from worker.engine.cache import KvCache
from worker.engine.calibration import calibrate
from worker.engine.capabilities import capabilities_of, decodes_ahead, picks_on_device
from worker.engine.comparison import Comparison
from worker.engine.context import as_granted, create_context
from worker.engine.folds import FoldedCache
from worker.engine.interface import HostRows, Memory, Outputs
from worker.engine.media_batch import MediaBatch
from worker.engine.native import EngineError, Pointer, c_array
from worker.engine.plan import Chunk, EncodedSpan, Plan
from worker.engine.top_k import DeviceTopK
from worker.engine.vocabulary import Vocabulary
from worker.engine.weights import Weights

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, spec: Spec, path: str, *, drafts: bool = False) -> None:
        """An engine that `drafts` gives whole rows, and keeps no cache beyond its slots."""
        self._spec = spec
        self.weights = Weights(path, spec.parts(path), spec.settings.metadata_overrides, spec)
        self.vocabulary = Vocabulary(self.weights)
        self._encodes = not spec.settings.generates
        if not self._encodes and llama_cpp.llama_model_has_encoder(self.weights.pointer):
            raise EngineError(f"{path} is an encoder-decoder model, which is not supported")
        serves = not (self._encodes or drafts)
        picks = serves and picks_on_device(spec)
        wanted = capabilities_of(spec, self.weights, picks=picks, keeps=serves)
        self.context = create_context(self.weights, spec, wanted)
        self.capabilities = capabilities = as_granted(wanted, self.context)
        self.wanted_rollback = wanted.n_rollback
        self._top_k: DeviceTopK | None = None
        self._decodes_ahead = decodes_ahead(spec, self.weights)
        self.n_batch: int = llama_cpp.llama_n_batch(self.context)
        self.n_ubatch: int = llama_cpp.llama_n_ubatch(self.context)
        cache, folds = (
            KvCache(self.context, capabilities),
            spec.projector_path and self.weights.mrope,
        )
        self._folded = FoldedCache(cache) if folds else None
        self.cache: Memory = self._folded or cache
        self._media_batch = MediaBatch(self.context, self._folded)
        self._batch = Batch(self.n_batch, capabilities.n_slots)
        self._adapters = [
            self.weights.load_adapter(adapter.path, spec.parts(adapter.path)[0])
            for adapter in spec.settings.all_adapters
        ]
        self._scales: Scales = ()
        self._pooling = Pooling(max(llama_cpp.llama_pooling_type(self.context), 0))
        self._n_embd: int = llama_cpp.llama_model_n_embd_out(self.weights.pointer)
        self._logits_address = 0
        self._rows = HostRows([])
        if capabilities.scratch is not None and not capabilities.rewinds:
            cache.prepare_blocks(
                lambda position: self.launch(Plan([Chunk(0, position, [0], 1)], ()))
            )
        if picks:
            self._use_fast_paths()

    def launch(self, plan: Plan) -> None:
        if plan.scales != self._scales:
            self._apply_adapters(plan.scales)
        if not plan.media:
            self._decode(self._fill(plan))
            return
        self._batch.n_outputs = sum(chunk.n_outputs for chunk in plan.chunks)
        causal = self._encodes or all(span.encoded.causal for span in plan.media)
        self._decoded(self._media_batch.decode(plan, causal=causal))

    @property
    def decodes_ahead(self) -> bool:
        return self._top_k is not None and self._decodes_ahead

    def launch_prompt_behind(self, plan: Plan, read: Callable[[Outputs], object]) -> None:
        assert self._top_k

        def pick(outputs: Outputs) -> list[int]:
            read(outputs)
            return []

        # llama.cpp calls back only for a token with an output, so the last one gets one.
        [chunk], n_rows = plan.chunks, self._batch.n_outputs
        batch = self._fill(plan._replace(chunks=[chunk._replace(n_outputs=1)]))
        self._top_k.decode_ahead(partial(self._decode, batch), n_rows, 1, pick)

    def launch_behind(self, plan: Plan, pick: Callable[[Outputs], list[int]]) -> None:
        n_rows, batch = self._batch.n_outputs, self._fill(plan)
        if self._top_k and self._decodes_ahead:
            self._top_k.decode_ahead(partial(self._decode, batch), n_rows, len(plan.chunks), pick)
        else:
            self._batch.set_tokens(pick(self._collect(n_rows)))
            self._decode(batch)

    def collect(self) -> Outputs:
        return self._collect(self._batch.n_outputs)

    def _collect(self, n_rows: int) -> Outputs:
        if self._top_k:
            self._top_k.collect(n_rows)
            return self._top_k
        pointer = llama_cpp.llama_get_logits(self.context)
        if (where := ctypes.addressof(pointer.contents)) != self._logits_address:
            # Rows past this step's outputs may lie outside llama.cpp's buffer, and are never read.
            shape = self.capabilities.n_outputs, self.vocabulary.size
            self._rows, self._logits_address = (
                HostRows(np.ctypeslib.as_array(pointer, shape)),
                where,
            )
        return self._rows

    def embed(
        self, inputs: Sequence[list[int]], scales: Scales, media: tuple[EncodedSpan, ...] = ()
    ) -> list[bytes]:
        """Each input's pooled vector, its score, or without pooling a vector for each token."""
        chunks = [Chunk(sequence, 0, own, len(own)) for sequence, own in enumerate(inputs)]
        self.launch(Plan(chunks, scales, media))
        width = 1 if self._pooling is Pooling.RANK else self._n_embd
        outputs, row = [], 0
        for sequence, own in enumerate(inputs):
            if self._pooling is Pooling.NONE:
                rows = range(row, row := row + len(own))
                vectors = [llama_cpp.llama_get_embeddings_ith(self.context, i) for i in rows]
            else:
                vectors = [llama_cpp.llama_get_embeddings_seq(self.context, sequence)]
            outputs.append(b"".join(ctypes.string_at(vector, 4 * width) for vector in vectors))
            self.cache.clear(sequence)
        return outputs

    def warm_up(self) -> None:
        """Decode, so that a broken build or device fails now, and no buffer has to grow later."""
        capabilities = self.capabilities
        if self._encodes:
            self.embed([[0, 0][: self.n_batch]], ())
            return
        n_rows = (
            min(capabilities.n_outputs, capabilities.n_ubatch) if capabilities.asynchronous else 1
        )
        n_sequences = min(capabilities.n_slots, n_rows)
        width = min(n_rows // n_sequences, capabilities.n_outputs_each, capabilities.n_ctx)
        self.launch(Plan([Chunk(id, 0, [0] * width, width) for id in range(n_sequences)], ()))
        self.collect()
        for id in range(n_sequences):
            self.cache.clear(id)

    def calibrate(self) -> Costs:
        return calibrate(self, self.vocabulary.size, self.weights.cell_ratio)

    def info(self, fingerprint: str) -> ModelInfo:
        settings, sizes, weights = self._spec.settings, self._spec.sizes, self.weights
        n_ctx = self.capabilities.n_ctx
        sources = self._spec.draft_sources if self.capabilities.speculates else frozenset()
        return ModelInfo(
            path=self._spec.path,
            fingerprint=fingerprint,
            purpose=settings.purpose,
            pooling=self._pooling,
            n_slots=sizes.n_slots,
            n_ctx=min(n_ctx, self.n_ubatch) if self._encodes else n_ctx,
            n_ctx_total=sizes.n_ctx_total,
            n_ctx_train=weights.n_ctx_train,
            n_batch=self.n_batch,
            n_embd=self._n_embd,
            n_params=llama_cpp.llama_model_n_params(weights.pointer),
            n_bytes=weights.n_bytes,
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
            speculates=bool(sources),
            saves_slots=bool(settings.slot_save_path),
            build=native.build(),
            file_type=(
                llama_cpp.llama_ftype_name(llama_cpp.llama_model_ftype(weights.pointer)) or b""
            ).decode(),
            learns_replies=DraftSource.REPLIES in sources,
        )

    def _use_fast_paths(self) -> None:
        """Turn on top-k on the device and the launch ahead, if they agree with plain decoding."""
        capabilities, n_vocab = self.capabilities, self.vocabulary.size
        comparison = Comparison(self, n_vocab)
        self._top_k = DeviceTopK(
            self.context, capabilities.n_slots, capabilities.n_outputs, n_vocab
        )
        if not comparison.top_k_agrees():
            self._top_k.detach()
            self._top_k = None
            log.warning("top-k on the device differs from plain decoding, so it is turned off")
        elif self._decodes_ahead and not comparison.launch_ahead_agrees():
            self._decodes_ahead = False
            log.warning("a step launched ahead differs from plain decoding, so none is launched so")

    def _fill(self, plan: Plan) -> Pointer:
        return self._batch.fill(self._folded.placed(plan.chunks) if self._folded else plan.chunks)

    def _decode(self, batch: Pointer) -> None:
        self._decoded(llama_cpp.llama_decode(self.context, batch))

    def _decoded(self, status: int) -> None:
        if status:
            raise EngineError(f"llama.cpp failed to decode, with status {status}")
        if not self.capabilities.asynchronous:  # so that all of the step's time is spent here
            llama_cpp.llama_synchronize(self.context)

    def _apply_adapters(self, scales: Scales) -> None:
        used = {index: scale for index, scale in enumerate(scales) if scale}
        adapters = c_array(llama_cpp.llama_adapter_lora_p_ctypes, [self._adapters[i] for i in used])
        llama_cpp.llama_set_adapters_lora(
            self.context, adapters, len(used), c_array(ctypes.c_float, [*used.values()])
        )
        self._scales = scales
