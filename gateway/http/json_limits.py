"""Counts what JSON text holds without parsing it, since parsing takes up to 30 times its size."""

import re
from collections.abc import Iterable

import numpy as np

from gateway.http import limits
from gateway.http.errors import ApiError

_BLOCK_BYTES = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_LEVEL_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as int8
_ASTRAL_ESCAPE = re.compile(rb"\\u[dD][89abAB]")
_CONTAINER_BYTES = 400  # of an array or object, once parsed and validated
_VALUE_BYTES = 60


class JsonLimits:
    """Refuses JSON that nests too deeply or holds too much, as its text comes in."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._n_containers = self._n_quotes = self._n_commas = 0
        self._text_bytes = 0
        self._open_length = 0  # of the string that the last block ended in
        self._open_width = 1
        self.begin_text()

    @property
    def parsed_bytes(self) -> int:
        """An estimate of the memory that the text so far will take as Python objects."""
        n_values = self._n_commas + self._n_quotes // 2
        return self._text_bytes + _CONTAINER_BYTES * self._n_containers + _VALUE_BYTES * n_values

    def begin_text(self) -> None:
        """Start another JSON text. The totals carry over."""
        self._level = 0
        self._in_string = False
        self._escape = b""  # a backslash that ended the last block

    def add(self, text: bytes) -> None:
        """Count the next bytes of the text, and raise a 400 if they pass a limit."""
        for start in range(0, len(text), _BLOCK_BYTES):
            self._count_structure(self._strip_strings(text[start : start + _BLOCK_BYTES]))

    def _strip_strings(self, block: bytes) -> bytes:
        """Count a block's strings, and return the brackets and commas outside them."""
        block = (self._escape + block).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if block.endswith(b"\\") else b""
        self._count_text_bytes(block)
        parts = block.translate(None, _NOT_STRUCTURE).split(b'"')
        outside = b"".join(parts[1::2] if self._in_string else parts[::2])
        n_quotes = len(parts) - 1
        self._n_quotes += n_quotes
        if n_quotes % 2:
            self._in_string = not self._in_string
        return outside

    def _count_text_bytes(self, block: bytes) -> None:
        """Add up the memory of strings, in which each character is as wide as the widest."""
        head, quote, rest = block.partition(b'"')
        self._extend_string(head)
        if quote:
            middle, _, tail = rest.rpartition(b'"')
            self._text_bytes += len(middle) * _character_bytes(middle)
            self._open_length = 0
            self._open_width = 1
            self._extend_string(tail)

    def _extend_string(self, text: bytes) -> None:
        self._text_bytes -= self._open_length * self._open_width
        self._open_length += len(text)
        self._open_width = max(self._open_width, _character_bytes(text))
        self._text_bytes += self._open_length * self._open_width

    def _count_structure(self, structure: bytes) -> None:
        steps = structure.translate(_LEVEL_STEPS, b",")
        n_opened = steps.count(1)
        levels_left = limits.NESTING - self._level
        if n_opened > levels_left and _max_depth(steps) > levels_left:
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
    """Apply the body's limits to JSON that arrived inside strings. The texts count together."""
    json_limits = JsonLimits(what)
    for text in texts:
        json_limits.begin_text()
        json_limits.add(text.encode())


def _character_bytes(text: bytes) -> int:
    """Return the bytes that Python takes for the widest character of some JSON text."""
    highest = np.frombuffer(text, np.uint8).max(initial=0)
    has_escapes = b"\\" in text and b"\\u" in text
    if highest >= 0xF0 or (has_escapes and _ASTRAL_ESCAPE.search(text)):
        return 4
    return 2 if highest >= 0xC4 or has_escapes else 1


def _max_depth(steps: bytes) -> int:
    return int(np.frombuffer(steps, np.int8).cumsum().max(initial=0))
