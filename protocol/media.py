"""Images and audio in a prompt.

A file takes one or more spans of the prompt's tokens, such as an image's tiles. The ids in a span
are negative, and are a hash of the file and the projector. So code that compares, hashes or stores
tokens tells media apart too, and needs only to know that a prefix never ends inside a span.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from protocol.tokens import TOKEN_BYTES

_LAST_CELLS = -(2**30)  # a span's last id lies from here up to -2, and its others lie below


class Modality(StrEnum):
    """A kind of input other than text."""

    IMAGE = "image"
    AUDIO = "audio"


@dataclass(frozen=True, slots=True)
class ProjectorInfo:
    """What the gateway knows of a model's multimodal projector (--mmproj)."""

    fingerprint: str  # of its file, and of the settings that change what it makes of an image
    modalities: tuple[str, ...]  # not Modality, since a newer worker may name more


@dataclass(frozen=True, slots=True)
class MediaSpan:
    """The run of KV cells that an image, one of its tiles or a piece of audio takes in a prompt."""

    offset: int  # in the prompt
    n_cells: int
    part: int  # which of its file's spans it is

    @property
    def end(self) -> int:
        return self.offset + self.n_cells


@dataclass(frozen=True, slots=True)
class Media:
    """A file as the client sent it, and where it stands in one prompt."""

    data: bytes
    digest: bytes  # its SHA-256
    spans: tuple[MediaSpan, ...] = ()


def span_ids(projector: str, digest: bytes, part: int, n_cells: int) -> bytes:
    """Return the packed token ids that stand for a span.

    Each id has 29 bits of the hash, so nine of them check as much as the whole digest.
    """
    stream = hashlib.shake_256(b"%b %d %b" % (projector.encode(), part, digest))
    bits = np.frombuffer(stream.digest(n_cells * TOKEN_BYTES), "<i4") & (2**29 - 1)
    ids = _LAST_CELLS - 1 - bits
    ids[-1] = _LAST_CELLS + bits[-1]
    return bytes(ids.astype("<i4"))


def spans_in(tokens: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each span in packed tokens."""
    ids = np.frombuffer(tokens, "<i4")
    boundaries = np.concatenate([[0], np.flatnonzero(ids >= _LAST_CELLS) + 1])
    for index in np.flatnonzero(ids[boundaries[1:] - 1] < 0):
        yield int(boundaries[index]), int(boundaries[index + 1])


def prefix_of_whole_spans(tokens: Sequence[int], n: int) -> int:
    """Return the length of the longest prefix, up to n tokens, that does not end inside a span."""
    while n and tokens[n - 1] < _LAST_CELLS:
        n -= 1
    return n
