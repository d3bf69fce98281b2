"""A model and its context: launch a plan and collect its logits, or embed a batch."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from protocol.costs import Costs
from protocol.drafts import DraftSource
from protocol.launch.engine import EngineError
from protocol.launch.spec import WorkerSpec
from protocol.model import ModelInfo, Pooling
from protocol.tasks import Scales
from worker.engine.batch import Batch
from worker.engine.cache import KvCache
from worker.engine.calibration import calibrate
from worker.engine.capabilities import can_decode_ahead, capabilities_of, uses_device_top_k
from worker.engine.comparison import Comparison
from worker.engine.context import create_context, with_granted_rollback
from worker.engine.interface import HostRows, Memory, Outputs
from worker.engine.library import ENGINE, constant, llama_cpp
from worker.engine.media_batch import MediaBatch
from worker.engine.mrope import MropeCache
from worker.engine.native import Pointer, c_array
from worker.engine.plan import Chunk, EncodedSpan, Plan
from worker.engine.top_k import DeviceTopK, is_top_k_available
from worker.engine.vocabulary import Vocabulary
from worker.engine.weights import Weights

log = logging.getLogger(__name__)

_POOLINGS = {constant(f"LLAMA_POOLING_TYPE_{pooling.name}"): pooling for pooling in Pooling}


class Engine:
    """A loaded model. It is a `Decoder`, and `interface.py` documents those methods.

    One that `drafts` for another model gives whole rows, and keeps no cache beyond its slots.
    """

    def __init__(self, spec: WorkerSpec, path: str, *, drafts: bool = False) -> None:
        self._spec = spec
        self.weights = Weights(path, spec.parts(path), spec.settings.metadata_overrides, spec)
        self.vocabulary = Vocabulary(self.weights)
        self._is_encoder = not spec.settings.generates
        if not self._is_encoder and llama_cpp.llama_model_has_encoder(self.weights.pointer):
            raise EngineError(f"{path} is an encoder-decoder model, which is not supported")
        serves = not (self._is_encoder or drafts)
        wanted = capabilities_of(spec, self.weights, serves=serves)
        self.context = create_context(self.weights, spec, wanted)
        self.capabilities = capabilities = with_granted_rollback(wanted, self.context)
        self.wanted_rollback = wanted.n_rollback
        self._top_k: DeviceTopK | None = None
        self._decodes_ahead = can_decode_ahead(spec, self.weights)
        self.n_batch: int = llama_cpp.llama_n_batch(self.context)
        self.n_ubatch: int = llama_cpp.llama_n_ubatch(self.context)
        cache = KvCache(self.context, capabilities)
        self._mrope = MropeCache(cache) if spec.projector_path and self.weights.mrope else None
        self.cache: Memory = self._mrope or cache
        self._media_batch = MediaBatch(self.context, self._mrope)
        self._batch = Batch(self.n_batch, capabilities.n_slots)
        self._adapters = [
            self.weights.load_adapter(adapter.path, spec.parts(adapter.path)[0])
            for adapter in spec.settings.all_adapters
        ]
        self._scales: Scales = ()
        self._pooling = _POOLINGS.get(llama_cpp.llama_pooling_type(self.context), Pooling.NONE)
        self._logits_address = 0
        self._rows = HostRows([])
        if capabilities.scratch is not None and not capabilities.rewinds:
            cache.prepare_drop_partial(
                lambda position: self.launch(Plan([Chunk(0, position, [0], 1)], ()))
            )
        if serves and uses_device_top_k(spec):
            self._enable_fast_paths()

    def launch(self, plan: Plan) -> None:
        if plan.scales != self._scales:
            self._apply_adapters(plan.scales)
        if not plan.media:
            self._decode(self._fill_batch(plan))
            return
        self._batch.n_outputs = sum(chunk.n_outputs for chunk in plan.chunks)
        causal = self._is_encoder or all(span.encoded.causal for span in plan.media)
        self._finish_decode(self._media_batch.decode(plan, causal=causal))

    @property
    def decodes_ahead(self) -> bool:
        return self._top_k is not None and self._decodes_ahead

    def launch_prompt_ahead(self, plan: Plan, read: Callable[[Outputs], object]) -> None:
        assert self._top_k

        def pick(outputs: Outputs) -> list[int]:
            read(outputs)
            return []

        # llama.cpp calls back only for a token with an output, so the last one gets one.
        [chunk] = plan.chunks
        n_rows = self._batch.n_outputs
        batch = self._fill_batch(plan._replace(chunks=[chunk._replace(n_outputs=1)]))
        self._top_k.decode_ahead(partial(self._decode, batch), n_rows, 1, pick)

    def launch_ahead(self, plan: Plan, pick: Callable[[Outputs], list[int]]) -> None:
        n_rows = self._batch.n_outputs  # of the running plan, until the batch is filled again
        batch = self._fill_batch(plan)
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
        address = ctypes.addressof(pointer.contents)
        if address != self._logits_address:
            # Rows past this step's outputs may lie outside llama.cpp's buffer, and are never read.
            shape = self.capabilities.n_outputs, self.vocabulary.size
            self._rows = HostRows(np.ctypeslib.as_array(pointer, shape))
            self._logits_address = address
        return self._rows

    def embed(
        self, inputs: Sequence[list[int]], scales: Scales, media: tuple[EncodedSpan, ...] = ()
    ) -> list[bytes]:
        """Return each input's pooled vector, its scores, or without pooling each token's vector."""
        chunks = [Chunk(id, 0, tokens, len(tokens)) for id, tokens in enumerate(inputs)]
        self.launch(Plan(chunks, scales, media))
        width = self.weights.n_labels if self._pooling is Pooling.RANK else self.weights.n_embd_out
        outputs = []
        first_row = 0
        for sequence, tokens in enumerate(inputs):
            if self._pooling is Pooling.NONE:
                rows = range(first_row, first_row + len(tokens))
                first_row = rows.stop
                vectors = [llama_cpp.llama_get_embeddings_ith(self.context, i) for i in rows]
            else:
                vectors = [llama_cpp.llama_get_embeddings_seq(self.context, sequence)]
            outputs.append(b"".join(ctypes.string_at(vector, 4 * width) for vector in vectors))
            self.cache.clear(sequence)
        return outputs

    def warm_up(self) -> None:
        """Decode, so that a broken build or device fails now, and no buffer has to grow later."""
        capabilities = self.capabilities
        if self._is_encoder:
            self.embed([[0, 0][: self.n_batch]], ())
            return
        n_rows = 1
        if capabilities.asynchronous:
            n_rows = min(capabilities.n_outputs, capabilities.n_ubatch)
        n_sequences = min(capabilities.n_slots, n_rows)
        width = min(n_rows // n_sequences, capabilities.n_outputs_each, capabilities.n_ctx)
        self.launch(Plan([Chunk(id, 0, [0] * width, width) for id in range(n_sequences)], ()))
        self.collect()
        for id in range(n_sequences):
            self.cache.clear(id)

    def calibrate(self) -> Costs:
        return calibrate(self, self.vocabulary.size, self.weights.cell_ratio)

    def info(self, fingerprint: str) -> ModelInfo:
        """Return what the gateway is told of this model."""
        settings, sizes, weights = self._spec.settings, self._spec.sizes, self.weights
        n_ctx = self.capabilities.n_ctx
        sources = self._spec.draft_sources if self.capabilities.speculates else frozenset()
        return ModelInfo(
            path=self._spec.path,
            fingerprint=fingerprint,
            purpose=settings.purpose,
            pooling=self._pooling,
            n_slots=sizes.n_slots,
            n_ctx=min(n_ctx, self.n_ubatch) if self._is_encoder else n_ctx,
            n_ctx_total=sizes.n_ctx_total,
            n_ctx_train=weights.n_ctx_train,
            n_batch=self.n_batch,
            n_embd=weights.n_embd_out,
            n_params=weights.n_params,
            n_bytes=weights.n_bytes,
            vocabulary=self.vocabulary.info(),
            chat_template=weights.template(),
            tool_template=weights.template("tool_use"),
            rerank_template=weights.template("rerank"),
            second_segment_offset=int(weights.metadata("slotpool.second_segment_offset") or 0),
            adapters=tuple(
                replace(adapter, scale=0.0) if settings.adapters_off else adapter
                for adapter in settings.all_adapters
            ),
            defaults=weights.recommended_params(),
            speculates=bool(sources),
            saves_slots=bool(settings.slot_save_path),
            build=ENGINE.source,
            commit=ENGINE.commit,
            file_type=weights.file_type,
            learns_replies=DraftSource.REPLIES in sources,
            head=weights.scoring_head() if self._pooling is Pooling.RANK else None,
        )

    def _enable_fast_paths(self) -> None:
        """Turn on top-k on the device and the launch ahead, if they agree with plain decoding."""
        if not is_top_k_available():
            log.warning("this engine was built without top-k on the device, so it is turned off")
            return
        capabilities = self.capabilities
        n_vocab = self.vocabulary.size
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

    def _fill_batch(self, plan: Plan) -> Pointer:
        chunks = self._mrope.translate_chunks(plan.chunks) if self._mrope else plan.chunks
        return self._batch.fill(chunks)

    def _decode(self, batch: Pointer) -> None:
        self._finish_decode(llama_cpp.llama_decode(self.context, batch))

    def _finish_decode(self, status: int) -> None:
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
