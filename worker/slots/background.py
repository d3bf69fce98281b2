"""Slow work, on threads beside the loop. Its outcome is applied on the loop, between steps."""

import os
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Background:
    """A task has at most one piece of work here."""

    def __init__(self, n_threads: int) -> None:
        self._threads = futures.ThreadPoolExecutor(n_threads)
        self._work: dict[int, tuple[futures.Future[Any], Callable[[Any], None]]] = {}  # by task
        self.bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        """Readable once something has finished."""

    def __len__(self) -> int:
        return len(self._work)

    def __contains__(self, task: int) -> bool:
        return task in self._work

    def start(self, task: int, work: Callable[[], T], then: Callable[[T], None]) -> None:
        future = self._threads.submit(work)
        self._work[task] = future, then
        future.add_done_callback(lambda _: os.eventfd_write(self.bell, 1))

    def abandon(self, ends: Callable[[int], bool]) -> None:
        for task in [*filter(ends, self._work)]:
            self._work.pop(task)[0].cancel()

    def wait(self, tasks: list[int], seconds: float) -> None:
        futures.wait([self._work[task][0] for task in tasks], seconds)

    def finished(self) -> Iterator[tuple[int, Callable[[], None]]]:
        """Tasks, each with a call that applies its work's result, or raises its exception."""
        with suppress(BlockingIOError):
            os.eventfd_read(self.bell)
        for task in [task for task, (future, _) in self._work.items() if future.done()]:
            future, then = self._work.pop(task)
            yield task, lambda future=future, then=then: then(future.result())  # type: ignore[misc]
