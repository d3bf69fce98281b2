"""The loop that keeps this host's processes as its models' traffic and settings want them."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Coroutine, Iterable, Sequence
from contextlib import suppress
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
from protocol.model_status import GpuUse, ModelStatus
from worker.probe import host

log = logging.getLogger("slotpool")

_TICK_SECONDS = 0.25
_SPARE_DELAY_SECONDS = 10.0  # for which a new spare process waits for a moment with no requests
_MEASURING_PART_OF_WAIT = 1 / 3  # of --models-wait, in which no model overtakes one being measured


class Launcher:
    """Measures, loads, unloads and reloads the models of one host.

    `run` must be running while `start` is awaited. All changes of workers happen in its steps.
    """

    def __init__(
        self,
        models: Sequence[ListedModel],
        route: GatewayAddress,
        watcher: Watcher,
        verbose: bool,
        policy: HostPolicy,
    ) -> None:
        self.started = asyncio.Event()
        self.n_reloads = 0  # reloads under way
        self.last_reload_failed = False  # of the last reload that ended

        self._watcher = watcher
        self._worker_ids = itertools.count()
        self._deployments = {
            model.settings.name: Deployment(model, self._worker_ids) for model in models
        }
        self._first_loads = [each for each in self._deployments.values() if _lacks_first_load(each)]
        ledger = MemoryLedger(host.available_memory(), gpu_margin=policy.gpu_margin)
        self._context = HostContext(route, watcher, verbose, ledger)
        self._resources = Resources(self._context, policy)
        self._preparation = Preparation(self._resources, self._deployments.values())

        self._is_running = False
        self._wakeup = asyncio.Event()
        self._reloading = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._refilling_spares: asyncio.Task[None] | None = None
        self._last_spawn_at = -math.inf
        self._published: dict[str, tuple[ModelStatus, str]] = {}  # each status, with its failure
        self._publish_statuses()

    async def start(self) -> None:
        """Return when the first models have loaded or failed.

        Raises LaunchError if the server starts with its models, and all have failed.
        """
        deployments = list(self._deployments.values())
        check_cache_flags([each.listed.settings for each in deployments])
        late = await self._preparation.measure_at_start()
        for deployment, fetching in late.items():
            deployment.mark_late()
            deployment.operation = self._spawn(self._preparation.measure(deployment, fetching))
        self._is_running = True
        self.wake()

        pending = [each for each in deployments if each.load_ordered_at is not None]
        while pending := [each for each in pending if each.delays_startup]:  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS / 10)
        failed = [each for each in deployments if each.policy.starts_with_server and each.failure]
        if failed and failed == deployments:
            raise LaunchError(failed[0].failure)

        self.started.set()
        self._published.clear()  # so that the failures are logged, as they do not end the command
        self._publish_statuses()

    async def run(self) -> None:
        """Take a step at each tick and each `wake`. Raises the error of any of its tasks."""
        while True:
            # On Python 3.11, wait_for would swallow a cancellation that came with a wake-up.
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._wakeup.wait()
            self._wakeup.clear()
            for task in [task for task in self._tasks if task.done()]:
                self._tasks.remove(task)
                if not task.cancelled():
                    task.result()
            if self._is_running:
                self._step(time.monotonic())

    def wake(self) -> None:
        """Have the next step taken at once."""
        self._wakeup.set()

    def gpu_use(self) -> list[GpuUse]:
        running = {name: each.running_places for name, each in self._processes.items()}
        return self._resources.ledger.gpu_use(running)

    def context_of(self, name: str) -> int | None:
        """Return the context that a model's slots will have, if it has been measured."""
        deployment = self._deployments.get(name)
        if deployment and deployment.processes and not deployment.is_outdated:
            return deployment.processes.n_ctx
        return None

    def pursue_first_loads(self) -> bool:
        """Return whether the start's loads are done, and order those that failed again.

        Only a pinned model tries again by itself. Others wait for a request, which a server that
        is not ready never gets. A model that a reload adds does not count, or an edit would take
        all servers out of their load balancer at once.
        """
        self._first_loads = list(filter(_lacks_first_load, self._first_loads))
        for deployment in self._first_loads:
            deployment.retry_load()
        return self.started.is_set() and not self._first_loads

    def load(self, name: str) -> None:
        self._deployments[name].order_load()
        self._publish_statuses()
        self.wake()

    def unload(self, name: str) -> None:
        self._deployments[name].order_unload(Event.UNLOAD, self._watcher.drain_timeout)
        self._publish_statuses()
        self.wake()

    def configure(self, models: Sequence[ListedModel], policy: HostPolicy) -> None:
        """Serve these models. Running ones that have changed keep their workers until `reload`."""
        self._resources.set_policy(policy)
        listed = {model.settings.name: model for model in models}
        for name, deployment in self._deployments.items():
            if name not in listed:
                deployment.order_unload(Event.REMOVE, self._watcher.drain_timeout)
        for name, model in listed.items():
            if name not in self._deployments:
                self._deployments[name] = Deployment(model, self._worker_ids)
                self._deployments[name].mark_late()
            self._deployments[name].relist(model)
        self._publish_statuses()
        self.wake()

    async def reload(self, *, everything: bool = True, quietly: bool = False) -> None:
        """Replace the processes of all models, or of those whose settings or files changed."""
        self.n_reloads += 1
        failures = []
        async with self._reloading:
            await self.started.wait()
            for deployment in list(self._deployments.values()):
                try:
                    await self._reload_model(deployment, everything)
                except LaunchError as error:
                    failures.append(f"{deployment.name}: {error}")
        while any(map(_is_still_reloading, self._deployments.values())):  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS)
        self.n_reloads -= 1
        self.last_reload_failed = bool(failures)
        for failure in failures:
            log.error("the reload stopped: %s", failure)
        if not (failures or quietly):
            log.info("the reload is complete")

    async def save(self) -> None:
        """Take no more steps, and have the workers write what the disk tier lacks."""
        self._is_running = False
        await asyncio.gather(*(each.save_caches() for each in self._processes.values()))

    async def stop(self) -> None:
        """End all processes, and close the cache tiers."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        try:
            await asyncio.gather(*(each.stop() for each in self._processes.values()))
            await self._context.spares.close()
        finally:
            self._context.tiers.close()

    @property
    def _processes(self) -> dict[str, ModelProcesses]:
        return {name: each.processes for name, each in self._deployments.items() if each.processes}

    def _step(self, now: float) -> None:
        # A model that has just loaded lets its requests in first, or it would look idle.
        self._publish_statuses()
        for deployment in list(self._deployments.values()):
            deployment.record_traffic(self._watcher.traffic(deployment.name), now)
            _reload_if_overwritten(deployment)
            self._clean_up(deployment, now)

        deployments = list(self._deployments.values())
        for deployment in sorted(deployments, key=lambda each: not each.policy.pinned):
            if self._should_measure(deployment):
                deployment.operation = self._spawn(self._preparation.measure(deployment))

        policy = self._resources.policy
        models = [each.snapshot() for each in _ready_to_reconcile(deployments, policy, now)]
        self._apply_actions(reconcile(models, self._resources.ledger.capacity, policy, now))
        self._publish_statuses()
        self._refill_spares(now)

    def _clean_up(self, deployment: Deployment, now: float) -> None:
        """Finish a model's unloading, once its processes and its operation have ended."""
        if deployment.operation and deployment.operation.done():
            deployment.operation = None
        if deployment.must_finish_replies(now):
            return
        name = deployment.name
        was_told_to_unload = deployment.unload_deadline is not None
        is_leaving = deployment.is_outdated or was_told_to_unload
        if is_leaving and deployment.operation and not deployment.processes:
            deployment.operation.cancel()  # its measuring
        if deployment.replicas or deployment.operation:
            return

        # An outdated model's paused replies wait for its new workers.
        if was_told_to_unload and not deployment.is_outdated and deployment.traffic.n_requests:
            self._watcher.abandon(name)
        if deployment.is_outdated or deployment.needs_new_files:
            deployment.drop_measurements()
            self._resources.ledger.release(name)
            self._watcher.forget(name)
        deployment.unload_deadline = None
        deployment.handle(Event.STOPPED)
        if deployment.is_removed:
            del self._deployments[name]
            self._published.pop(name, None)
            self._watcher.remove(name)

    def _should_measure(self, deployment: Deployment) -> bool:
        """Measure a wanted model at once, and those on disk one at a time while nothing loads."""
        if deployment.processes or deployment.operation or deployment.is_backing_off:
            return False
        others = self._deployments.values()
        may_free_memory = self._reloading.locked() or any(each.is_outdated for each in others)
        if deployment.policy.fills_memory and may_free_memory:
            return False
        if deployment.is_wanted:
            return True
        if any(each.operation or each.is_starting for each in others):
            return False
        return deployment.listed.is_on_disk

    def _apply_actions(self, actions: Actions) -> None:
        for name, deployment in self._deployments.items():
            deployment.handle(Event.EVICT if name in actions.drain else Event.KEEP)
            if name in actions.sleep:
                deployment.handle(Event.SLEEP)
            if name in actions.stop:
                self._spawn(
                    deployment.stop_replicas(actions.stop[name], actions.evictions.get(name))
                )
            if name in actions.start:
                self._track(deployment.start_replicas(actions.start[name]))
                self._last_spawn_at = time.monotonic()
            if deployment.status is ModelStatus.LOADED:  # an eviction may have been called off
                deployment.load_ordered_at = None
            if name in actions.unplaceable:
                deployment.fail("the pinned models leave it no room, in memory or in --models-max")
                if not deployment.replicas:  # measured again, it may fit in what they leave
                    deployment.handle(Event.OUTDATE)

    def _publish_statuses(self) -> None:
        """Give the gateway each status that has changed, and log each new failure."""
        for name, deployment in self._deployments.items():
            status = deployment.status
            failure = deployment.failure
            old_status, old_failure = self._published.get(name, (None, ""))
            if failure and failure != old_failure and self.started.is_set():
                log.error("%s failed, and will be tried again: %s", name, failure)
            if (status, failure) != (old_status, old_failure):
                self._published[name] = (status, failure)
                self._watcher.set_model_status(name, status, failure)

    def _refill_spares(self, now: float) -> None:
        """Start spare processes at a quiet moment, as their imports would slow a first reply."""
        spares = self._context.spares
        is_refilling = self._refilling_spares and not self._refilling_spares.done()
        if spares.is_complete or is_refilling:
            return
        busy = any(each.traffic.n_requests or each.is_wanted for each in self._deployments.values())
        if not busy or now - self._last_spawn_at > _SPARE_DELAY_SECONDS:
            self._refilling_spares = self._spawn(spares.refill())
            self._last_spawn_at = now

    async def _reload_model(self, deployment: Deployment, everything: bool) -> None:
        """Reload a model if it needs that. After a LaunchError it serves on as it was."""
        processes = deployment.processes
        if deployment.is_outdated or not processes:
            return
        is_edited = not deployment.listed.runs_like(deployment.measured)
        if not (is_edited or processes.has_other_files or (everything and deployment.is_serving)):
            return

        if deployment.policy.rolling_reload and deployment.is_serving and not is_edited:
            rolling = asyncio.create_task(processes.replace_in_turn())
            deployment.operation = self._spawn(_wait_for_end(rolling))
            await rolling
            return

        is_in_use = deployment.is_serving or deployment.load_ordered_at is not None
        if is_in_use:
            await self._preparation.check_loadable(deployment)
        deployment.order_unload(Event.OUTDATE, self._watcher.drain_timeout)
        if is_in_use and not deployment.is_removed:
            deployment.order_load()
        self._publish_statuses()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._track([task])
        return task

    def _track(self, tasks: Iterable[asyncio.Task[None]]) -> None:
        """Take a step when each task ends, and have `run` raise its error."""
        for task in tasks:
            self._tasks.add(task)
            task.add_done_callback(lambda _: self.wake())


