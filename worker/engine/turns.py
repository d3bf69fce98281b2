"""A projector on the CPU takes turns at the cores with the loop.

Side by side both would crawl, since all of a graph's threads stall when one loses its core.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LEAST_SECONDS = 0.1  # of the projector's turn, which also lasts as long as the loop's last did
_PATIENCE = 1.0  # seconds; then the loop goes ahead, as one operation may take very long


class CoreTurns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._loop_wants = self._projector_wants = self._projector_has = False
        self._due = 0.0

    @contextmanager
    def for_loop(self) -> Iterator[None]:
        with self._changed:
            self._loop_wants = True
            self._changed.wait_for(lambda: not self._projector_has, _PATIENCE)
        started = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                now = time.monotonic()
                self._due = now + max(now - started, _LEAST_SECONDS)
                self._loop_wants, self._projector_has = False, self._projector_wants
                self._changed.notify_all()

    @contextmanager
    def for_projector(self) -> Iterator[None]:
        self._queue()
        try:
            yield
        finally:
            with self._changed:
                self._projector_wants = self._projector_has = False
                self._changed.notify_all()

    def offer(self) -> None:
        """The projector is between two operations, and could wait."""
        if self._loop_wants and time.monotonic() >= self._due:
            self._queue()

    def _queue(self) -> None:
        with self._changed:
            self._projector_wants, self._projector_has = True, not self._loop_wants
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._projector_has)
