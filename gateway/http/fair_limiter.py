"""Limits how much costly work runs at once, so that no caller and no large job starves others."""

import asyncio
import threading
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


class FairLimiter:
    """Runs up to `width` jobs at once, and at most half as many for one caller.

    A caller's further jobs wait outside the shared queue, so callers take turns.
    """

    def __init__(self, width: int) -> None:
        self._all = asyncio.Semaphore(width)
        self._share = width // 2
        self._callers: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, caller: str, begin: Callable[[], "asyncio.Future[T]"]) -> T:
        """Start a job in its turn. It counts until it ends, even if this call is cancelled."""
        per_caller = self._callers.setdefault(caller, asyncio.Semaphore(self._share))
        with ExitStack() as acquired:
            for semaphore in (per_caller, self._all):
                await semaphore.acquire()
                acquired.callback(semaphore.release)
            work = begin()
            release = acquired.pop_all().close
        work.add_done_callback(lambda _: release())
        # asyncio logs an exception that nobody has retrieved.
        work.add_done_callback(lambda done: None if done.cancelled() else done.exception())
        try:
            return await asyncio.shield(work)
        finally:
            del work  # its error refers to this frame, and the cycle would keep the input


class FairThreadPool:
    """A thread pool in which small jobs never wait behind large ones.

    It has one `FairLimiter` for the jobs up to each of `sizes`, and one for all larger jobs.
    """

    def __init__(self, *sizes: int) -> None:
        self._sizes = sizes
        self._limiters = [FairLimiter(2) for _ in range(len(sizes) + 1)]
        self._executor = ThreadPoolExecutor(2 * len(self._limiters))

    async def run(self, caller: str, size: int, work: Callable[[], T]) -> T:
        """Run `work` in a thread, and return its result."""
        abandoned = threading.Event()
        context = copy_context()
        context.run(_abandoned.set, abandoned)
        limiter = self._limiters[bisect_left(self._sizes, size)]
        try:
            return await limiter.run(
                caller, lambda: asyncio.wrap_future(self._executor.submit(context.run, work))
            )
        finally:
            abandoned.set()


def stop_if_abandoned() -> None:
    """Raise if nobody waits for this thread's job any more. Long jobs call it now and then."""
    abandoned = _abandoned.get(None)
    if abandoned and abandoned.is_set():
        raise CancelledError
