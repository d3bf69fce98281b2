"""One worker's life: start it, watch it, and start it again when it dies or hangs."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Protocol

from gateway.control.launcher.child import Child
from gateway.control.launcher.spares import Spares
from protocol.codec import decode
from protocol.costs import Costs
from protocol.launch.facts import LaunchError
from protocol.launch.spec import Spec
from protocol.messages import TOKENIZER, State, Status
from protocol.presence import ModelStatus, Traffic
from worker.models.overwriting import OVERWRITTEN
from worker.parent import HURRY, LEAVE, Signal

log = logging.getLogger("slotpool")

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30.0
_STEADY_SECONDS = 10.0  # a process that served this long was not in a crash loop
_FIRST_TRIES = 3  # unexplained deaths before the first load counts as failed
_HAND_OVER_SECONDS = 30.0
_SIGILL_ADVICE = (
    "llama.cpp died of an illegal instruction, as GCC 12's default build does on CPUs with AMX."
    " Starting again without weight repacking, which is slower. To mend it, reinstall"
    " llama-cpp-python with CXXFLAGS='-fno-tree-dse -fno-dse', or build it with make."
)


Shrink = Callable[[Spec, str], Awaitable[Spec]]  # for a spec whose load ran out of memory


class Watcher(Protocol):
    """The gateway, as its launcher sees it."""

    drain_timeout: float

    def report(self, status: Status) -> None: ...

    def tell(self, model: str, presence: ModelStatus, failure: str) -> None: ...

    def traffic(self, model: str) -> Traffic: ...

    def abandon(self, model: str) -> None:
        """End the requests that an unloaded model had no time to finish."""

    def forget(self, model: str) -> None:
        """What its workers said of it no longer holds: its files or settings have changed."""

    def remove(self, model: str) -> None: ...

    async def drained(self, status: Status) -> None:
        """Return when the worker has finished its tasks, or has had long enough."""

    async def joined(self, status: Status) -> None:
        """Return when the worker takes tasks, or has had long enough."""


class Supervisor:
    def __init__(
        self, spec: Spec, watcher: Watcher, spares: Spares, shrink: Shrink | None = None
    ) -> None:
        self.spec, self._watcher, self._spares, self._shrink = spec, watcher, spares, shrink
        self.costs: Costs | None = None
        """As its latest process measured them."""
        self.lacks_memory = False
        """Whether its last load ran out."""
        self.has_lost_a_file = False
        """Whether one was overwritten, so that no further try could load what was accepted."""
        self._status = spec.status
        self._role = (
            "tokenizer" if spec.status.worker == TOKENIZER else f"worker {spec.status.worker}"
        )
        self._task: asyncio.Task[None] | None = None
        self._serving: Child | None = None
        self._leaving = False
        self.first_load: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Empty once it has loaded, or why it cannot."""
        self.may_retry = asyncio.Event()

    def start(self, loaded: Child | None = None) -> None:
        self.has_lost_a_file = False
        self._task, self._leaving = asyncio.create_task(self._keep_running(loaded)), False

    async def hand_over(self) -> None:
        """Let it write all its caches to the shared tiers, and end. `stop` must follow."""
        if self._serving and self._task and (self.spec.host_tier or self.spec.disk_tier):
            self._leaving = True
            self._serving.signal(LEAVE)
            self._report(state=State.DRAINING)
            await asyncio.wait([self._task], timeout=_HAND_OVER_SECONDS)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def retire(self) -> None:
        """End it for good, with its caches in the shared tiers."""
        await self.hand_over()
        await self.stop()
        self._report(state=State.STOPPED, pid=None)

    async def joined(self) -> None:
        await self._watcher.joined(self._status)

    async def replace(self, spec: Spec, *, side_by_side: bool, drains: bool) -> None:
        """Raises LaunchError if the new one does not load, and then the old spec stays in force."""
        child = await self._load(spec, announce=False) if side_by_side else None
        try:
            if drains and self._status.state is State.READY:
                self._report(state=State.DRAINING)
                if self._serving:
                    self._serving.signal(HURRY)
                await self._watcher.drained(self._status)
            await self.hand_over()
            await self.stop()
            child = child or await self._load(spec, announce=True)
        except LaunchError as error:
            self._report(state=State.RESTARTING, pid=None, last_error=str(error))
            self.start()
            raise
        except asyncio.CancelledError:
            if child:
                await child.end()
            raise
        self.spec = spec
        self._serve(child)
        self.start(child)
        await self._watcher.joined(self._status)
        if self._status.pid != child.pid:
            raise LaunchError(f"the new {self._role} is down: {self._status.last_error}")

    async def _keep_running(self, child: Child | None) -> None:
        delay = _FIRST_DELAY
        while True:
            self.lacks_memory = False
            try:
                child = child or self._serve(await self._load(self.spec, announce=True))
                since = time.monotonic()
                try:
                    while await child.listen(self.spec.settings.worker_timeout):
                        pass
                finally:
                    self._serving = None
                    reason = await child.end()
                if self._leaving:
                    return
                if time.monotonic() - since > _STEADY_SECONDS:
                    delay = _FIRST_DELAY
            except _LoadFailed as failure:
                reason = str(failure)
                self._after(failure)
            child = None
            self._report(
                state=State.RESTARTING,
                pid=None,
                restarts=self._status.restarts + 1,
                last_error=reason,
            )
            if OVERWRITTEN in reason:
                self.has_lost_a_file = True
                return
            if self.first_load.done() and self.first_load.result():
                await self.may_retry.wait()  # if none loads, the command ends with one message
            log.warning(
                "%s of %s is down: %s; next try in %g s",
                self._role,
                self._status.model,
                reason,
                delay,
            )
            await asyncio.sleep(delay)
            if self.lacks_memory and self._shrink:
                self.spec = await self._shrink(self.spec, reason)
            delay = min(2 * delay, _LONGEST_DELAY)

    async def _load(self, spec: Spec, *, announce: bool) -> Child:
        spec = replace(spec, status=self._status)
        try:
            child = await self._spares.start(spec, self._role)
        except LaunchError as error:
            raise _LoadFailed(str(error), explained=True) from None
        try:
            if announce:
                self._report(state=State.LOADING, pid=child.pid)
            while heard := await child.listen(spec.settings.worker_timeout):
                if heard[0] is Signal.LOADED:
                    self.costs = decode(Costs, bytes.fromhex(heard[1])) if heard[1] else None
                    return child
        except asyncio.CancelledError:
            await child.end()
            raise
        reason = await child.end()
        raise _LoadFailed(
            reason,
            explained=child.gave_reason or child.lacked_memory,
            died_of=child.died_of,
            lacked_memory=child.lacked_memory,
        )

    def _serve(self, child: Child) -> Child:
        self._serving = child
        self._report(state=State.READY, pid=child.pid)
        child.write()
        if not self.first_load.done():
            self.first_load.set_result("")
        return child

    def _after(self, failure: "_LoadFailed") -> None:
        settings, self.lacks_memory = self.spec.settings, failure.lacked_memory
        if failure.died_of == signal.SIGILL and settings.repack:
            log.warning(_SIGILL_ADVICE)
            self.spec = replace(self.spec, settings=replace(settings, repack=False))
        elif not self.first_load.done() and (
            failure.explained or self._status.restarts + 1 >= _FIRST_TRIES
        ):
            hint = "; there may be too little memory" * (failure.died_of == signal.SIGKILL)
            unexplained = f"{self._role} failed to load: {failure}{hint}"
            self.first_load.set_result(str(failure) if failure.explained else unexplained)

    def _report(self, **changes: object) -> None:
        self._status = replace(self._status, **changes)  # type: ignore[arg-type]
        self._watcher.report(self._status)


class _LoadFailed(LaunchError):
    def __init__(
        self, reason: str, *, explained: bool, died_of: int = 0, lacked_memory: bool = False
    ) -> None:
        super().__init__(reason)
        self.explained, self.died_of, self.lacked_memory = explained, died_of, lacked_memory
