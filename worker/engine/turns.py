"""Let a projector on the CPU and the worker's loop take turns at the cores.

Side by side both would crawl, since all of a graph's threads stall when one loses its core.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_MIN_TURN_SECONDS = 0.1  # the projector's turn also lasts as long as the loop's last did
_MAX_WAIT_SECONDS = 1.0  # then the loop goes ahead, as one operation may take very long


class CoreTurns:
    """A lock on the cores, which the projector gives up between operations if the loop waits."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._loop_wants = self._projector_wants = self._projector_runs = False
        self._turn_ends_at = 0.0

    @contextmanager
    def for_loop(self) -> Iterator[None]:
        with self._changed:
            self._loop_wants = True
            self._changed.wait_for(lambda: not self._projector_runs, _MAX_WAIT_SECONDS)
        started = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                now = time.monotonic()
                self._turn_ends_at = now + max(now - started, _MIN_TURN_SECONDS)
                self._loop_wants = False
                self._projector_runs = self._projector_wants
                self._changed.notify_all()

    @contextmanager
    def for_projector(self) -> Iterator[None]:
        self._wait_for_projector_turn()
        try:
            yield
        finally:
            with self._changed:
                self._projector_wants = self._projector_runs = False
                self._changed.notify_all()

    def yield_if_due(self) -> None:
        """Pause the projector for one turn of the loop, if that waits and the time is up."""
        if self._loop_wants and time.monotonic() >= self._turn_ends_at:
            self._wait_for_projector_turn()

    def _wait_for_projector_turn(self) -> None:
        with self._changed:
            self._projector_wants = True
            self._projector_runs = not self._loop_wants
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._projector_runs)
