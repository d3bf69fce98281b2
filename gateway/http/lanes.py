"""Costly work takes turns: apart from work of another size, and in rounds among callers."""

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
    """So many at once, and half as many of one caller, whose others do not yet stand in line."""

    def __init__(self, width: int) -> None:
        self._all, self._share = asyncio.Semaphore(width), width // 2
        self._callers: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, caller: str, begin: Callable[[], "asyncio.Future[T]"]) -> T:
        """Begin some work in its turn. It keeps its place until it ends, even if nobody waits."""
        own = self._callers.setdefault(caller, asyncio.Semaphore(self._share))
        with ExitStack() as place:
            for semaphore in (own, self._all):
                await semaphore.acquire()
                place.callback(semaphore.release)
            work, leave = begin(), place.pop_all().close
        work.add_done_callback(lambda _: leave())
        work.add_done_callback(lambda done: done.cancelled() or done.exception())  # or it is logged
        try:
            return await asyncio.shield(work)
        finally:
            del work  # its error refers to this frame, and the cycle would keep the input


class Threads:
    """Runs work beside the event loop, in one lane up to each of `sizes` and one beyond them."""

    def __init__(self, *sizes: int) -> None:
        self._sizes = sizes
        self._lanes = [FairLimiter(2) for _ in range(len(sizes) + 1)]
        self._executor = ThreadPoolExecutor(2 * len(self._lanes))

    async def run(self, caller: str, size: int, work: Callable[[], T]) -> T:
        context, abandoned = copy_context(), threading.Event()
        context.run(_abandoned.set, abandoned)
        try:
            return await self._lanes[bisect_left(self._sizes, size)].run(
                caller, lambda: asyncio.wrap_future(self._executor.submit(context.run, work))
            )
        finally:
            abandoned.set()


def stop_if_abandoned() -> None:
    """Long work calls this now and then, so that it ends once its caller has left."""
    if (abandoned := _abandoned.get(None)) and abandoned.is_set():
        raise CancelledError
