"""Count what JSON text holds without parsing it, which takes up to 30 times its size."""

import re
from collections.abc import Iterable

import numpy as np

from gateway.http import limits
from gateway.http.errors import ApiError

_BLOCK_BYTES = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_LEVEL_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ASTRAL_ESCAPE = re.compile(rb"\\u[dD][89abAB]")
_CONTAINER_BYTES, _VALUE_BYTES = 400, 60  # once parsed and validated


class JsonLimits:
    """Refuses JSON that nests too deeply or holds too much, as its text comes in."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._n_containers = self._n_quotes = self._n_commas = 0
        self._text_bytes = 0
        self._open_length, self._open_width = 0, 1  # of the string that the last block ended in
        self.begin_text()

    @property
    def parsed_bytes(self) -> int:
        """An estimate of the memory that all of it takes as Python's objects."""
        n_values = self._n_commas + self._n_quotes // 2
        return self._text_bytes + _CONTAINER_BYTES * self._n_containers + _VALUE_BYTES * n_values

    def begin_text(self) -> None:
        self._level = self._in_string = 0
        self._escape = b""

    def add(self, text: bytes) -> None:
        for start in range(0, len(text), _BLOCK_BYTES):
            self._count(self._structure(text[start : start + _BLOCK_BYTES]))

    def _structure(self, block: bytes) -> bytes:
        """Its brackets and commas outside strings."""
        block = (self._escape + block).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" * block.endswith(b"\\")
        self._weigh(block)
        parts = block.translate(None, _NOT_STRUCTURE).split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._n_quotes += len(parts) - 1
        self._in_string = (self._in_string + len(parts) - 1) % 2
        return outside

    def _weigh(self, block: bytes) -> None:
        """Python gives each character of a string as many bytes as the widest of them needs."""
        head, quote, rest = block.partition(b'"')
        self._extend_string(head)
        if quote:
            middle, _, tail = rest.rpartition(b'"')
            self._text_bytes += len(middle) * _width(middle)
            self._open_length, self._open_width = 0, 1
            self._extend_string(tail)

    def _extend_string(self, text: bytes) -> None:
        self._text_bytes -= self._open_length * self._open_width
        self._open_length += len(text)
        self._open_width = max(self._open_width, _width(text))
        self._text_bytes += self._open_length * self._open_width

    def _count(self, structure: bytes) -> None:
        steps = structure.translate(_LEVEL_STEPS, b",")
        n_opened, room = steps.count(1), limits.NESTING - self._level
        if n_opened > room and _rise(steps) > room:
            raise ApiError(400, f"{self._what} nests deeper than the limit of {limits.NESTING}")
        self._level += 2 * n_opened - len(steps)
        self._n_containers += n_opened
        self._n_commas += len(structure) - len(steps)
        for n, limit, kind in (
            (self._n_containers, limits.CONTAINERS, "arrays and objects"),
            (self._n_quotes // 2, limits.STRINGS, "strings and keys"),
            (self._n_commas + 1, limits.VALUES, "values"),
        ):
            if n > limit:
                raise ApiError(400, f"{self._what} holds more than the limit of {limit} {kind}")


def check_json(texts: Iterable[str], what: str) -> None:
    """For JSON inside strings, which the body's census passed over. The texts count together."""
    json_limits = JsonLimits(what)
    for text in texts:
        json_limits.begin_text()
        json_limits.add(text.encode())


def _width(text: bytes) -> int:
    """Return the bytes that Python takes for the widest character of some JSON text."""
    highest = np.frombuffer(text, np.uint8).max(initial=0)
    has_escapes = b"\\" in text and b"\\u" in text
    if highest >= 0xF0 or (has_escapes and _ASTRAL_ESCAPE.search(text)):
        return 4
    return 2 if highest >= 0xC4 or has_escapes else 1


def _rise(steps: bytes) -> int:
    return int(np.frombuffer(steps, np.int8).cumsum().max(initial=0))
