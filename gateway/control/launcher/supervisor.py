"""The life of one worker or tokenizer: start it, and start it again when it dies or hangs."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Protocol

from gateway.control.launcher.backoff import Backoff
from gateway.control.launcher.child import Child
from gateway.control.launcher.spares import Spares
from protocol.codec import decode
from protocol.costs import Costs
from protocol.launch.facts import LaunchError
from protocol.launch.spec import WorkerSpec
from protocol.messages import TOKENIZER, State, Status
from protocol.model_status import ModelStatus, Traffic
from worker.models.overwriting import OVERWRITTEN
from worker.parent import HURRY, LEAVE, Signal

log = logging.getLogger("slotpool")

_FIRST_RESTART_SECONDS = 0.25
_STEADY_SECONDS = 10.0  # a process that served this long was not in a crash loop
_FIRST_LOAD_TRIES = 3  # unexplained deaths before the first load counts as failed
_HAND_OVER_SECONDS = 30.0
_SIGILL_ADVICE = (
    "llama.cpp died of an illegal instruction, as it does if it was built for another CPU, or by"
    " GCC without -fno-tree-dse for one with AMX. Starting again without weight repacking, which"
    " is slower. To mend it, build an engine on this machine with slotpool-engine."
)

# Takes a spec whose load ran out of memory and the error, and returns the spec to try next.
Shrink = Callable[[WorkerSpec, str], Awaitable[WorkerSpec]]


class Watcher(Protocol):
    """The gateway, as a launcher sees it."""

    drain_timeout: float

    def report(self, status: Status) -> None:
        """Take the new status of a process."""

    def set_model_status(self, model: str, presence: ModelStatus, failure: str) -> None:
        """Take the new status of a model, and why its last load failed."""

    def traffic(self, model: str) -> Traffic: ...

    def abandon(self, model: str) -> None:
        """End the requests that an unloaded model had no time to finish."""

    def forget(self, model: str) -> None:
        """Drop what a model's workers said of it, as its files or settings have changed."""

    def remove(self, model: str) -> None:
        """Stop serving a model."""

    async def wait_for_drain(self, status: Status) -> None:
        """Return when the worker has finished its tasks, or has had long enough."""

    async def wait_for_join(self, status: Status) -> None:
        """Return when the worker takes tasks, or has had long enough."""


class _LoadFailed(LaunchError):
    """A process that did not load. A failure that is `explained` would happen again."""

    def __init__(self, reason: str, child: Child | None = None) -> None:
        super().__init__(reason)
        self.fatal_signal = child.fatal_signal if child else None
        self.ran_out_of_memory = child is not None and child.ran_out_of_memory
        self.explained = child is None or child.gave_reason or child.ran_out_of_memory


