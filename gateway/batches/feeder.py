"""`Feeder`, which keeps a model supplied with one key's lines, and stores their results."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from gateway.batches.line import LineRun, find_model
from gateway.generation.catalog import ServedModel
from gateway.routes.call import Service
from gateway.store import batches_lines
from gateway.store.batches import LineResult
from gateway.store.batches_lines import Backlog, LineId, Room
from gateway.store.errors import StoreError

log = logging.getLogger("slotpool")

_LINES_A_SLOT = 2  # so that a line is ready whenever a slot comes free
_EXTRA_LINES = 8
_MAX_BYTES = 2**24  # of the bodies of the lines that it holds
_SAVE_SHARE = 0.25  # of its lines; once so many have ended, it saves them and claims more
_SAVE_SECONDS = 0.5
_START_SECONDS = 0.001  # between the starts of two lines, in which live requests are served
_STALL_SECONDS = 60.0  # in which none of its lines has run, after which other nodes may take them
_HAND_OVER_SECONDS = 2.0  # for them to claim those
_CLOSE_SECONDS = 2.0


class Feeder:
    """Runs the lines of one backlog, a few at a time, for as long as this node can."""

    def __init__(self, service: Service, backlog: Backlog) -> None:
        self._service = service
        self._store = service.store
        self._node_id = service.store.node_id
        self._backlog = backlog
        self._runs: dict[LineId, LineRun] = {}  # until their results are stored
        self._should_save = asyncio.Event()
        self._checked_at = time.monotonic()  # for lost lines
        self._claimed_at = time.monotonic()

    @property
    def can_claim(self) -> bool:
        served = self._find_loaded_model()
        return served is not None and served.pool.ready and not self._service.draining

    async def run(self) -> None:
        """Run lines until none is left. Whatever ends it, unfinished lines go back to the store."""
        with self._service.node_lease.held():
            try:
                await self._feed()
            except Exception:
                log.exception("the lines of a batch could not be run, and will be tried again")
            finally:
                await self._close()
        if self._runs:
            await asyncio.sleep(_HAND_OVER_SECONDS)

    async def _feed(self) -> None:
        while self._find_loaded_model():
            self._should_save.clear()
            try:
                await self._save_results()
                await self._drop_lost_lines()
                await self._claim_lines(held=self._runs)
                if self._has_stalled():
                    await self._offer_lines()
            except StoreError:  # the lines run on, and their results wait
                await asyncio.sleep(_SAVE_SECONDS)
                continue
            if not self._runs:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(_SAVE_SECONDS):
                    await self._should_save.wait()

    async def _close(self) -> None:
        for run in self._runs.values():
            run.cancel()
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._save_results()
                if self._runs:
                    await self._release_lines()

    async def _offer_lines(self) -> None:
        """Let other nodes take its lines. Those that it gets back go on where they were."""
        await self._release_lines()
        await asyncio.sleep(_HAND_OVER_SECONDS)
        await self._claim_lines(held={})

    async def _release_lines(self) -> None:
        release = partial(batches_lines.release, node_id=self._node_id, backlog=self._backlog)
        await self._store.write(release)

    def _find_loaded_model(self) -> ServedModel | None:
        served = find_model(self._service, self._backlog)
        return served if served and served.pool.load_queue.is_open else None

    async def _save_results(self) -> None:
        by_batch: defaultdict[str, list[LineResult]] = defaultdict(list)
        for run in self._runs.values():
            if run.result:
                by_batch[run.line.batch_id].append(run.result)
        for id, results in by_batch.items():
            await self._store.write(
                partial(batches_lines.answer, node_id=self._node_id, batch_id=id, results=results)
            )
            for result in results:
                del self._runs[id, result.number]

    async def _drop_lost_lines(self) -> None:
        if not self._runs or time.monotonic() - self._checked_at < _SAVE_SECONDS:
            return
        self._checked_at = time.monotonic()
        find = partial(batches_lines.find_lost, node_id=self._node_id, known=list(self._runs))
        for id in await self._store.read(find):
            self._runs.pop(id).cancel()

    async def _claim_lines(self, held: Mapping[LineId, LineRun]) -> None:
        """Claim as many lines as fit beside those that it holds, and start the new ones."""
        n_bytes = sum(len(run.line.body) for run in held.values())
        room = Room(self._count_wanted_lines() - len(held), _MAX_BYTES - n_bytes)
        if min(room) <= 0:
            return
        claim = partial(
            batches_lines.claim,
            node_id=self._node_id,
            backlog=self._backlog,
            room=room,
            known=list(held),
        )
        for line in await self._store.write(claim):
            self._claimed_at = time.monotonic()
            if line.id in self._runs:
                continue
            self._runs[line.id] = LineRun(self._service, self._backlog, line, self._count_ending)
            await asyncio.sleep(_START_SECONDS)

    def _count_wanted_lines(self) -> int:
        served = self._find_loaded_model()
        caller = self._service.keyring.find_owner(self._backlog.owner)
        if not (served and caller and self.can_claim):
            return 0
        n_slots = sum(len(worker.slots) for worker in served.pool.workers.ready)
        n_lines = _LINES_A_SLOT * n_slots + _EXTRA_LINES
        return min(n_lines, caller.max_requests or n_lines)

    def _count_ending(self) -> None:
        n_ended = sum(run.result is not None for run in self._runs.values())
        if n_ended >= _SAVE_SHARE * len(self._runs):
            self._should_save.set()

    def _has_stalled(self) -> bool:
        """Return whether its lines have long stood still, as when live requests fill this node."""
        since = time.monotonic() - _STALL_SECONDS
        if not self._runs or self._claimed_at > since:
            return False
        return not any(run.result or run.has_run_since(since) for run in self._runs.values())
