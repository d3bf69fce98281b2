"""Starts and stops all that works on the store without a client: timers, replies and batches."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from gateway.batches.runner import run_batches
from gateway.routes.call import Service
from gateway.routes.openai.responses.background import continue_responses
from gateway.store.errors import StoreError
from gateway.store.upkeep import sweep_for_ever

log = logging.getLogger("slotpool")


@asynccontextmanager
async def running_stored_work(service: Service) -> AsyncIterator[None]:
    """Run the loops during the block. At its end, unfinished work is left for the next server."""
    loops = []
    if service.store.is_enabled:
        loops = [
            continue_responses(service),
            run_batches(service),
            service.node_lease.run(),
            service.usage.save_for_ever(),
            sweep_for_ever(service.store, lambda: service.settings),
        ]
    tasks = [asyncio.create_task(loop) for loop in loops]
    for task in tasks:
        task.add_done_callback(_log_failure)
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await service.node_lease.end()


async def close_store(service: Service) -> None:
    """Save the last usage, once every request has ended, and close the connections."""
    with suppress(StoreError):
        await service.usage.save()
    await service.store.close()


def _log_failure(task: "asyncio.Task[None]") -> None:
    if not task.cancelled() and task.exception():
        log.error("work on the store has stopped", exc_info=task.exception())
