"""Writes the output of all background responses, in one transaction a tick."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from sqlalchemy import Connection

from gateway.store import background
from gateway.store.background import Hold, Step
from gateway.store.errors import StoreError
from gateway.store.store import Store

T = TypeVar("T")

_TICK_SECONDS = 0.1
_CHECKS_A_TICK = 5  # for a step that must not wait
_RETRY_SECONDS = 0.5


class _Waiting(NamedTuple):
    hold: Hold
    step: Step
    is_urgent: Callable[[], bool]
    epoch: asyncio.Future[int | None]


async def until_store_answers(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call for as long as the database is down."""
    while True:
        with suppress(StoreError):
            return await call()
        await asyncio.sleep(_RETRY_SECONDS)


class StepWriter:
    """Gathers a step of each response, and stores them together."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[_Waiting] = []
        self._has_work = asyncio.Event()

    async def write(
        self, hold: Hold, step: Step, is_urgent: Callable[[], bool] = lambda: False
    ) -> int | None:
        """Store a step if the hold is valid. Return the response's epoch, or None if it ended.

        A step waits for the next tick unless `is_urgent`, as when the end of its run waits for it.
        """
        waiting = _Waiting(hold, step, is_urgent, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        self._has_work.set()
        return await waiting.epoch

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            batch = self._waiting
            self._waiting = []
            write = partial(self._store.write, partial(_add_steps, batch=batch))
            epochs = await until_store_answers(write)
            for waiting in batch:
                if not waiting.epoch.done():
                    waiting.epoch.set_result(epochs.get(waiting.hold.id))
            await self._wait_for_tick()

    async def _wait_for_tick(self) -> None:
        for _ in range(_CHECKS_A_TICK):
            await asyncio.sleep(_TICK_SECONDS / _CHECKS_A_TICK)
            if any(waiting.is_urgent() for waiting in self._waiting):
                return


def _add_steps(connection: Connection, batch: Sequence[_Waiting]) -> dict[str, int]:
    epochs = background.read_epochs(connection, [each.hold.id for each in batch], lock=True)
    held = {hold.id: step for hold, step, *_ in batch if epochs.get(hold.id) == hold.epoch}
    background.add_steps(connection, held)
    return epochs
