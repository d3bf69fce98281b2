"""Token ids travel packed: four little-endian bytes each."""

from collections.abc import Sequence
from struct import pack as _pack
from struct import unpack as _unpack

import numpy as np

TOKEN_BYTES = 4


def pack(tokens: Sequence[int]) -> bytes:
    return _pack(f"<{len(tokens)}i", *tokens)


def unpack(packed: bytes) -> list[int]:
    return list(_unpack(f"<{count(packed)}i", packed))


def count(packed: bytes | bytearray) -> int:
    return len(packed) // TOKEN_BYTES


def common_prefix(first: bytes, second: bytes) -> int:
    """How many tokens two packed sequences share at their start."""
    n = min(count(first), count(second))
    differs = np.frombuffer(first, "<i4", n) != np.frombuffer(second, "<i4", n)
    return int(differs.argmax()) if differs.any() else n
