"""Writes the output of all background responses, in one transaction a tick."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from gateway.store import background
from gateway.store.background import Update
from gateway.store.errors import StoreError
from gateway.store.store import Store

T = TypeVar("T")

_TICK_SECONDS = 0.1
_CHECK_SECONDS = 0.02  # for a step whose run has ended while it waits
_RETRY_SECONDS = 0.5


class _Waiting(NamedTuple):
    update: Update
    is_ending: Callable[[], bool]
    epoch: asyncio.Future[int | None]

    @property
    def is_urgent(self) -> bool:
        return bool(self.update.response or self.update.start or self.is_ending())


async def until_store_answers(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call for as long as the database is down."""
    while True:
        with suppress(StoreError):
            return await call()
        await asyncio.sleep(_RETRY_SECONDS)


class StepWriter:
    """Gathers an update of each response, and stores them together."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[_Waiting] = []
        self._has_news = asyncio.Event()
        self._tick_at = 0.0

    async def write(
        self, update: Update, is_ending: Callable[[], bool] = lambda: False
    ) -> int | None:
        """Store an update if its hold is valid. Return the response's epoch, or None if it ended.

        It waits for the next tick, unless it is a response's first or last, or its run `is_ending`.
        """
        waiting = _Waiting(update, is_ending, asyncio.get_running_loop().create_future())
        if not self._waiting or waiting.is_urgent:
            self._has_news.set()
        self._waiting.append(waiting)
        return await waiting.epoch

    async def run(self) -> None:
        while True:
            self._has_news.clear()
            if due := self._take_due():
                await self._write_together(due)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS if self._waiting else None):
                    await self._has_news.wait()

    def _take_due(self) -> list[_Waiting]:
        """Take all that wait at a tick, and between ticks only the urgent ones."""
        now = time.monotonic()
        is_tick = now >= self._tick_at
        if is_tick and self._waiting:
            self._tick_at = now + _TICK_SECONDS
        due = []
        left = []
        for waiting in self._waiting:
            if is_tick or waiting.is_urgent:
                due.append(waiting)
            else:
                left.append(waiting)
        self._waiting = left
        return due

    async def _write_together(self, due: Sequence[_Waiting]) -> None:
        apply = partial(background.apply, updates=[waiting.update for waiting in due])
        try:
            epochs = await until_store_answers(partial(self._store.write, apply))
        except Exception as error:  # it fails these responses' tasks, and not this loop
            for waiting in due:
                if not waiting.epoch.done():
                    waiting.epoch.set_exception(error)
            return
        for waiting in due:
            if not waiting.epoch.done():
                waiting.epoch.set_result(epochs.get(waiting.update.hold.id))
