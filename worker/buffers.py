"""Memory for states on their way between tiers. Fresh pages cost more than the copy into them."""

import mmap
import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

_SMALLEST, _LARGEST = 2**20, 2**27  # bytes; malloc serves smaller ones well
N_KEPT = 8
_idle: deque[NDArray[np.uint8]] = deque(maxlen=N_KEPT)


def recycled(n_bytes: int) -> memoryview:
    """Not zeroed. Once nothing refers to it, its pages serve a later call, from any thread."""
    if not _SMALLEST <= n_bytes <= _LARGEST:
        return np.empty(n_bytes, np.uint8).data
    try:
        pages = _idle.pop()
    except IndexError:
        pages = np.empty(_LARGEST, np.uint8)  # only the pages that are written take memory
    view = pages[:n_bytes]
    weakref.finalize(view, _idle.append, pages)
    return view.data


def prepare(n_bytes: int) -> None:
    """Touch the pages of as many states of this size as are kept, so that no step has to."""
    if n_bytes <= _LARGEST:
        for state in [recycled(n_bytes) for _ in range(N_KEPT)]:
            np.frombuffer(state, np.uint8)[:: mmap.PAGESIZE] = 0
