"""From a listed model to one that can start: fetch its files, and have it measured."""

import asyncio
import logging
from collections.abc import Collection

from gateway.control.launcher.deployment import Deployment
from gateway.control.launcher.probes import FetchedFiles
from gateway.control.launcher.resources import Resources
from protocol.launch.facts import LaunchError

log = logging.getLogger("slotpool")

_STRAGGLER_SECONDS = 10.0  # that the start waits for the other models' files, once it has one's

Fetching = asyncio.Task[FetchedFiles | None]


class Preparation:
    """Fetches and measures models. A model that cannot be measured is marked as failed."""

    def __init__(self, resources: Resources, deployments: Collection[Deployment]) -> None:
        """`deployments` is a live view of all that the launcher has."""
        self._resources = resources
        self._deployments = deployments
        self._measuring = asyncio.Lock()

    async def measure_at_start(self) -> dict[Deployment, Fetching]:
        """Prepare the host, and measure together the models that start with the server.

        Return those whose files are late, each with the task that still fetches them.
        """
        fetches = {
            each: asyncio.create_task(_fetch_or_fail(each))
            for each in self._deployments
            if each.policy.starts_with_server
        }
        try:
            await self._resources.prepare([each.listed for each in self._deployments])
            await _wait_for_files(fetches.values())
            done = {each: task.result() for each, task in fetches.items() if task.done()}
            arrived = {each: files for each, files in done.items() if files}
            if arrived:
                await self._measure_together(arrived)
        except BaseException:
            for task in fetches.values():
                task.cancel()
            await asyncio.gather(*fetches.values(), return_exceptions=True)
            raise
        return {each: task for each, task in fetches.items() if each not in done}

    async def measure(self, deployment: Deployment, fetching: Fetching | None = None) -> None:
        """Measure one model. Its files are fetched first, unless a task is at that already."""
        fetched = await (fetching or _fetch_or_fail(deployment))
        if fetched:
            await self._measure_alone(deployment, fetched)

    async def check_loadable(self, deployment: Deployment) -> None:
        """Raise LaunchError if a model could not load as it is listed. Nothing changes."""
        fetched = await deployment.listed.fetch_files()
        try:
            await self._resources.prepare([deployment.listed])
            async with self._measuring:
                await self._resources.allocate({deployment: fetched}, self._deployments)
        finally:
            fetched.close()

    async def _measure_together(self, arrived: dict[Deployment, FetchedFiles]) -> None:
        """Place the models together, or if not all fit, one by one from the smallest."""
        try:
            print(await self._resources.measure(arrived, self._deployments), flush=True)
        except LaunchError as error:
            if len(self._deployments) == 1:
                raise
            log.debug("the models do not fit together: %s", error)
            for each in sorted(arrived, key=lambda each: arrived[each].files.header.weights_bytes):
                await self._measure_alone(each, arrived[each])

    async def _measure_alone(self, deployment: Deployment, fetched: FetchedFiles) -> None:
        try:
            await self._resources.prepare([deployment.listed])
            async with self._measuring:
                allocation = await self._resources.measure({deployment: fetched}, self._deployments)
        except LaunchError as error:
            deployment.fail(str(error))
            return
        finally:
            if not deployment.processes:
                fetched.close()
        assert deployment.processes
        if deployment.policy.fast_loads:
            deployment.processes.request_spares()
        if deployment.policy.starts_with_server:
            print(allocation, flush=True)
        else:
            deployment.failure = ""  # a load would clear it, but may never be asked for


async def _wait_for_files(fetches: Collection[Fetching]) -> None:
    """Wait until one model has its files, and then for a limited time for the others."""
    for fetching in asyncio.as_completed(fetches):
        if await fetching:
            await asyncio.wait(fetches, timeout=_STRAGGLER_SECONDS)
            return


async def _fetch_or_fail(deployment: Deployment) -> FetchedFiles | None:
    try:
        return await deployment.listed.fetch_files()
    except LaunchError as error:
        deployment.fail(str(error))
        return None
