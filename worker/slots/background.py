"""A thread pool for work that would hold the loop up."""

import os
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class _Work(NamedTuple):
    future: futures.Future[Any]
    on_result: Callable[[Any], None]

    def apply(self) -> None:
        self.on_result(self.future.result())


class Background:
    """Runs at most one function for each task on a thread. The loop applies the results."""

    def __init__(self, n_threads: int) -> None:
        self._threads = futures.ThreadPoolExecutor(n_threads)
        self._work: dict[int, _Work] = {}  # by task id
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        """Becomes readable when some work has finished."""

    def __contains__(self, task_id: int) -> bool:
        return task_id in self._work

    def start(self, task_id: int, work: Callable[[], T], on_result: Callable[[T], None]) -> None:
        future = self._threads.submit(work)
        self._work[task_id] = _Work(future, on_result)
        future.add_done_callback(lambda _: os.eventfd_write(self.wakeup_fd, 1))

    def cancel(self, is_cancelled: Callable[[int], bool]) -> None:
        """Drop the work of the matching task ids. Work that has begun runs on, and is ignored."""
        for task_id in list(filter(is_cancelled, self._work)):
            self._work.pop(task_id).future.cancel()

    def wait(self, task_ids: list[int], seconds: float) -> None:
        futures.wait([self._work[task_id].future for task_id in task_ids], seconds)

    def take_finished(self) -> Iterator[tuple[int, Callable[[], None]]]:
        """Yield task ids, each with a call that applies its result, or raises its exception."""
        with suppress(BlockingIOError):
            os.eventfd_read(self.wakeup_fd)
        finished = [task_id for task_id, work in self._work.items() if work.future.done()]
        for task_id in finished:
            yield task_id, self._work.pop(task_id).apply
