"""Keep this host's processes as its models' traffic and settings want them."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from protocol.presence import Presence
from worker.launcher.crew import Surroundings
from worker.launcher.decision import Fetched, check_flags
from worker.launcher.facts import LaunchError
from worker.launcher.placement.reconcile import Life, Moves, Policy, reconcile
from worker.launcher.premises import Premises
from worker.launcher.resident import Listed, Resident
from worker.launcher.supervisor import Watcher
from worker.models.held import release
from worker.settings.router import RouterSettings
from worker.settings.spec import GatewayAddress

log = logging.getLogger("slotpool")

_TICK_SECONDS = 0.25
_STRAGGLER_SECONDS = 10.0  # that the start waits for the other models' files, once it has one's
_SPARE_SECONDS = 10.0  # for which a new spare process waits for a moment with no requests


class Launcher:
    def __init__(
        self,
        models: Sequence[Listed],
        route: GatewayAddress,
        watcher: Watcher,
        verbose: bool,
        router: RouterSettings | None = None,
    ) -> None:
        """With no router, every model is loaded at the start, and has its memory for good."""
        self._watcher, self._ids = watcher, count()
        self._premises = Premises(Surroundings(route, watcher, verbose), router)
        self._residents = {each.settings.name: self._resident(each) for each in models}
        self._told: dict[str, tuple[Presence, str]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()
        self._measuring, self._reloading = asyncio.Lock(), asyncio.Lock()
        self._refill: asyncio.Task[None] | None = None
        self._started_at = 0.0  # the latest process
        self.started, self._is_running = asyncio.Event(), False
        self._tell()

    async def start(self) -> None:
        """Returns when the first models have loaded or failed.

        Raises LaunchError if a server that is no router is left with none.
        """
        residents = list(self._residents.values())
        check_flags(models := [each.listed.settings for each in residents])
        if self._premises.router:
            await self._premises.prepare(models)
        elif residents:
            await self._measure_together(residents)
        self._is_running = True
        self.wake()
        first = [each for each in residents if each.asked_at is not None]
        while any(not (r.has_loaded or r.failure or r.late or not r.is_wanted) for r in first):  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS / 10)
        if residents and all(each.fixed and each.failure for each in residents):
            raise LaunchError(residents[0].failure)
        self.started.set()
        self._told.clear()  # failures are logged only now that they do not end the command
        self._tell()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _TICK_SECONDS)
            self._news.clear()
            for task in [task for task in self._tasks if task.done()]:
                self._tasks.remove(task)
                if not task.cancelled():
                    task.result()
            if self._is_running:
                self._step(time.monotonic())

    def wake(self) -> None:
        self._news.set()

    def load(self, name: str) -> None:
        self._residents[name].ask()
        self._tell()
        self.wake()

    def unload(self, name: str) -> None:
        self._residents[name].dismiss(self._watcher.drain_timeout)
        self._tell()
        self.wake()

    def apply(self, models: Sequence[Listed], router: RouterSettings | None) -> None:
        """Serve these from now on. `roll` sees to the changed ones that are running."""
        listed, self._premises.router = {each.settings.name: each for each in models}, router
        for name, resident in self._residents.items():
            if name not in listed:
                resident.removed = resident.stale = True
                self.unload(name)
        for name, model in listed.items():
            if name not in self._residents:
                self._residents[name] = self._resident(model)
                self._residents[name].late = True
            self._residents[name].relist(model)
        self._tell()
        self.wake()

    async def roll(self, *, everything: bool = True, quietly: bool = False) -> None:
        """Replace the processes of all models, or of those whose settings or files changed."""
        async with self._reloading:
            await self.started.wait()
            faults = []
            for resident in list(self._residents.values()):
                try:
                    await self._renew(resident, everything)
                except LaunchError as error:
                    faults.append(error)
        while any(map(_is_changing, self._residents.values())):  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS)
        for fault in faults:
            log.error("the reload stopped: %s", fault)
        if not (faults or quietly):
            log.info("the reload is complete")

    async def save(self) -> None:
        self._is_running = False
        await asyncio.gather(*(r.crew.save() for r in self._residents.values() if r.crew))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        try:
            await asyncio.gather(*(r.crew.stop() for r in self._residents.values() if r.crew))
            await self._premises.around.spares.close()
        finally:
            self._premises.close()

    def _resident(self, model: Listed) -> Resident:
        return Resident(model, self._ids, fixed=not self._premises.router)

    def _step(self, now: float) -> None:
        for resident in list(self._residents.values()):
            resident.observe(self._watcher.traffic(resident.name), now)
            self._tidy(resident)
        residents = list(self._residents.values())
        for resident in sorted(residents, key=lambda each: not each.stays):
            if not (resident.crew or resident.chore) and self._may_measure(resident):
                resident.chore = self._begin(self._measure(resident))
        router = self._premises.router or RouterSettings(most=0)
        policy = Policy(router.most, router.wait, router.autoload)
        tenants = [each.tenant(now) for each in residents if each.crew and not each.chore]
        self._carry_out(reconcile(tenants, self._premises.rooms, policy, now))
        self._tell()
        self._keep_spares(now)

    def _tidy(self, resident: Resident) -> None:
        """Once its processes are gone."""
        if resident.chore and resident.stale and not resident.crew:
            resident.chore.cancel()
        if resident.chore and resident.chore.done():
            resident.chore = None
        if resident.replicas or resident.chore:
            return
        paused = resident.traffic.n_requests
        if resident.leaves_by is not None and not resident.stale and paused:
            self._watcher.abandon(resident.name)
        resident.leaves_by, resident.draining = None, False
        # A fixed model that has served keeps the files that were accepted, until a reload.
        due = resident.is_wanted and not paused and not (resident.fixed and not resident.failure)
        if resident.stale or (due and resident.crew and resident.crew.has_other_files):
            resident.forget()
        if resident.removed:
            del self._residents[resident.name]
            self._told.pop(resident.name, None)
            self._watcher.remove(resident.name)

    def _may_measure(self, resident: Resident) -> bool:
        """Files on this host are measured one at a time, before anyone asks for them."""
        settings, residents = resident.listed.settings, self._residents.values()
        frees_room = self._reloading.locked() or any(each.stale for each in residents)
        if resident.backs_off or (resident.fixed and frees_room):
            return False
        if resident.is_wanted:
            return True
        if any(each.chore or each.living(Life.STARTING) for each in residents):
            return False
        is_local = not (settings.hf_repo or settings.draft_hf_repo)
        return is_local and not Path(settings.model).is_dir()

    def _carry_out(self, moves: Moves) -> None:
        for name, resident in self._residents.items():
            resident.draining = name in moves.drain or resident.leaves_by is not None
            resident.asleep |= name in moves.sleep
            if places := moves.stop.get(name):
                self._begin(resident.stop(places))
            if places := moves.start.get(name):
                self._watch(resident.start(places))
                self._started_at = time.monotonic()
            if name in moves.misfits:
                resident.fail("the pinned models leave it no room, in memory or in --models-max")
                resident.stale = not resident.replicas

    def _tell(self) -> None:
        for name, resident in self._residents.items():
            state, before = (resident.presence, resident.failure), self._told.get(name)
            if state != before:
                if self.started.is_set() and resident.failure not in ("", before and before[1]):
                    log.error("%s failed, and will be tried again: %s", name, resident.failure)
                self._told[name] = state
                self._watcher.tell(name, *state)

    def _keep_spares(self, now: float) -> None:
        """An import would slow the first tokens of the model that took the last spare."""
        spares, residents = self._premises.around.spares, self._residents.values()
        if not spares.lacks_any or (self._refill and not self._refill.done()):
            return
        busy = any(each.traffic.n_requests or each.is_wanted for each in residents)
        if not busy or now - self._started_at > _SPARE_SECONDS:
            self._refill, self._started_at = self._begin(spares.refill()), now

    async def _measure_together(self, residents: Sequence[Resident]) -> None:
        """Those whose files come late follow by themselves, and so do all if one does not fit."""
        fetches = {each: asyncio.create_task(self._fetch(each)) for each in residents}
        try:
            await self._premises.prepare([each.listed.settings for each in residents])
            for fetch in asyncio.as_completed(fetches.values()):
                if await fetch:
                    break
            await asyncio.wait(fetches.values(), timeout=_STRAGGLER_SECONDS)
        except BaseException:
            self._watch(fetches.values())
            raise
        done = {each: fetch.result() for each, fetch in fetches.items() if fetch.done()}
        come = {each: files for each, files in done.items() if files}
        try:
            if come:
                print(
                    await self._premises.measure([*come], [*come.values()], residents), flush=True
                )
        except LaunchError as error:
            if len(residents) == 1:
                raise
            log.debug("the models do not fit together: %s", error)
            for each in sorted(come, key=lambda each: come[each][0].header.weights_bytes):
                await self._place(each, come[each])
        finally:
            for each in fetches.keys() - done.keys():
                each.late, each.chore = True, self._begin(self._measure(each, fetches[each]))

    async def _measure(
        self, resident: Resident, fetch: asyncio.Task[Fetched | None] | None = None
    ) -> None:
        if fetched := await (fetch or self._fetch(resident)):
            await self._place(resident, fetched)

    async def _fetch(self, resident: Resident) -> Fetched | None:
        try:
            return await resident.listed.fetch()
        except LaunchError as error:
            resident.fail(str(error))
            return None

    async def _place(self, resident: Resident, fetched: Fetched) -> None:
        try:
            await self._premises.prepare([resident.listed.settings])
            async with self._measuring:
                decision = await self._premises.measure(
                    [resident], [fetched], self._residents.values()
                )
        except LaunchError as error:
            resident.fail(str(error))
        else:
            assert resident.crew
            if resident.fixed:
                print(decision, flush=True)
            else:
                resident.failure = ""
                resident.crew.want_spares()
        finally:
            for file in () if resident.crew else fetched[1]:
                release(file)

    async def _renew(self, resident: Resident, everything: bool) -> None:
        """Raises LaunchError, and then the model serves on as it was."""
        crew, serves = resident.crew, resident.living(Life.SERVING)
        if resident.removed or resident.stale or not crew:
            return
        edited = not resident.listed.runs_like(Listed(crew.settings))
        if not (edited or crew.has_other_files or (everything and serves)):
            return
        if resident.fixed and serves and not edited:
            resident.chore = self._begin(_settled(rolling := asyncio.ensure_future(crew.roll())))
            await rolling
            return
        if wanted := bool(serves or resident.asked_at):
            for file in (await resident.listed.fetch())[1]:
                release(file)
        asleep = resident.asleep
        resident.dismiss(self._watcher.drain_timeout)
        resident.stale, resident.asleep = True, asleep
        if wanted and not resident.removed:
            resident.ask()
        self._tell()

    def _begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._watch([task := asyncio.create_task(work)])
        return task

    def _watch(self, tasks: Iterable[asyncio.Task[Any]]) -> None:
        for task in tasks:
            self._tasks.add(task)
            task.add_done_callback(lambda _: self.wake())


def _is_changing(resident: Resident) -> bool:
    arriving = resident.asked_at is not None and not resident.failure
    return arriving or (resident.stale and not resident.removed)


async def _settled(task: asyncio.Future[None]) -> None:
    await asyncio.wait([task])
