"""The format of a saved slot.

    "SLOTPOOL" | format version, u32 | header length, u64 | header | KV state | SHA-256 of the rest

Numbers are little-endian. The header is a msgpack array of SlotFile's fields before `state`. It
does not use the wire codec, whose version moves on while files must keep opening.
"""

import hashlib
import os
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgpack

from protocol.tokens import TOKEN_BYTES

VERSION = 1
_MAGIC = b"SLOTPOOL"
_LLAMA_SERVER_MAGIC = b"qsgg"
_PREAMBLE = struct.Struct("<8sIQ")
_DIGEST_BYTES = 32


class SlotFile(NamedTuple):
    """The content of a slot file. The order of its fields is part of the format."""

    fingerprint: str  # of the model
    layout: str  # the state is of use only to a worker with the same
    tokens: bytes
    adapters: tuple[tuple[str, float], ...]  # fingerprints and scales
    salt: str
    state: bytes | bytearray | memoryview


def write(path: Path, content: SlotFile) -> int:
    """Write a slot file, and return its size. A reader sees the old file or the new, whole."""
    header = msgpack.packb(content[:-1])
    digest = hashlib.sha256()
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".saving-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            for part in (_PREAMBLE.pack(_MAGIC, VERSION, len(header)), header, content.state):
                digest.update(part)
                file.write(part)
            file.write(digest.digest())
            file.flush()
            os.fsync(descriptor)
            size = file.tell()
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    return size


def may_replace(path: Path) -> bool:
    """Whether a save would destroy nothing but a slot file, of ours or of llama-server's."""
    if not path.exists():
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)).startswith((_MAGIC, _LLAMA_SERVER_MAGIC))


def parse(data: bytes) -> SlotFile:
    """Parse a slot file. A ValueError's message is worded to follow the file's name."""
    if len(data) < _PREAMBLE.size or not data.startswith(_MAGIC):
        raise ValueError("is not a slotpool slot file")
    _, version, header_bytes = _PREAMBLE.unpack_from(data)
    if version > VERSION:
        raise ValueError(f"has format version {version}; this release reads up to {VERSION}")
    body = memoryview(data)[:-_DIGEST_BYTES]
    if hashlib.sha256(body).digest() != data[-_DIGEST_BYTES:]:
        raise ValueError("is damaged: its checksum does not match")
    end = _PREAMBLE.size + header_bytes
    try:
        header = msgpack.unpackb(body[_PREAMBLE.size : end], use_list=False)
    except (ValueError, TypeError, msgpack.UnpackException):
        header = None
    match header:
        case (str(model), str(layout), bytes(tokens), tuple(adapters), str(salt)):
            if len(tokens) % TOKEN_BYTES == 0 and all(map(_is_adapter, adapters)):
                return SlotFile(model, layout, tokens, adapters, salt, body[end:])
    raise ValueError("is damaged: its header cannot be read")


def _is_adapter(entry: object) -> bool:
    return isinstance(entry, tuple) and [type(item) for item in entry] == [str, float]
