"""Keep this host's processes as its models' traffic and settings want them."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from gateway.config.policy import HostPolicy
from gateway.control.launcher.deployment import Deployment
from gateway.control.launcher.ledger import MemoryLedger
from gateway.control.launcher.listed import ListedModel
from gateway.control.launcher.preparation import Preparation
from gateway.control.launcher.processes import HostContext, ModelProcesses
from gateway.control.launcher.reconcile import Actions, reconcile
from gateway.control.launcher.resources import Resources
from gateway.control.launcher.states import Event
from gateway.control.launcher.supervisor import Watcher
from gateway.control.launcher.tiers import check_cache_flags
from protocol.launch.facts import LaunchError
from protocol.launch.spec import GatewayAddress
from protocol.presence import GpuUse, ModelStatus
from worker.probe import host

log = logging.getLogger("slotpool")

_TICK_SECONDS = 0.25
_SPARE_SECONDS = 10.0  # for which a new spare process waits for a moment with no requests


class Launcher:
    def __init__(
        self,
        models: Sequence[ListedModel],
        route: GatewayAddress,
        watcher: Watcher,
        verbose: bool,
        policy: HostPolicy,
    ) -> None:
        self._watcher, self._ids = watcher, count()
        ledger = MemoryLedger(host.available_memory(), (), policy.gpu_margin)
        self._context = HostContext(route, watcher, verbose, ledger)
        self._resources = Resources(self._context, policy)
        self._deployments = {each.settings.name: Deployment(each, self._ids) for each in models}
        self._told: dict[str, tuple[ModelStatus, str]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()
        self._preparation = Preparation(self._resources, self._deployments.values())
        self._reloading = asyncio.Lock()
        self._refill: asyncio.Task[None] | None = None
        self._started_at = 0.0  # the latest process
        self.n_rolls, self.roll_failed = 0, False  # those under way, and the last that ended
        self.started, self._is_running = asyncio.Event(), False
        self._tell()

    async def start(self) -> None:
        """Returns when the first models have loaded or failed.

        Raises LaunchError if a server that is no router is left with none.
        """
        deployments = list(self._deployments.values())
        check_cache_flags([each.listed.settings for each in deployments])
        for late, fetch in (await self._preparation.together()).items():
            late.mark_late()
            late.operation = self._begin(self._preparation.alone(late, fetch))
        self._is_running = True
        self.wake()
        first = [each for each in deployments if each.load_ordered_at is not None]
        while first := [each for each in first if each.delays_startup]:  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS / 10)
        if deployments and all(
            each.policy.starts_with_server and each.failure for each in deployments
        ):
            raise LaunchError(deployments[0].failure)
        self.started.set()
        self._told.clear()  # failures are logged only now that they do not end the command
        self._tell()

    async def run(self) -> None:
        while True:
            # On Python 3.11, wait_for would swallow a cancellation that came with news.
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._news.wait()
            self._news.clear()
            for task in [task for task in self._tasks if task.done()]:
                self._tasks.remove(task)
                if not task.cancelled():
                    task.result()
            if self._is_running:
                self._step(time.monotonic())

    def wake(self) -> None:
        self._news.set()

    def gpu_use(self) -> list[GpuUse]:
        running = {
            name: each.processes.running_places
            for name, each in self._deployments.items()
            if each.processes
        }
        return self._resources.ledger.gpu_use(running)

    def context_of(self, name: str) -> int | None:
        deployment = self._deployments.get(name)
        if deployment and deployment.processes and not deployment.is_outdated:
            return deployment.processes.n_ctx
        return None

    def load(self, name: str) -> None:
        self._deployments[name].order_load()
        self._tell()
        self.wake()

    def unload(self, name: str) -> None:
        self._deployments[name].order_unload(Event.UNLOAD, self._watcher.drain_timeout)
        self._tell()
        self.wake()

    def apply(self, models: Sequence[ListedModel], policy: HostPolicy) -> None:
        """Serve these from now on. `roll` sees to the changed ones that are running."""
        listed = {each.settings.name: each for each in models}
        self._resources.set_policy(policy)
        for name, deployment in self._deployments.items():
            if name not in listed:
                deployment.order_unload(Event.REMOVE, self._watcher.drain_timeout)
        for name, model in listed.items():
            if name not in self._deployments:
                self._deployments[name] = Deployment(model, self._ids)
                self._deployments[name].mark_late()
            self._deployments[name].relist(model)
        self._tell()
        self.wake()

    async def roll(self, *, everything: bool = True, quietly: bool = False) -> None:
        """Replace the processes of all models, or of those whose settings or files changed."""
        self.n_rolls += 1
        async with self._reloading:
            await self.started.wait()
            faults = []
            for deployment in list(self._deployments.values()):
                try:
                    await self._renew(deployment, everything)
                except LaunchError as error:
                    faults.append(f"{deployment.name}: {error}")
        while any(map(_is_changing, self._deployments.values())):  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS)
        self.n_rolls, self.roll_failed = self.n_rolls - 1, bool(faults)
        for fault in faults:
            log.error("the reload stopped: %s", fault)
        if not (faults or quietly):
            log.info("the reload is complete")

    async def save(self) -> None:
        self._is_running = False
        await asyncio.gather(*(each.save() for each in self._processes))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        try:
            await asyncio.gather(*(each.stop() for each in self._processes))
            await self._context.spares.close()
        finally:
            self._context.tiers.close()

    @property
    def _processes(self) -> list[ModelProcesses]:
        return [each.processes for each in self._deployments.values() if each.processes]

    def _step(self, now: float) -> None:
        self._tell()  # a model that has just loaded lets its requests in, or it would look idle
        for deployment in list(self._deployments.values()):
            deployment.record_traffic(self._watcher.traffic(deployment.name), now)
            self._reload_if_overwritten(deployment)
            self._clean_up(deployment)
        deployments = list(self._deployments.values())
        for deployment in sorted(deployments, key=lambda each: not each.policy.pinned):
            if not (deployment.processes or deployment.operation) and self._may_measure(deployment):
                deployment.operation = self._begin(self._preparation.alone(deployment))
        policy = self._resources.policy
        models = [each.snapshot() for each in _placeable(deployments, now - policy.max_wait / 3)]
        self._carry_out(reconcile(models, self._resources.ledger.capacity, policy, now))
        self._tell()
        self._keep_spares(now)

    def _reload_if_overwritten(self, deployment: Deployment) -> None:
        """The weights that were accepted are gone, so load what the file holds now."""
        processes = deployment.processes
        if not (processes and processes.has_lost_a_file):
            return
        if deployment.is_outdated or deployment.operation or deployment.unload_deadline is not None:
            return
        if deployment.is_serving:
            log.warning("a file of %s was overwritten in place; loading it anew", deployment.name)
            deployment.order_unload(Event.OUTDATE, drain_seconds=0)
            deployment.order_load()

    def _clean_up(self, deployment: Deployment) -> None:
        """Once its processes are gone."""
        is_leaving = deployment.is_outdated or deployment.unload_deadline is not None
        if deployment.operation and is_leaving and not deployment.processes:
            deployment.operation.cancel()
        if deployment.operation and deployment.operation.done():
            deployment.operation = None
        if deployment.replicas or deployment.operation:
            return
        paused = deployment.traffic.n_requests
        if deployment.unload_deadline is not None and not deployment.is_outdated and paused:
            self._watcher.abandon(deployment.name)
        deployment.unload_deadline = None
        if deployment.is_outdated or deployment.needs_new_files:
            deployment.drop_measurements()
            self._resources.ledger.release(deployment.name)
            self._watcher.forget(deployment.name)
        deployment.handle(Event.STOPPED)
        if deployment.is_removed:
            del self._deployments[deployment.name]
            self._told.pop(deployment.name, None)
            self._watcher.remove(deployment.name)

    def _may_measure(self, deployment: Deployment) -> bool:
        """Files on this host are measured one at a time, before anyone asks for them."""
        deployments = self._deployments.values()
        frees_room = self._reloading.locked() or any(each.is_outdated for each in deployments)
        if deployment.is_backing_off or (deployment.policy.fills_memory and frees_room):
            return False
        if deployment.is_wanted:
            return True
        if any(each.operation or each.is_starting for each in deployments):
            return False
        return deployment.listed.is_on_disk

    def _carry_out(self, actions: Actions) -> None:
        for name, deployment in self._deployments.items():
            deployment.handle(Event.EVICT if name in actions.drain else Event.KEEP)
            if name in actions.sleep:
                deployment.handle(Event.SLEEP)
            if places := actions.stop.get(name):
                self._begin(deployment.stop_replicas(places))
            if places := actions.start.get(name):
                self._watch(deployment.start_replicas(places))
                self._started_at = time.monotonic()
            if deployment.status is ModelStatus.LOADED:  # an eviction may have been called off
                deployment.load_ordered_at = None
            if name in actions.unplaceable:
                deployment.fail("the pinned models leave it no room, in memory or in --models-max")
                if not deployment.replicas:
                    deployment.handle(Event.OUTDATE)

    def _tell(self) -> None:
        for name, deployment in self._deployments.items():
            state, before = (deployment.status, deployment.failure), self._told.get(name)
            if state != before:
                if self.started.is_set() and deployment.failure not in ("", before and before[1]):
                    log.error("%s failed, and will be tried again: %s", name, deployment.failure)
                self._told[name] = state
                self._watcher.tell(name, *state)

    def _keep_spares(self, now: float) -> None:
        """An import would slow the first tokens of the model that took the last spare."""
        spares, deployments = self._context.spares, self._deployments.values()
        if not spares.lacks_any or (self._refill and not self._refill.done()):
            return
        busy = any(each.traffic.n_requests or each.is_wanted for each in deployments)
        if not busy or now - self._started_at > _SPARE_SECONDS:
            self._refill, self._started_at = self._begin(spares.refill()), now

    async def _renew(self, deployment: Deployment, everything: bool) -> None:
        """Raises LaunchError, and then the model serves on as it was."""
        processes, serves = deployment.processes, deployment.is_serving
        if deployment.is_removed or deployment.is_outdated or not processes:
            return
        edited = not deployment.listed.runs_like(deployment.measured)
        if not (edited or processes.has_other_files or (everything and serves)):
            return
        if deployment.policy.rolling_reload and serves and not edited:
            rolling = asyncio.ensure_future(processes.roll())
            deployment.operation = self._begin(_settled(rolling))
            await rolling
            return
        if wanted := bool(serves or deployment.load_ordered_at):
            await self._preparation.check(deployment)
        deployment.order_unload(Event.OUTDATE, self._watcher.drain_timeout)
        if wanted and not deployment.is_removed:
            deployment.order_load()
        self._tell()

    def _begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._watch([task := asyncio.create_task(work)])
        return task

    def _watch(self, tasks: Iterable[asyncio.Task[Any]]) -> None:
        for task in tasks:
            self._tasks.add(task)
            task.add_done_callback(lambda _: self.wake())


def _placeable(deployments: Sequence[Deployment], horizon: float) -> Iterator[Deployment]:
    """None overtakes a model that is only being measured, if that began to wait after `horizon`."""
    measuring = (each for each in deployments if each.operation and not each.processes)
    times = (each.traffic.waiting_since for each in measuring if each.listed.is_on_disk)
    first = min((since for since in times if since and since > horizon), default=math.inf)
    for each in deployments:
        overtakes = not each.replicas and (each.traffic.waiting_since or 0) > first
        if each.processes and not (each.operation or overtakes):
            yield each


def _is_changing(deployment: Deployment) -> bool:
    arriving = deployment.load_ordered_at is not None and not deployment.failure
    return arriving or (deployment.is_outdated and not deployment.is_removed)


async def _settled(task: asyncio.Future[None]) -> None:
    await asyncio.wait([task])