class Supervisor:
    """Keeps one process running from a spec, and reports its status to the gateway."""

    def __init__(
        self, spec: WorkerSpec, watcher: Watcher, spares: Spares, shrink: Shrink | None = None
    ) -> None:
        self.spec = spec
        self.costs: Costs | None = None  # as its latest process measured them
        self.ran_out_of_memory = False  # in its last load
        self.has_lost_a_file = False  # one was overwritten, so that no further try could load it
        # Its result is None once a process has loaded, or else why none can.
        self.first_load: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        # After a failed first load it waits for this, so that a model fails with one message.
        self.may_retry = asyncio.Event()

        self._watcher = watcher
        self._spares = spares
        self._shrink = shrink
        self._status = spec.status
        worker = spec.status.worker
        self._role = "tokenizer" if worker == TOKENIZER else f"worker {worker}"
        self._task: asyncio.Task[None] | None = None
        self._serving: Child | None = None
        self._expects_exit = False

    def start(self, loaded: Child | None = None) -> None:
        """Begin to supervise a process that has loaded, or else a new one."""
        self.has_lost_a_file = False
        self._expects_exit = False
        self._task = asyncio.create_task(self._keep_running(loaded))

    async def wait_for_first_load(self) -> str | None:
        """Return None once a process has loaded, or else why none can."""
        return await asyncio.shield(self.first_load)

    async def wait_until_joined(self) -> None:
        await self._watcher.wait_for_join(self._status)

    async def hand_over_caches(self) -> None:
        """Have the process write its caches to the shared tiers, and end. `stop` must follow."""
        if self._serving and self._task and (self.spec.host_tier or self.spec.disk_tier):
            self._expects_exit = True
            self._serving.send_signal(LEAVE)
            self._report(state=State.DRAINING)
            await asyncio.wait([self._task], timeout=_HAND_OVER_SECONDS)

    async def stop(self) -> None:
        """Kill the process, and start no other."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def retire(self) -> None:
        """End the process for good, with its caches in the shared tiers."""
        await self.hand_over_caches()
        await self.stop()
        self._report(state=State.STOPPED, pid=None)

    async def replace(self, spec: WorkerSpec, *, side_by_side: bool, drains: bool) -> None:
        """Replace the process. If `side_by_side`, the new one loads before the old one ends.

        Raises LaunchError if the new one does not load, and then the old spec stays in force.
        """
        child = None
        if side_by_side:
            child = await self._load(spec, announce=False)
        try:
            if drains and self._status.state is State.READY:
                self._report(state=State.DRAINING)
                if self._serving:
                    self._serving.send_signal(HURRY)
                await self._watcher.wait_for_drain(self._status)
            await self.hand_over_caches()
            await self.stop()
            if child is None:
                child = await self._load(spec, announce=True)
        except LaunchError as error:
            self._report(state=State.RESTARTING, pid=None, last_error=str(error))
            self.start()
            raise
        except asyncio.CancelledError:
            if child:
                await child.kill()
            raise
        self.spec = spec
        self._begin_serving(child)
        self.start(child)
        await self.wait_until_joined()
        if self._status.pid != child.pid:
            raise LaunchError(f"the new {self._role} is down: {self._status.last_error}")

    async def _keep_running(self, child: Child | None) -> None:
        backoff = Backoff(_FIRST_RESTART_SECONDS)
        while True:
            self.ran_out_of_memory = False
            try:
                if child is None:
                    child = await self._load(self.spec, announce=True)
                    self._begin_serving(child)
            except _LoadFailed as failure:
                reason = str(failure)
                self._record_failed_load(failure)
            else:
                since = time.monotonic()
                reason = await self._wait_for_death(child)
                if self._expects_exit:
                    return
                if time.monotonic() - since > _STEADY_SECONDS:
                    backoff.reset()
            child = None

            restarts = self._status.restarts + 1
            self._report(state=State.RESTARTING, pid=None, restarts=restarts, last_error=reason)
            if OVERWRITTEN in reason:
                self.has_lost_a_file = True
                return
            if self.first_load.done() and self.first_load.result():
                await self.may_retry.wait()
            delay = backoff.record_failure(time.monotonic())
            model = self._status.model
            log.warning("%s of %s is down: %s; next try in %g s", self._role, model, reason, delay)
            await asyncio.sleep(delay)
            if self.ran_out_of_memory and self._shrink:
                self.spec = await self._shrink(self.spec, reason)

    async def _wait_for_death(self, child: Child) -> str:
        """Return why a serving process ended. One that hangs is killed."""
        try:
            while await child.read_message(self.spec.settings.worker_timeout):
                pass
        finally:
            self._serving = None
            reason = await child.kill()
        return reason

    async def _load(self, spec: WorkerSpec, *, announce: bool) -> Child:
        """Return a new process that has loaded. With `announce`, it is reported as loading."""
        spec = replace(spec, status=self._status)
        try:
            child = await self._spares.start_child(spec, self._role)
        except LaunchError as error:
            raise _LoadFailed(str(error)) from None
        try:
            if announce:
                self._report(state=State.LOADING, pid=child.pid)
            while message := await child.read_message(spec.settings.worker_timeout):
                if message.signal is Signal.LOADED:
                    self.costs = decode(Costs, message.frame) if message.text else None
                    return child
        except asyncio.CancelledError:
            await child.kill()
            raise
        reason = await child.kill()
        raise _LoadFailed(reason, child)

    def _begin_serving(self, child: Child) -> None:
        self._serving = child
        self._report(state=State.READY, pid=child.pid)
        child.proceed()
        if not self.first_load.done():
            self.first_load.set_result(None)

    def _record_failed_load(self, failure: _LoadFailed) -> None:
        """Work around an illegal instruction, or else decide whether the first load has failed."""
        self.ran_out_of_memory = failure.ran_out_of_memory
        settings = self.spec.settings
        if failure.fatal_signal == signal.SIGILL and settings.repack:
            log.warning(_SIGILL_ADVICE)
            self.spec = replace(self.spec, settings=replace(settings, repack=False))
            return
        if self.first_load.done():
            return
        if failure.explained:
            self.first_load.set_result(str(failure))
        elif self._status.restarts + 1 >= _FIRST_LOAD_TRIES:
            message = f"{self._role} failed to load: {failure}"
            if failure.fatal_signal == signal.SIGKILL:
                message += "; there may be too little memory"
            self.first_load.set_result(message)

    def _report(self, **changes: Any) -> None:
        self._status = replace(self._status, **changes)
        self._watcher.report(self._status)
