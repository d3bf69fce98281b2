"""The GGUF container, read as far as its tensor table.

`gguf.GGUFReader` makes numpy views of every string, which takes many seconds on a large
vocabulary. This reader steps over long arrays and keeps only their length.
"""

import hashlib
import math
import mmap
import stat
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from worker.models.errors import ModelError, reading
from worker.models.names import part_names

MAGIC = b"GGUF"
VERSIONS = (2, 3)
LFS_POINTER = b"version https://git-lfs"
LONGEST_KEPT_ARRAY = 4096  # Room for a value per layer.

_SCALARS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_BLOCKS = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}


@dataclass(frozen=True)
class Part:
    """One file of a model. An array that was stepped over is a `range` of its length."""

    path: Path
    metadata: dict[str, Any]
    header_bytes: int
    tensors: list[range]  # The bytes of the file that each one takes.
    names: list[str]  # Of the same tensors.
    vocabulary: str  # A digest of the tokenizer's entries.


def part_paths(path: Path) -> list[Path]:
    names = part_names(path.name)
    return [path.with_name(name) for name in names] if len(names) > 1 else [path]


def read_parts(path: Path) -> list[Part]:
    """Read every part of the model that `path` belongs to, checking that none is cut short."""
    paths = part_paths(path)
    with reading(path):
        missing = [part for part in paths if not part.exists()]
    if missing == paths:
        raise ModelError(f"{path} does not exist")
    if missing:
        raise ModelError(f"{missing[0]} is missing: keep all {len(paths)} parts in one folder")
    parts = [read_part(part) for part in paths]
    count = parts[0].metadata.get("split.count") or 1
    if count != len(parts):
        raise ModelError(
            f"{path} belongs to a model in {count} part(s), but its name says {len(parts)}: "
            "restore the original names, such as model-00001-of-00002.gguf"
        )
    return parts


def check_downloaded(path: Path) -> bytes:
    """Refuse what a failed download or clone leaves in a file's place; return its first bytes."""
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"{path} is not a regular file")
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    if not start:
        raise ModelError(f"{path} is empty: download it again")
    if start == LFS_POINTER:
        raise ModelError(f"{path} is a Git LFS pointer: run `git lfs pull` to get the real file")
    return start


def read_part(path: Path) -> Part:
    start = check_downloaded(path)
    if not start.startswith(MAGIC):
        raise ModelError(
            f"{path} is not a GGUF file (it starts with {start[:8]!r}): "
            "give a .gguf file, or a folder with config.json and safetensors weights"
        )
    with (
        reading(path),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        size = len(data)
        try:
            part = _parse(path, _Cursor(data, len(MAGIC)))
        except (struct.error, ArithmeticError, KeyError, TypeError) as error:
            raise ModelError(
                f"{path} is truncated or damaged in its header: download it again"
            ) from error
    needed = max((tensor.stop for tensor in part.tensors), default=0)
    if size < needed:
        raise ModelError(f"{path} is truncated, at {size:,} of {needed:,} bytes: download it again")
    return part


@dataclass
class _Cursor:
    data: mmap.mmap
    position: int

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self.data, self.position)
        self.position += layout.size
        return values

    def integer(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def string(self) -> str:
        text: bytes = self.numbers("s", self.integer("Q"))[0]
        return text.decode(errors="replace")

    def value(self) -> Any:
        match self.integer("I"):
            case GGUFValueType.STRING:
                return self.string()
            case GGUFValueType.ARRAY:
                return self.array()
            case kind:
                return self.numbers(_SCALARS[kind], 1)[0]

    def array(self) -> tuple[Any, ...] | range:
        kind, count = self.integer("I"), self.integer("Q")
        if kind == GGUFValueType.STRING:
            data, position, length_at = self.data, self.position, struct.Struct("<Q").unpack_from
            for _ in range(count):
                position += 8 + length_at(data, position)[0]
            self.position = position
        elif count > LONGEST_KEPT_ARRAY:
            self.position += count * struct.calcsize(_SCALARS[kind])
        else:
            return self.numbers(_SCALARS[kind], count)
        return range(count)


def _parse(path: Path, cursor: _Cursor) -> Part:
    version = cursor.integer("I")
    if version not in VERSIONS:
        raise ModelError(f"{path} has GGUF version {version}; little-endian versions 2 and 3 work")
    n_tensors, n_keys = cursor.numbers("Q", 2)
    metadata: dict[str, Any] = {}
    vocabulary = hashlib.sha256()
    for _ in range(n_keys):
        # The zeros of a preallocated download would otherwise read as keys without end.
        if not (key := cursor.string()):
            raise KeyError(key)
        begins, metadata[key] = cursor.position, cursor.value()
        if key.startswith("tokenizer.ggml."):
            vocabulary.update(cursor.data[begins : cursor.position])
    extents = [_tensor_extent(cursor) for _ in range(n_tensors)]
    if cursor.position > len(cursor.data):
        raise struct.error("an array runs past the end of the file")
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    start = cursor.position + -cursor.position % alignment
    tensors = [range(start + offset, start + offset + size) for _, offset, size in extents]
    names = [name for name, _, _ in extents]
    return Part(path, metadata, cursor.position, tensors, names, vocabulary.hexdigest())


def _tensor_extent(cursor: _Cursor) -> tuple[str, int, int]:
    if not (name := cursor.string()):
        raise KeyError(name)
    elements = math.prod(cursor.numbers("Q", min(cursor.integer("I"), 4)))
    # llama.cpp may know a type that the gguf package does not. None takes under a bit a weight.
    block_elements, block_bytes = _BLOCKS.get(cursor.integer("I"), (8, 1))
    return name, cursor.integer("Q"), elements // block_elements * block_bytes
