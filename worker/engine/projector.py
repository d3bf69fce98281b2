"""The multimodal projector (libmtmd), which turns images and audio into embeddings."""

import ctypes
import hashlib
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from ctypes import POINTER, c_float, c_uint8
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from protocol.launch.spec import WorkerSpec
from protocol.media import Modality, ProjectorInfo
from protocol.tokens import pack
from worker.engine import native
from worker.engine.library import llama_cpp, mtmd
from worker.engine.plan import SpanEmbeddings
from worker.engine.projector_usage import measure_projector, projector_params
from worker.engine.turns import CoreTurns
from worker.engine.weights import Weights
from worker.media.audio import Sound
from worker.media.images import Pixels

_NODES_BETWEEN_YIELDS = 4


class Preprocessed:
    """One file, cut into the chunks that the projector takes, with their markers between them."""

    def __init__(self) -> None:
        self.pointer = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, self.pointer)

    @cached_property
    def _chunks(self) -> list[native.Pointer]:
        indices = range(mtmd.mtmd_input_chunks_size(self.pointer))
        return [mtmd.mtmd_input_chunks_get(self.pointer, index) for index in indices]

    @property
    def parts(self) -> list[native.Pointer]:
        """The chunk of each span."""
        return [chunk for chunk in self._chunks if not _is_text(chunk)]

    @property
    def pieces(self) -> tuple[bytes | int, ...]:
        """The file as a prompt: packed tokens, and for each span its number of cells."""
        return tuple(
            _tokens_of(chunk) if _is_text(chunk) else mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            for chunk in self._chunks
        )


