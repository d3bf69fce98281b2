"""Count what JSON text holds without parsing it, which takes up to 30 times its size."""

from collections.abc import Iterable, Iterator

import numpy as np

from gateway.http import limits
from gateway.http.errors import ApiError

_BLOCK_BYTES = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_LEVEL_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_json(texts: Iterable[bytes], what: str) -> None:
    """Refuse texts that nest too deeply, or together hold too much."""
    n_containers = n_quotes = n_commas = 0
    for text in texts:
        level = 0
        for structure, quotes in _structure(text):
            steps = structure.translate(_LEVEL_STEPS, b",")
            n_opened = steps.count(1)
            n_containers += n_opened
            n_quotes += quotes
            n_commas += len(structure) - len(steps)
            if level + n_opened > limits.NESTING and level + _rise(steps) > limits.NESTING:
                raise ApiError(400, f"{what} nests deeper than the limit of {limits.NESTING}")
            level += 2 * n_opened - len(steps)
            for n, limit, kind in (
                (n_containers, limits.CONTAINERS, "arrays and objects"),
                (n_quotes // 2, limits.STRINGS, "strings and keys"),
                (n_commas + 1, limits.VALUES, "values"),
            ):
                if n > limit:
                    raise ApiError(400, f"{what} holds more than the limit of {limit} {kind}")


def _structure(text: bytes) -> Iterator[tuple[bytes, int]]:
    """For each block, the brackets and commas outside strings, and how many quotes it has."""
    in_string, escape = 0, b""
    for start in range(0, len(text), _BLOCK_BYTES):
        block = escape + text[start : start + _BLOCK_BYTES]
        block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * block.endswith(b"\\")
        parts = block.translate(None, _NOT_STRUCTURE).split(b'"')
        yield b"".join(parts[in_string::2]), len(parts) - 1
        in_string = (in_string + len(parts) - 1) % 2


def _rise(steps: bytes) -> int:
    return int(np.frombuffer(steps, np.int8).cumsum().max(initial=0))
