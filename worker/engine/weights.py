"""A loaded model: its weights, metadata and LoRA adapters."""

import ctypes
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from protocol.launch.engine import EngineError
from protocol.launch.model import LoadMode
from protocol.launch.spec import WorkerSpec
from protocol.launch.values import MetadataValue
from protocol.model import ScoringHead
from protocol.options import declared
from protocol.params import Params
from protocol.stages import parse_stages
from worker.engine import devices, native
from worker.engine.library import ENGINE, constant, llama_cpp
from worker.engine.native import Pointer, as_void_pointer, c_array
from worker.engine.tensor_overrides import TensorOverrides

MetadataOverrides = tuple[tuple[str, MetadataValue], ...]

_LOAD_MODES = {LoadMode.DIRECT: "DIRECT_IO"}  # those that llama.cpp names otherwise
_SOFTMAX_HEADS = ("qwen3", "qwen3vl")  # architectures whose logits llama.cpp does not give
_RECOMMENDED = {  # general.sampling.* keys, and the parameters that they set
    "sequence": "samplers",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}


class Weights:
    """llama.cpp's `llama_model`, loaded from the files `parts`. Errors name it by `path`.

    Without a spec, only the vocabulary is loaded. With `no_alloc`, the tensors take no memory.
    """

    def __init__(
        self,
        path: str,
        parts: Sequence[str],
        overrides: MetadataOverrides,
        spec: WorkerSpec | None = None,
        *,
        no_alloc: bool = False,
    ) -> None:
        native.start()
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = spec is None
        # llama.cpp keeps pointers into these arrays for as long as the model lives.
        self._metadata = params.kv_overrides = _metadata_overrides(overrides)
        names = spec.placement.devices if spec else ()
        self._devices = c_array(ctypes.c_void_p, [*map(devices.device_named, names), None])
        params.devices = as_void_pointer(self._devices)
        if spec:
            settings = spec.settings
            offload = spec.placement.offload
            self._tensors = TensorOverrides(settings, spec.placement)
            self._shares = (ctypes.c_float * llama_cpp.llama_max_devices())(*offload.shares)
            params.tensor_buft_overrides = self._tensors.pointer
            params.tensor_split = self._shares
            params.n_gpu_layers = offload.n_layers if names else 0
            if names:
                params.split_mode = constant(f"LLAMA_SPLIT_MODE_{settings.split_mode.name}")
                params.main_gpu = (settings.main_gpu or 0) if len(names) > 1 else 0
            params.no_alloc = no_alloc
            params.load_mtp = spec.loads_head
            mode = LoadMode.NONE if no_alloc or offload.pinned else settings.loading
            params.load_mode = constant(f"LLAMA_LOAD_MODE_{_LOAD_MODES.get(mode, mode.name)}")
            params.use_extra_bufts = settings.repack
            params.no_host = settings.no_host
            params.check_tensors = settings.check_tensors and not no_alloc
        files = c_array(ctypes.c_char_p, [part.encode() for part in parts])
        with native.captured_errors() as errors:
            self.pointer: Pointer = (
                llama_cpp.llama_model_load_from_splits(files, len(files), params)
                if len(files) > 1
                else llama_cpp.llama_model_load_from_file(files[0], params)
            )
        if not self.pointer:
            raise _load_error(path, errors)

    def close(self) -> None:
        llama_cpp.llama_model_free(self.pointer)

    @property
    def window(self) -> int:
        """The sliding window, or 0. Even with --swa-full, a saved state holds only the last one."""
        return int(llama_cpp.llama_model_n_swa(self.pointer))

    @property
    def architecture(self) -> str:
        return self.metadata("general.architecture")

    @property
    def has_attention(self) -> bool:
        return not llama_cpp.llama_model_is_recurrent(self.pointer)

    @property
    def recurrent(self) -> bool:
        """Whether some layers or all have a recurrent state."""
        return not self.has_attention or bool(llama_cpp.llama_model_is_hybrid(self.pointer))

    @property
    def mrope(self) -> bool:
        kinds = llama_cpp.LLAMA_ROPE_TYPE_MROPE, llama_cpp.LLAMA_ROPE_TYPE_IMROPE
        return llama_cpp.llama_model_rope_type(self.pointer) in kinds

    @property
    def file_type(self) -> str:
        name = llama_cpp.llama_ftype_name(llama_cpp.llama_model_ftype(self.pointer))
        return str((name or b"").decode())

    @property
    def n_params(self) -> int:
        return int(llama_cpp.llama_model_n_params(self.pointer))

    @property
    def n_embd_out(self) -> int:
        return int(llama_cpp.llama_model_n_embd_out(self.pointer))

    @property
    def n_labels(self) -> int:
        """The number of outputs of a scoring head."""
        return int(llama_cpp.llama_model_n_cls_out(self.pointer))

    @property
    def n_bytes(self) -> int:
        return int(llama_cpp.llama_model_size(self.pointer))

    @property
    def state_bytes(self) -> int:
        """Roughly the size of one sequence's recurrent state, without a short convolution's."""
        ssm = self._metadata_int("ssm.inner_size") * self._metadata_int("ssm.state_size")
        head_dim = self._metadata_int("kda.head_dim")
        n_embd = llama_cpp.llama_model_n_embd(self.pointer)
        return 4 * self.n_layers * int(max(ssm, n_embd * head_dim, n_embd))

    @property
    def n_layers(self) -> int:
        return int(llama_cpp.llama_model_n_layer(self.pointer))

    @property
    def n_ctx_train(self) -> int:
        return int(llama_cpp.llama_model_n_ctx_train(self.pointer))

    @property
    def cell_ratio(self) -> float:
        """The arithmetic of attending to one cell, as a share of that of a token."""
        if not self.has_attention:
            return 0.0
        return float(2 * llama_cpp.llama_model_n_embd(self.pointer) * self.n_layers / self.n_params)

    def metadata(self, key: str) -> str:
        """Return the value of a GGUF key, or an empty string if the model lacks it."""
        size = llama_cpp.llama_model_meta_val_str(self.pointer, key.encode(), None, 0)
        if size < 0:
            return ""
        buffer = ctypes.create_string_buffer(size + 1)
        llama_cpp.llama_model_meta_val_str(self.pointer, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    def _metadata_int(self, key: str) -> int:
        text = self.metadata(f"{self.architecture}.{key}")
        return int(text) if text.isdecimal() else 0

    def template(self, name: str | None = None) -> str:
        text = llama_cpp.llama_model_chat_template(self.pointer, name.encode() if name else None)
        return str((text or b"").decode(errors="replace"))

    def scoring_head(self) -> ScoringHead:
        """Describe the head. A label that the file does not name is called as in transformers."""
        labels = []
        for index in range(self.n_labels):
            label = llama_cpp.llama_model_cls_label(self.pointer, index)
            labels.append(label.decode(errors="replace") if label else f"LABEL_{index}")
        problem_type = self.metadata("slotpool.problem_type")
        return ScoringHead(tuple(labels), problem_type, self.architecture in _SOFTMAX_HEADS)

    def recommended_params(self) -> Params:
        """Return the default parameters, changed as the model's metadata recommends."""
        fields = {field.name: field for field in declared(Params)}
        params = Params()
        for key, name in _RECOMMENDED.items():
            if text := self.metadata(f"general.sampling.{key}"):
                field = fields[name]
                try:
                    value: Any = (
                        parse_stages(text) if name == "samplers" else field.type(float(text))
                    )
                    params = replace(params, **{name: field.option.bounded(value)})
                except (ValueError, OverflowError) as error:
                    native.log.warning("ignoring the model's general.sampling.%s: %s", key, error)
        return params

    def load_adapter(self, path: str, source: str) -> Pointer:
        with native.captured_errors() as errors:
            adapter = llama_cpp.llama_adapter_lora_init(self.pointer, source.encode())
        if not adapter:
            raise native.explain_failure(f"cannot load the LoRA adapter {path}", errors)
        return adapter


def _load_error(path: str, errors: list[str]) -> EngineError:
    unknown = re.search(
        r"unknown (model architecture|pre-tokenizer type): '[^']*'", " ".join(errors)
    )
    if unknown is None:
        return native.explain_failure(f"llama.cpp cannot load {path}", errors)
    return EngineError(
        f"llama.cpp cannot load {path}: {unknown[0]}. The model may be newer than this engine's"
        f" llama.cpp, {ENGINE.commit}. Build a later one with `slotpool-engine master`, and give"
        " its folder as --engine"
    )


def _metadata_overrides(overrides: MetadataOverrides) -> Any:
    members: dict[type[MetadataValue], str] = {
        int: "val_i64",
        float: "val_f64",
        bool: "val_bool",
        str: "val_str",
    }
    entries = (llama_cpp.llama_model_kv_override * (len(overrides) + 1))()
    for entry, (key, value) in zip(entries, overrides, strict=False):
        entry.key = key.encode()
        entry.tag = constant(f"LLAMA_KV_OVERRIDE_TYPE_{type(value).__name__.upper()}")
        c_value = value.encode() if isinstance(value, str) else value
        setattr(entry.value, members[type(value)], c_value)
    return entries
