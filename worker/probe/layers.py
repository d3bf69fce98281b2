"""Deal layers and loose matrices to GPUs, by their bytes in the file."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from protocol.launch.header import Header
from protocol.launch.spec import EXPERTS, Offload

_FEED_FORWARD = r"\.ffn_(up|down|gate|gate_up)(_shexp)?$"


class Matrix(NamedTuple):
    name: str
    size: int
    home: int  # the GPU that has its layer, or else the next layers


def n_offloaded(header: Header, offload: Offload) -> int:
    n_all = header.n_layer + 1
    return n_all if offload.n_layers < 0 else min(offload.n_layers, n_all)


def has_experts(header: Header) -> bool:
    return any(re.search(EXPERTS, name) for name, _ in header.matrices)


def in_proportion(header: Header, n_layers: int, free_bytes: Sequence[int]) -> tuple[float, ...]:
    """How many of the last layers each GPU gets, so that their weights are as the rooms."""
    sizes = [0] * (header.n_layer + 1)
    for name, size in header.matrices:
        sizes[min(_layer_of(name), header.n_layer)] += size
    sizes[-1] = (header.weights_bytes - sum(sizes)) // 2  # the other half is the input's
    sizes = sizes[len(sizes) - n_layers :]
    middles = [end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True)]
    owners = [_owner(free_bytes, middle / max(sum(sizes), 1)) for middle in middles]
    return tuple(float(owners.count(gpu)) for gpu in range(len(free_bytes)))


def on_the_cpu(header: Header, offload: Offload) -> list[Matrix]:
    """The large matrices that a GPU could take over, those of the last layers first."""
    n_layers = n_offloaded(header, offload)
    first, matrices = header.n_layer + 1 - n_layers, []
    for name, size in sorted(header.matrices, key=lambda matrix: -_layer_of(matrix[0])):
        place = (_layer_of(name) - first) / n_layers
        if place >= 0 and offload.experts_on_cpu and re.search(EXPERTS, name):
            matrices.append(Matrix(name, size, _owner(offload.shares, place)))
        elif place < 0 and re.search(_FEED_FORWARD, name):
            matrices.append(Matrix(name, size, 0))
    return matrices


def pack(matrices: Sequence[Matrix], free_bytes: Sequence[int]) -> dict[Matrix, int]:
    """Each at home where it fits, and then the others wherever they do."""
    left, placed = list(free_bytes), {}
    homes = [(matrix, matrix.home) for matrix in matrices]
    for matrix, gpu in homes + [(matrix, gpu) for matrix in matrices for gpu in range(len(left))]:
        if matrix not in placed and matrix.size <= left[gpu]:
            placed[matrix] = gpu
            left[gpu] -= matrix.size
    return placed


def _owner(shares: Sequence[float], place: float) -> int:
    ends = [end / sum(shares) for end in accumulate(max(share, 0) for share in shares)]
    return min(bisect_right(ends, place), max(len(shares) - 1, 0))


def _layer_of(name: str) -> int:
    return int(name.split(".")[1])
