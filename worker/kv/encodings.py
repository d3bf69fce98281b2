"""Cache the projector's output for images and audio, whatever text stood before them.

A *span* is an image, one of its tiles, or a piece of audio. In the shared tiers it is these
little-endian values, and its name holds the format's version:

    cells, width of a row, positions, 1 if causal: int32 | rows: float32 | positions, moving: int32
"""

import hashlib
import struct
import threading
from collections import OrderedDict
from typing import NamedTuple, Protocol

import numpy as np

from worker.engine.plan import SpanEmbeddings
from worker.kv.names import OLD_SPAN_TOKENS, Entry, name_of, root_of
from worker.kv.shared import SharedTiers, Write

VERSION = 1
_HEAD = struct.Struct("<4i")
_RECENT_BYTES = 2**28


class SpanKey(NamedTuple):
    """What an encoded span is looked up by."""

    salt: str
    digest: bytes  # of the file
    part: int  # which of the file's spans it is


class Encodings(Protocol):
    """A cache of encoded spans. Any thread may use it."""

    def get(self, key: SpanKey) -> SpanEmbeddings | None: ...

    def put(self, key: SpanKey, encoded: SpanEmbeddings, seconds: float) -> None:
        """Keep a span whose encoding took `seconds`. `get` finds it at once, if there was room."""


class SharedEncodings:
    """Encoded spans in the shared tiers, for all of a host's workers."""

    def __init__(self, tiers: SharedTiers, projector: str) -> None:
        self._tiers = tiers
        self._projector = projector  # its header's fingerprint

    def get(self, key: SpanKey) -> SpanEmbeddings | None:
        entries = [self._entry(key)]
        if self._tiers.has_adopted:
            entries.append(self._old_entry(key))
        stored = next(iter(self._tiers.find(entries).values()), None)
        if not stored:
            return None
        data = self._tiers.read(stored).result()
        if not data:
            return None
        self._tiers.renew(stored.entry)
        # A prompt keeps it for long. Without a copy, the tier could not free its pages meanwhile.
        return unpack_span(memoryview(bytes(data)))

    def put(self, key: SpanKey, encoded: SpanEmbeddings, seconds: float) -> None:
        self._tiers.write(Write(self._entry(key), memoryview(pack_span(encoded)), seconds))
        self._tiers.when_published().result()

    def _entry(self, key: SpanKey) -> Entry:
        """Return a span's entry. All of a salt's spans have one parent, to be erased by."""
        root = self._tiers.root_of_spans(key.salt)
        projector = f"{self._projector} {self._tiers.labels.digests.projector}"
        span = f"span {VERSION} {projector} {key.digest.hex()} {key.part}"
        tokens = hashlib.sha256(span.encode()).digest()
        return Entry(name_of(root, tokens), root, 0, tokens)

    def _old_entry(self, key: SpanKey) -> Entry:
        """Return a span's entry as release 0.1 named it."""
        span = f"span {VERSION} {self._projector} {key.digest.hex()} {key.part}"
        root = root_of(span, [], key.salt)
        return Entry(name_of(root, OLD_SPAN_TOKENS), root, 0, OLD_SPAN_TOKENS)


class RecentEncodings:
    """The latest encoded spans, in the RAM of a worker that embeds and so has no tiers."""

    def __init__(self) -> None:
        self._kept = OrderedDict[SpanKey, SpanEmbeddings]()  # least recently used first
        self._lock = threading.Lock()

    def get(self, key: SpanKey) -> SpanEmbeddings | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def put(self, key: SpanKey, encoded: SpanEmbeddings, seconds: float) -> None:
        with self._lock:
            self._kept[key] = encoded
            n_bytes = sum(each.rows.nbytes for each in self._kept.values())
            while n_bytes > _RECENT_BYTES:
                _, oldest = self._kept.popitem(last=False)
                n_bytes -= oldest.rows.nbytes


def pack_span(encoded: SpanEmbeddings) -> bytes:
    """Return a span in its stored format."""
    head = _HEAD.pack(*encoded.rows.shape, encoded.n_positions, encoded.causal)
    return b"".join([head, encoded.rows.data, encoded.positions.data, encoded.moving.data])


def unpack_span(data: memoryview) -> SpanEmbeddings:
    """Parse a stored span. The arrays are views of `data`."""
    n, width, n_positions, causal = _HEAD.unpack_from(data)
    rows = np.frombuffer(data, "<f4", n * width, _HEAD.size).reshape(n, width)
    positions, moving = np.frombuffer(data, "<i4", -1, _HEAD.size + rows.nbytes).reshape(2, n, 4)
    return SpanEmbeddings(rows, positions, moving, n_positions, bool(causal))
