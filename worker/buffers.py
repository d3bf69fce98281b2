"""Memory for states on their way between tiers. Fresh pages cost more than the copy into them."""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_SMALLEST = 2**20  # bytes; malloc serves smaller ones well
_MOST_IDLE_BYTES = 2**29
_SLACK = 1.125  # a buffer serves a state that is no more than so many times smaller
_N_KEPT = 8
_idle: deque[NDArray[np.uint8]] = deque(maxlen=_N_KEPT)


def recycled(n_bytes: int) -> memoryview:
    """Return a buffer that is not zeroed.

    Once nothing refers to it, its pages serve a later call of much the same size, from any thread.
    """
    if not _SMALLEST <= n_bytes <= _MOST_IDLE_BYTES:
        return np.empty(n_bytes, np.uint8).data
    pages = _take_idle(n_bytes)
    if pages is None:
        pages = np.empty(n_bytes, np.uint8)
    view = pages[:n_bytes]
    weakref.finalize(view, _keep, pages)
    return view.data


def prepare(n_bytes: int) -> None:
    """Touch the pages of as many states of this size as are kept, so that no step has to."""
    n_states = min(_MOST_IDLE_BYTES // max(n_bytes, 1), _N_KEPT)
    for state in [recycled(n_bytes) for _ in range(n_states)]:
        np.frombuffer(state, np.uint8)[:: mmap.PAGESIZE] = 0


def _take_idle(n_bytes: int) -> NDArray[np.uint8] | None:
    with suppress(IndexError):  # another thread has taken the last
        for _ in range(len(_idle)):
            pages = _idle.popleft()
            if n_bytes <= len(pages) <= _SLACK * n_bytes:
                return pages
            _idle.append(pages)
    return None


def _keep(pages: NDArray[np.uint8]) -> None:
    _idle.append(pages)
    with suppress(IndexError):
        while sum(map(len, _idle.copy())) > _MOST_IDLE_BYTES:
            _idle.popleft()
