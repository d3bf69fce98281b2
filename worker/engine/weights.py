"""A loaded model: its weights, metadata and LoRA adapters."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import llama_cpp

from protocol.launch.model import LoadMode, SplitMode
from protocol.launch.spec import Spec
from protocol.launch.values import MetadataValue
from protocol.options import declared
from protocol.params import Params
from protocol.stages import stages_in
from worker.engine import devices, native
from worker.engine.native import Pointer, address, c_array
from worker.engine.overrides import tensor_overrides

MetadataOverrides = tuple[tuple[str, MetadataValue], ...]

_RECOMMENDED = {  # general.sampling.* keys, and the parameters that they set
    "sequence": "samplers",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
} | {
    name: name
    for name in (
        "top_k",
        "top_p",
        "min_p",
        "xtc_probability",
        "xtc_threshold",
        "mirostat",
        "mirostat_tau",
        "mirostat_eta",
    )
}


class Weights:
    def __init__(
        self,
        path: str,
        parts: Sequence[str],
        overrides: MetadataOverrides,
        spec: Spec | None = None,
        *,
        hollow: bool = False,
    ) -> None:
        """Without a spec, only the vocabulary is loaded. Hollow weights take no memory."""
        native.start()
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = spec is None
        # llama.cpp keeps pointers into these arrays for as long as the model lives.
        self._metadata = params.kv_overrides = _metadata_overrides(overrides)
        names = spec.placement.devices if spec else ()
        self._devices = c_array(ctypes.c_void_p, [*map(devices.device_named, names), None])
        params.devices = address(self._devices)
        if spec:
            settings, offload = spec.settings, spec.placement.offload
            self._tensors = tensor_overrides(settings, spec.placement)
            self._shares = (ctypes.c_float * llama_cpp.llama_max_devices())(*offload.shares)
            params.tensor_buft_overrides = address(self._tensors)
            params.tensor_split = self._shares
            params.n_gpu_layers = offload.n_layers if names else 0
            if names:
                params.split_mode = list(SplitMode).index(settings.split_mode)
                params.main_gpu = (settings.main_gpu or 0) if len(names) > 1 else 0
            params.no_alloc, params.load_mtp = hollow, spec.loads_head
            params.load_mode = _load_mode(
                LoadMode.NONE if hollow or offload.pinned else settings.loading
            )
            params.use_extra_bufts = settings.repack
            params.no_host = settings.no_host
            params.check_tensors = settings.check_tensors and not hollow
        files = c_array(ctypes.c_char_p, [part.encode() for part in parts])
        with native.captured_errors() as errors:
            self.pointer: Pointer = (
                llama_cpp.llama_model_load_from_splits(files, len(files), params)
                if len(files) > 1
                else llama_cpp.llama_model_load_from_file(files[0], params)
            )
        if not self.pointer:
            raise native.explained(f"llama.cpp cannot load {path}", errors)

    def close(self) -> None:
        llama_cpp.llama_model_free(self.pointer)

    @property
    def window(self) -> int:
        """Of its sliding-window layers. Even with --swa-full, a saved state holds only the last."""
        return int(llama_cpp.llama_model_n_swa(self.pointer))

    @property
    def architecture(self) -> str:
        return self.metadata("general.architecture")

    @property
    def attends(self) -> bool:
        return not llama_cpp.llama_model_is_recurrent(self.pointer)

    @property
    def recurrent(self) -> bool:
        """In some layers or all."""
        return not self.attends or bool(llama_cpp.llama_model_is_hybrid(self.pointer))

    @property
    def mrope(self) -> bool:
        kinds = llama_cpp.LLAMA_ROPE_TYPE_MROPE, llama_cpp.LLAMA_ROPE_TYPE_IMROPE
        return llama_cpp.llama_model_rope_type(self.pointer) in kinds

    @property
    def n_bytes(self) -> int:
        return int(llama_cpp.llama_model_size(self.pointer))

    @property
    def state_bytes(self) -> int:
        """Roughly, of one sequence's recurrent state. A short convolution's is negligible."""
        inner, state, heads = (
            self._count(key) for key in ("ssm.inner_size", "ssm.state_size", "kda.head_dim")
        )
        n_embd = llama_cpp.llama_model_n_embd(self.pointer)
        return 4 * self.n_layers * int(max(inner * state, n_embd * heads, n_embd))

    @property
    def n_layers(self) -> int:
        return int(llama_cpp.llama_model_n_layer(self.pointer))

    @property
    def n_ctx_train(self) -> int:
        return int(llama_cpp.llama_model_n_ctx_train(self.pointer))

    @property
    def cell_ratio(self) -> float:
        """The arithmetic of attending to one cell, as a share of that of a token."""
        attention = 2 * llama_cpp.llama_model_n_embd(self.pointer) * self.n_layers * self.attends
        return float(attention / llama_cpp.llama_model_n_params(self.pointer))

    def metadata(self, key: str) -> str:
        size = llama_cpp.llama_model_meta_val_str(self.pointer, key.encode(), None, 0)
        if size < 0:
            return ""
        buffer = ctypes.create_string_buffer(size + 1)
        llama_cpp.llama_model_meta_val_str(self.pointer, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    def _count(self, key: str) -> int:
        text = self.metadata(f"{self.architecture}.{key}")
        return int(text) if text.isdecimal() else 0

    def template(self, name: str | None = None) -> str:
        text = llama_cpp.llama_model_chat_template(self.pointer, name and name.encode())
        return str((text or b"").decode(errors="replace"))

    def recommended_params(self) -> Params:
        fields = {field.name: field for field in declared(Params)}
        params = Params()
        for key, name in _RECOMMENDED.items():
            if text := self.metadata(f"general.sampling.{key}"):
                field = fields[name]
                try:
                    value: Any = stages_in(text) if name == "samplers" else field.type(float(text))
                    params = replace(params, **{name: field.option.bounded(value)})
                except (ValueError, OverflowError) as error:
                    native.log.warning("ignoring the model's general.sampling.%s: %s", key, error)
        return params

    def load_adapter(self, path: str, source: str) -> Pointer:
        with native.captured_errors() as errors:
            adapter = llama_cpp.llama_adapter_lora_init(self.pointer, source.encode())
        if not adapter:
            raise native.explained(f"cannot load the LoRA adapter {path}", errors)
        return adapter


def _load_mode(mode: LoadMode) -> int:
    return -1 if mode is LoadMode.AUTO else list(LoadMode).index(mode)


def _metadata_overrides(overrides: MetadataOverrides) -> Any:
    members: dict[type[MetadataValue], str] = {  # in the order of their tags
        int: "val_i64",
        float: "val_f64",
        bool: "val_bool",
        str: "val_str",
    }
    entries = (llama_cpp.llama_model_kv_override * (len(overrides) + 1))()
    for entry, (key, value) in zip(entries, overrides, strict=False):
        entry.key, entry.tag = key.encode(), list(members).index(type(value))
        setattr(
            entry.value, members[type(value)], value.encode() if isinstance(value, str) else value
        )
    return entries
