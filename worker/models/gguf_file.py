"""A quick reader of a GGUF file's metadata and tensor table, which also detects damaged files.

`gguf.GGUFReader` makes numpy views of every string, which takes many seconds on a large
vocabulary. This reader skips long arrays and keeps only their length.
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
LONGEST_KEPT_ARRAY = 4096  # Enough for a value per layer.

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
_BLOCK_SIZES = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}


@dataclass(frozen=True)
class Part:
    """The header of one GGUF file. A split model has several such parts."""

    path: Path
    metadata: dict[str, Any]  # A skipped array is a `range` of its length.
    header_bytes: int
    tensors: list[range]  # The byte range of each tensor in the file.
    tensor_names: list[str]
    vocabulary_digest: str


def part_paths(path: Path) -> list[Path]:
    names = part_names(path.name)
    return [path.with_name(name) for name in names] if len(names) > 1 else [path]


def read_parts(path: Path) -> list[Part]:
    """Read every part of the model that `path` belongs to, checking that none is truncated."""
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
    """Return a file's first bytes. Raise ModelError if a failed download or clone left it."""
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
    """Read the header of one GGUF file, checking that the file holds all of its tensors."""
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
            part = _parse_header(path, _Cursor(data, len(MAGIC)))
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
    """Reads GGUF values in sequence. A `code` is a format character of `struct`."""

    data: mmap.mmap
    position: int

    def read_numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self.data, self.position)
        self.position += layout.size
        return values

    def read_integer(self, code: str) -> int:
        return int(self.read_numbers(code, 1)[0])

    def read_string(self) -> str:
        text: bytes = self.read_numbers("s", self.read_integer("Q"))[0]
        return text.decode(errors="replace")

    def read_name(self) -> str:
        # The zeros of a preallocated download would otherwise read as empty names without end.
        if not (name := self.read_string()):
            raise KeyError(name)
        return name

    def read_value(self) -> Any:
        match self.read_integer("I"):
            case GGUFValueType.STRING:
                return self.read_string()
            case GGUFValueType.ARRAY:
                return self.read_array()
            case kind:
                return self.read_numbers(_SCALARS[kind], 1)[0]

    def read_array(self) -> tuple[Any, ...] | range:
        kind = self.read_integer("I")
        count = self.read_integer("Q")
        if kind == GGUFValueType.STRING:
            # This loop runs for every token of the vocabulary, so it uses only local names.
            data, position = self.data, self.position
            length_at = struct.Struct("<Q").unpack_from
            for _ in range(count):
                position += 8 + length_at(data, position)[0]
            self.position = position
        elif count > LONGEST_KEPT_ARRAY:
            self.position += count * struct.calcsize(_SCALARS[kind])
        else:
            return self.read_numbers(_SCALARS[kind], count)
        return range(count)


def _parse_header(path: Path, cursor: _Cursor) -> Part:
    version = cursor.read_integer("I")
    if version not in VERSIONS:
        raise ModelError(f"{path} has GGUF version {version}; little-endian versions 2 and 3 work")
    n_tensors, n_keys = cursor.read_numbers("Q", 2)
    metadata: dict[str, Any] = {}
    vocabulary = hashlib.sha256()
    for _ in range(n_keys):
        key = cursor.read_name()
        value_start = cursor.position
        metadata[key] = cursor.read_value()
        if key.startswith("tokenizer.ggml."):
            vocabulary.update(cursor.data[value_start : cursor.position])
    extents = [_read_tensor_info(cursor) for _ in range(n_tensors)]
    if cursor.position > len(cursor.data):
        raise struct.error("an array runs past the end of the file")
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    start = cursor.position + -cursor.position % alignment
    tensors = [range(start + offset, start + offset + size) for _, offset, size in extents]
    names = [name for name, _, _ in extents]
    return Part(path, metadata, cursor.position, tensors, names, vocabulary.hexdigest())


def _read_tensor_info(cursor: _Cursor) -> tuple[str, int, int]:
    """Read one entry of the tensor table, and return its name, offset and size."""
    name = cursor.read_name()
    n_dimensions = min(cursor.read_integer("I"), 4)
    elements = math.prod(cursor.read_numbers("Q", n_dimensions))
    # llama.cpp may know a type that the gguf package does not. Each takes a bit a weight or more.
    block_elements, block_bytes = _BLOCK_SIZES.get(cursor.read_integer("I"), (8, 1))
    offset = cursor.read_integer("Q")
    return name, offset, elements // block_elements * block_bytes
