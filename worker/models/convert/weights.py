"""Reads a checkpoint's safetensors shards, a few rows at a time."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from worker.models.convert.config import read_config
from worker.models.errors import ModelError, reading, summarize_error
from worker.models.gguf_file import check_downloaded
from worker.models.source import Source

Floats = NDArray[np.float32]

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
BLOCK_ELEMENTS = 1 << 20
# numpy has no bfloat16, which is why the safetensors package cannot read these for us.
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Tensor:
    """A lazily read tensor. `blocks` yields its rows in order, in matrices of any height."""

    shape: tuple[int, ...]
    blocks: Callable[[], Iterable[Floats]]
    keep_f32: bool = False  # Whether it stays float32, whatever the quant.

    def load(self) -> Floats:
        return np.concatenate(list(self.blocks())).reshape(self.shape)


class CheckpointWeights:
    """A checkpoint's tensors. Each is taken once, so any that the converter missed are noticed."""

    def __init__(self, source: Source) -> None:
        self._origin = source.name
        self._stored: dict[str, LocalTensor] = {}
        for shard in shard_names(source):
            self._stored |= read_shard(source.fetch(shard))
        types = {tensor.dtype for tensor in self._stored.values()} & _DTYPES.keys()
        self.lossless_type = types.pop() if len(types) == 1 else "F32"

    def rename(self, pattern: str, replacement: str) -> None:
        self._stored = {re.sub(pattern, replacement, k): v for k, v in self._stored.items()}

    def keep_only(self, pattern: str) -> None:
        self._stored = {k: v for k, v in self._stored.items() if re.match(pattern, k)}

    def take(self, name: str, *shape: int) -> Tensor:
        """Remove and return a tensor, which must have this shape."""
        stored = self._stored.pop(name, None)
        if stored is None:
            raise ModelError(f"{self._origin} lacks the tensor {name}, which config.json implies")
        if stored.dtype not in _DTYPES:
            raise ModelError(
                f"{self._origin}: {name} is {stored.dtype}; only F32, F16 and BF16 weights convert"
            )
        if stored.shape != shape:
            raise ModelError(
                f"{self._origin}: {name} has shape {stored.shape}, but config.json implies {shape}"
            )
        return Tensor(shape, partial(_read_blocks, stored))

    def take_module(self, gguf_name: str, hf_name: str, *shape: int) -> dict[str, Tensor]:
        """Take a module's weight and bias, and return them under their GGUF names."""
        return {
            f"{gguf_name}.weight": self.take(f"{hf_name}.weight", *shape),
            f"{gguf_name}.bias": self.take(f"{hf_name}.bias", shape[0]),
        }

    def check_all_taken(self, *, unused: str) -> None:
        """Raise ModelError if a tensor is left whose name does not match `unused`."""
        if left := [name for name in self._stored if not re.search(unused, name)]:
            raise ModelError(
                f"{self._origin} has the tensor {left[0]}, for which config.json has no place: "
                "use a GGUF version of this model"
            )


def shard_names(source: Source) -> list[str]:
    """Return the files that hold a checkpoint's weights. Raise ModelError if one is missing."""
    if SINGLE_FILE in source.files:
        return [SINGLE_FILE]
    if INDEX_FILE not in source.files:
        raise ModelError(f"{source.name} has neither {SINGLE_FILE} nor {INDEX_FILE}")
    shard_of = read_config(source, INDEX_FILE).section("weight_map").values
    shards = sorted(set(map(str, shard_of.values())))
    if missing := [shard for shard in shards if shard not in source.files]:
        raise ModelError(f"{source.name} lacks the shard {missing[0]}: download it again")
    return shards


def read_shard(path: Path) -> dict[str, LocalTensor]:
    """Read a shard's table of tensors. Raise ModelError if the file is damaged."""
    check_downloaded(path)
    try:
        # Opening it checks the table of tensors against the size of the file.
        with reading(path), safe_open(path, framework="numpy"):
            return SafetensorsLocal(path).tensors
    except SafetensorError as error:
        raise ModelError(
            f"{path} is truncated or damaged ({summarize_error(error)}): download it again"
        ) from error


def _read_blocks(stored: LocalTensor) -> Iterator[Floats]:
    storage = np.dtype(_DTYPES[stored.dtype])
    width = stored.shape[-1]
    elements = math.prod(stored.shape)
    step = max(BLOCK_ELEMENTS // width, 1) * width
    path = stored.data_range.filename
    with reading(path), path.open("rb") as file:
        file.seek(stored.data_range.offset)
        for start in range(0, elements, step):
            raw = np.frombuffer(file.read(min(step, elements - start) * storage.itemsize), storage)
            if stored.dtype == "BF16":  # The upper half of a float32.
                raw = (raw.astype(np.uint32) << 16).view(np.float32)
            yield raw.astype(np.float32, copy=False).reshape(-1, width)
