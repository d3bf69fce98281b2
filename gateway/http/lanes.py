"""Costly work takes turns: apart from work of another size, and in rounds among callers."""

import asyncio
import threading
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


class Lane:
    """So many at once, and half as many of one caller, whose others do not yet stand in line."""

    def __init__(self, width: int) -> None:
        self._all, self._share = asyncio.Semaphore(width), width // 2
        self._callers: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def turn(self, caller: str) -> AsyncIterator[None]:
        async with self._callers.setdefault(caller, asyncio.Semaphore(self._share)), self._all:
            yield


class Threads:
    """Runs work beside the event loop, in one lane up to each of `sizes` and one beyond them."""

    def __init__(self, *sizes: int) -> None:
        self._sizes = sizes
        self._lanes = [Lane(2) for _ in range(len(sizes) + 1)]
        self._executor = ThreadPoolExecutor(2 * len(self._lanes))

    async def run(self, caller: str, size: int, work: Callable[[], T]) -> T:
        async with self._lanes[bisect_left(self._sizes, size)].turn(caller):
            context, abandoned = copy_context(), threading.Event()
            context.run(_abandoned.set, abandoned)
            result = asyncio.wrap_future(self._executor.submit(context.run, work))
            try:
                return await asyncio.shield(result)
            except asyncio.CancelledError:
                abandoned.set()
                await asyncio.gather(result, return_exceptions=True)  # it still fills its lane
                raise


def stop_if_abandoned() -> None:
    """Long work calls this now and then, so that it ends once its caller has left."""
    if (abandoned := _abandoned.get(None)) and abandoned.is_set():
        raise CancelledError
