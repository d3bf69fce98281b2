"""Assigns a model's layers and single matrices to GPUs, by their bytes in the file."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, product
from typing import NamedTuple

from protocol.launch.header import Header
from protocol.launch.spec import EXPERTS, Offload

_FEED_FORWARD = r"\.ffn_(up|down|gate|gate_up)(_shexp)?$"


class Matrix(NamedTuple):
    """A weight matrix that can go to a GPU apart from its layer."""

    name: str
    size: int
    preferred_gpu: int  # The GPU that has its layer, or else the layers after it.


def n_offloaded(header: Header, offload: Offload) -> int:
    """Return the number of layers on the GPUs. The output counts as one."""
    n_all = header.n_layer + 1
    return n_all if offload.n_layers < 0 else min(offload.n_layers, n_all)


def has_experts(header: Header) -> bool:
    return any(re.search(EXPERTS, name) for name, _ in header.matrices)


def split_layers(header: Header, n_layers: int, free_bytes: Sequence[int]) -> tuple[float, ...]:
    """Return how many of the last `n_layers` each GPU gets, in proportion to its free bytes."""
    sizes = [0] * (header.n_layer + 1)
    for name, size in header.matrices:
        sizes[min(_layer_of(name), header.n_layer)] += size
    # Half of the other bytes are the output's, and half the input's.
    sizes[-1] = (header.weights_bytes - sum(sizes)) // 2
    sizes = sizes[len(sizes) - n_layers :]
    middles = [end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True)]
    owners = [_gpu_at(free_bytes, middle / max(sum(sizes), 1)) for middle in middles]
    return tuple(float(owners.count(gpu)) for gpu in range(len(free_bytes)))


def cpu_matrices(header: Header, offload: Offload) -> list[Matrix]:
    """Return the CPU's large matrices that a GPU could take, those of the last layers first."""
    n_layers = n_offloaded(header, offload)
    first_offloaded = header.n_layer + 1 - n_layers
    matrices = []
    for name, size in sorted(header.matrices, key=lambda matrix: -_layer_of(matrix[0])):
        fraction = (_layer_of(name) - first_offloaded) / n_layers
        if fraction >= 0 and offload.experts_on_cpu and re.search(EXPERTS, name):
            matrices.append(Matrix(name, size, _gpu_at(offload.shares, fraction)))
        elif fraction < 0 and re.search(_FEED_FORWARD, name):
            matrices.append(Matrix(name, size, 0))
    return matrices


def pack_matrices(matrices: Sequence[Matrix], free_bytes: Sequence[int]) -> dict[Matrix, int]:
    """Assign matrices to the GPU that they prefer, and then the rest to any that has space."""
    left = list(free_bytes)
    placed = {}
    choices = [(matrix, matrix.preferred_gpu) for matrix in matrices]
    choices += product(matrices, range(len(left)))
    for matrix, gpu in choices:
        if matrix not in placed and matrix.size <= left[gpu]:
            placed[matrix] = gpu
            left[gpu] -= matrix.size
    return placed


def _gpu_at(shares: Sequence[float], fraction: float) -> int:
    """Return the GPU whose share covers the point that lies `fraction` through the layers."""
    ends = [end / sum(shares) for end in accumulate(max(share, 0) for share in shares)]
    return min(bisect_right(ends, fraction), max(len(shares) - 1, 0))


def _layer_of(name: str) -> int:
    return int(name.split(".")[1])