def _reload_if_overwritten(deployment: Deployment) -> None:
    """Load what a file holds now, if the weights that were accepted are gone."""
    if not (deployment.processes and deployment.processes.has_lost_a_file):
        return
    if deployment.is_outdated or deployment.operation or deployment.unload_deadline is not None:
        return
    if deployment.is_serving:
        log.warning("a file of %s was overwritten in place; loading it anew", deployment.name)
        deployment.order_unload(Event.OUTDATE, drain_seconds=0)
        deployment.order_load()


def _ready_to_reconcile(
    deployments: Sequence[Deployment], policy: HostPolicy, now: float
) -> list[Deployment]:
    """Return the measured models, but for those that would overtake one that is being measured."""
    horizon = now - policy.max_wait * _MEASURING_PART_OF_WAIT
    first_since = math.inf
    for each in deployments:
        since = each.traffic.waiting_since
        is_measuring = each.operation and not each.processes
        if is_measuring and each.listed.is_on_disk and since is not None and since > horizon:
            first_since = min(first_since, since)

    ready = []
    for each in deployments:
        since = each.traffic.waiting_since
        overtakes = not each.replicas and since is not None and since > first_since
        if each.processes and not each.operation and not overtakes:
            ready.append(each)
    return ready


def _lacks_first_load(deployment: Deployment) -> bool:
    is_due = deployment.policy.load_at_start and not deployment.is_removed
    return is_due and not deployment.has_loaded


def _is_still_reloading(deployment: Deployment) -> bool:
    is_loading = deployment.load_ordered_at is not None and not deployment.failure
    return is_loading or (deployment.is_outdated and not deployment.is_removed)


async def _wait_for_end(task: asyncio.Future[None]) -> None:
    """Wait for a task, and leave its error to another."""
    await asyncio.wait([task])
