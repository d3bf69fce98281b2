"""A pool of buffers for KV states on their way between tiers.

Fresh pages cost more than the copy into them, so large buffers are used again.
"""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_MIN_BYTES = 2**20  # malloc serves smaller buffers well
_MAX_IDLE_BYTES = 2**29
_SLACK = 1.125  # a buffer serves a state that is no more than so many times smaller
_MAX_IDLE_BUFFERS = 8
_idle: deque[NDArray[np.uint8]] = deque(maxlen=_MAX_IDLE_BUFFERS)


def take_buffer(n_bytes: int) -> memoryview:
    """Return a buffer that is not zeroed.

    Once nothing refers to it, its pages serve a later call of much the same size, from any thread.
    """
    if not _MIN_BYTES <= n_bytes <= _MAX_IDLE_BYTES:
        return np.empty(n_bytes, np.uint8).data
    pages = _take_idle(n_bytes)
    if pages is None:
        pages = np.empty(n_bytes, np.uint8)
    view = pages[:n_bytes]
    weakref.finalize(view, _return_to_pool, pages)
    return view.data


def prepare(n_bytes: int) -> None:
    """Fill the pool with touched buffers of this size, so that no step has to fault pages in."""
    n_states = min(_MAX_IDLE_BYTES // max(n_bytes, 1), _MAX_IDLE_BUFFERS)
    for state in [take_buffer(n_bytes) for _ in range(n_states)]:
        np.frombuffer(state, np.uint8)[:: mmap.PAGESIZE] = 0


def _take_idle(n_bytes: int) -> NDArray[np.uint8] | None:
    with suppress(IndexError):  # another thread has taken the last
        for _ in range(len(_idle)):
            pages = _idle.popleft()
            if n_bytes <= len(pages) <= _SLACK * n_bytes:
                return pages
            _idle.append(pages)
    return None


def _return_to_pool(pages: NDArray[np.uint8]) -> None:
    _idle.append(pages)
    with suppress(IndexError):
        while sum(map(len, _idle.copy())) > _MAX_IDLE_BYTES:
            _idle.popleft()