class Projector:
    """A loaded projector. Any thread may use it, but only one at a time.

    Only one that `encodes` takes threads, a device and buffers. Any can count cells.
    """

    def __init__(
        self, spec: WorkerSpec, weights: Weights, fingerprint: str, *, encodes: bool
    ) -> None:
        path = spec.projector_path
        source = spec.parts(path)[0]
        self._n_ubatch = min(spec.sizes.n_ubatch, spec.sizes.n_ctx)
        params = projector_params(spec, encodes=encodes)
        usage = measure_projector(source, params) if spec.settings.generates else None
        if usage and usage.non_causal and usage.most_cells > self._n_ubatch:
            params.image_max_tokens = self._n_ubatch
            params.image_min_tokens = min(params.image_min_tokens, self._n_ubatch)
        self.turns = CoreTurns()  # shared with the slot loop
        loop_uses_cores = not spec.placement.devices or spec.placement.offload.spills
        self._takes_turns = loop_uses_cores and params.n_threads > 1 and not params.use_gpu
        if self._takes_turns:
            self._on_node = params.cb_eval = _yielding_callback(self.turns)
        with native.captured_errors() as errors:
            self._pointer = mtmd.mtmd_init_from_file(source.encode(), weights.pointer, params)
        if not self._pointer:
            raise native.explain_failure(f"cannot load the projector {path}", errors)
        self._n_encoded = 0
        self._seconds = 0.0
        self._reported = 0, 0.0
        self._n_embd: int = llama_cpp.llama_model_n_embd_inp(weights.pointer)
        self._mrope: bool = mtmd.mtmd_decode_use_mrope(self._pointer)
        supports = {
            Modality.IMAGE: mtmd.mtmd_support_vision,
            Modality.AUDIO: mtmd.mtmd_support_audio,
        }
        identity = f"{fingerprint} {params.image_min_tokens} {params.image_max_tokens}"
        self.info = ProjectorInfo(
            hashlib.sha256(identity.encode()).hexdigest(),
            tuple(kind.value for kind, has in supports.items() if has(self._pointer)),
        )

    def preprocess(self, content: Pixels | Sound, *, count_only: bool = False) -> Preprocessed:
        """Cut a file into chunks, or raise ValueError if the model cannot take it.

        An image whose pixels are left out is quick to cut, but its chunks can only be counted.
        """
        if isinstance(content, Pixels):
            rgb = None if count_only else ctypes.cast(content.rgb, POINTER(c_uint8))  # type: ignore[arg-type]
            bitmap = mtmd.mtmd_bitmap_init(content.width, content.height, rgb)
        else:
            samples = np.concatenate([*self._resample(content)])
            bitmap = mtmd.mtmd_bitmap_init_from_audio(len(samples), _floats(samples))
        result = Preprocessed()
        part = mtmd.mtmd_input_part(bitmap=bitmap)
        parts = native.c_array(POINTER(mtmd.mtmd_input_part), [ctypes.pointer(part)])
        status = mtmd.mtmd_tokenize_from_parts(self._pointer, result.pointer, parts, 1, False)
        mtmd.mtmd_bitmap_free(bitmap)
        sizes = [mtmd.mtmd_input_chunk_get_n_tokens(chunk) for chunk in result.parts]
        if status or not min(sizes, default=0):
            raise ValueError("this model's projector can make nothing of a file of this size")
        for chunk, n in zip(result.parts, sizes, strict=True):
            if n > self._n_ubatch and mtmd.mtmd_decode_use_non_causal(self._pointer, chunk):
                raise ValueError(
                    f"this model reads an image's {n} tokens in one pass, and a pass holds "
                    f"{self._n_ubatch}; start the server with --ubatch-size {n}"
                )
        return result

    def encode(self, file: Preprocessed, parts: Sequence[int]) -> list[SpanEmbeddings]:
        """Encode the first of these parts, and as many of the next as fit in its batch."""
        batch = mtmd.mtmd_batch_init(self._pointer)
        chunks = []
        started = time.monotonic()
        try:
            for part in parts:
                chunk = file.parts[part]
                if mtmd.mtmd_batch_add_chunk(batch, chunk):
                    break
                chunks.append(chunk)
            # OpenMP's barriers stop spinning while it has more threads than cores, which slows
            # every decode. Those that it starts for a thread end only with that thread.
            with (
                self.turns.for_projector() if self._takes_turns else nullcontext(),
                ThreadPoolExecutor(1) as thread,
            ):
                failed = thread.submit(mtmd.mtmd_batch_encode, batch).result()
            if failed:
                raise OSError("the projector failed to encode a file; the worker's log says why")
            self._n_encoded += sum(map(mtmd.mtmd_input_chunk_get_n_tokens, chunks))
            self._seconds += time.monotonic() - started
            return [self._read_encoded(batch, chunk) for chunk in chunks]
        finally:
            mtmd.mtmd_batch_free(batch)

    def take_stats(self) -> tuple[int, float]:
        """Return the cells encoded since the last call, and their seconds. Safe beside `encode`."""
        n_before, seconds_before = self._reported
        n_encoded, seconds = self._n_encoded, self._seconds
        self._reported = n_encoded, seconds
        return n_encoded - n_before, seconds - seconds_before

    def _read_encoded(self, batch: native.Pointer, chunk: native.Pointer) -> SpanEmbeddings:
        n = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        rows = np.ctypeslib.as_array(
            mtmd.mtmd_batch_get_output_embd(batch, chunk), (n, self._n_embd)
        )
        image = mtmd.mtmd_input_chunk_get_tokens_image(chunk) if self._mrope else None
        if image:
            positions = _positions(image, n, start=0)
            moving = _positions(image, n, start=1) - positions
        else:
            positions = np.arange(n, dtype=np.int32).repeat(4).reshape(n, 4)
            moving = np.ones_like(positions)
        return SpanEmbeddings(
            rows=rows.copy(),
            positions=positions,
            moving=moving,
            n_positions=mtmd.mtmd_input_chunk_get_n_pos(chunk),
            causal=not mtmd.mtmd_decode_use_non_causal(self._pointer, chunk),
        )

    def _resample(self, sound: Sound) -> Iterator[NDArray[np.float32]]:
        rate = mtmd.mtmd_get_audio_sample_rate(self._pointer)
        out = POINTER(c_float)()
        if not (resampler := mtmd.mtmd_helper_resampler_init(sound.rate, rate)):
            raise ValueError(f"audio of {sound.rate} samples a second cannot be resampled")
        try:
            for block in sound.blocks:
                arguments = _floats(block), len(block), ctypes.byref(out)
                n = mtmd.mtmd_helper_resampler_process(resampler, *arguments)
                if n > 0:
                    yield np.ctypeslib.as_array(out, (n,)).copy()
        finally:
            mtmd.mtmd_helper_resampler_free(resampler)


def _yielding_callback(turns: CoreTurns) -> native.Pointer:
    """Return a ggml callback that gives the loop its turns.

    ggml asks of each node whether to stop after it, and calls again once it has stopped.
    """
    node_numbers = count(1)

    def on_node(_tensor: native.Pointer, asks: bool, _data: native.Pointer) -> bool:
        if asks:
            return next(node_numbers) % _NODES_BETWEEN_YIELDS == 0
        turns.yield_if_due()
        return True

    return llama_cpp.ggml_backend_sched_eval_callback(on_node)


def _is_text(chunk: native.Pointer) -> bool:
    return bool(mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT)


def _tokens_of(chunk: native.Pointer) -> bytes:
    """Return a text chunk's tokens, without the -1 of a marker that the vocabulary lacks."""
    n = ctypes.c_size_t()
    tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(n))
    return pack([token for token in tokens[: n.value] if token >= 0])


def _positions(image: native.Pointer, n: int, start: int) -> NDArray[np.int32]:
    found = (mtmd.mtmd_decoder_pos * n)()
    mtmd.mtmd_helper_image_get_decoder_pos(image, start, found)
    time_x_y_z = np.frombuffer(found, np.int32).reshape(n, 4)
    return np.ascontiguousarray(time_x_y_z[:, [0, 2, 1, 3]])


def _floats(values: NDArray[np.float32]) -> native.Pointer:
    return values.ctypes.data_as(POINTER(c_float))
