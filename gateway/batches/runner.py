"""The loops that find the batches to run and to stop, and that clean up after them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial

from sqlalchemy import Connection

from gateway.batches.feeder import Feeder
from gateway.batches.line import find_model
from gateway.routes.batches.results import write_stopped_line
from gateway.routes.call import Service
from gateway.store import batches, batches_lines, files
from gateway.store.batches_lines import Backlog
from gateway.store.errors import StoreError

log = logging.getLogger("slotpool")

_POLL_SECONDS = 0.5
_CLEAN_SECONDS = 5.0
_STAGED_SECONDS = 60.0  # beyond the time for which an upload may wait, before it counts as dead


async def run_batches(service: Service) -> None:
    """Run the lines of unfinished batches, until cancelled."""
    runner = _Runner(service)
    try:
        await asyncio.gather(
            _repeat(service, runner.start_feeders, _POLL_SECONDS),
            _repeat(service, partial(end_stopped_batches, service), _POLL_SECONDS),
            _repeat(service, partial(clean_up, service), _CLEAN_SECONDS),
        )
    finally:
        await runner.close()


async def end_stopped_batches(service: Service) -> None:
    """Give the remaining lines of cancelled and expired batches their results."""
    store = service.store
    for id in await store.read(batches.find_due_to_stop):
        end_some = partial(batches_lines.end_some, batch_id=id, write_result=write_stopped_line)
        while await store.write(end_some):
            pass


async def clean_up(service: Service) -> None:
    """Delete expired files and what dead servers were uploading, and keep results within size."""
    settings = service.settings
    staged_seconds = settings.client_timeout + settings.queue_timeout + _STAGED_SECONDS

    def clean(connection: Connection) -> int:
        batches.stop_if_store_is_full(connection, settings.store_mib)
        batches.keep_unfinished(connection)
        return files.delete_overdue(connection, staged_seconds)

    if await service.store.write(clean):
        await service.store.erase(lambda _: None)


async def _repeat(service: Service, work: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        if not service.store.exists:
            continue
        try:
            await work()
        except StoreError:
            pass  # the store has logged it
        except Exception:
            log.exception("work on batches has failed, and will be tried again")


class _Runner:
    """Keeps a feeder running for each backlog that this node can serve, and asks for its model."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._feeders: dict[Backlog, asyncio.Task[None]] = {}
        self._leases = ExitStack()

    async def start_feeders(self) -> None:
        service = self._service
        find = partial(batches_lines.find_backlogs, node_id=service.store.node_id)
        backlogs = await service.store.read(find)
        self._lease_models([] if service.draining else backlogs)
        self._feeders = {key: task for key, task in self._feeders.items() if not task.done()}
        for backlog in backlogs:
            if backlog in self._feeders:
                continue
            feeder = Feeder(service, backlog)
            if feeder.can_claim:
                self._feeders[backlog] = asyncio.create_task(feeder.run())

    async def close(self) -> None:
        for task in self._feeders.values():
            task.cancel()
        await asyncio.gather(*self._feeders.values(), return_exceptions=True)
        self._leases.close()

    def _lease_models(self, backlogs: Sequence[Backlog]) -> None:
        """Hold a lease on these models only, so that each stays loaded until its last line."""
        self._leases.close()
        for backlog in backlogs:
            served = find_model(self._service, backlog)
            if served and (self._service.autoloads or not served.is_unloaded):
                self._leases.enter_context(served.pool.lease(for_batch=True))
