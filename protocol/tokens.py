"""Packed token ids, as messages carry them: four little-endian bytes each."""

from collections.abc import Sequence
from struct import pack as _pack
from struct import unpack as _unpack

TOKEN_BYTES = 4


def pack(tokens: Sequence[int]) -> bytes:
    return _pack(f"<{len(tokens)}i", *tokens)


def unpack(packed: bytes) -> list[int]:
    return list(_unpack(f"<{count(packed)}i", packed))


def count(packed: bytes | bytearray) -> int:
    return len(packed) // TOKEN_BYTES


def common_prefix(first: bytes, second: bytes) -> int:
    """Return how many tokens two packed sequences share at their start, by binary search."""
    low = 0
    high = min(count(first), count(second))
    middle = high  # often one continues the other
    while low < high:
        if first.startswith(second[low * TOKEN_BYTES : middle * TOKEN_BYTES], low * TOKEN_BYTES):
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low
