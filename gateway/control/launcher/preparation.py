"""From a listed model to one that can start: fetch its files, and have it measured."""

import asyncio
import logging
from collections.abc import Collection

from gateway.control.launcher.deployment import Deployment
from gateway.control.launcher.planning import Fetched
from gateway.control.launcher.resources import Resources
from protocol.launch.facts import LaunchError
from worker.models.held import release

log = logging.getLogger("slotpool")

_STRAGGLER_SECONDS = 10.0  # that the start waits for the other models' files, once it has one's

Fetching = asyncio.Task[Fetched | None]


class Preparation:
    def __init__(self, resources: Resources, deployments: Collection[Deployment]) -> None:
        """`deployments` is a view of all that the launcher has."""
        self._resources, self._deployments = resources, deployments
        self._measuring = asyncio.Lock()

    async def together(self) -> dict[Deployment, Fetching]:
        """Returns those whose files are late. If not all fit, the smallest are placed first."""
        deployments = list(self._deployments)
        fetches = {
            each: asyncio.create_task(_fetch(each))
            for each in deployments
            if each.policy.starts_with_server
        }
        try:
            await self._resources.prepare([each.listed for each in deployments])
            if not fetches:
                return {}
            for fetch in asyncio.as_completed(fetches.values()):
                if await fetch:
                    break
            await asyncio.wait(fetches.values(), timeout=_STRAGGLER_SECONDS)
            done = {each: fetch.result() for each, fetch in fetches.items() if fetch.done()}
            if come := {each: files for each, files in done.items() if files}:
                await self._place_all(come)
        except BaseException:
            for fetching in fetches.values():
                fetching.cancel()
            await asyncio.gather(*fetches.values(), return_exceptions=True)
            raise
        return {each: fetch for each, fetch in fetches.items() if each not in done}

    async def alone(self, deployment: Deployment, fetch: Fetching | None = None) -> None:
        if fetched := await (fetch or _fetch(deployment)):
            await self._place(deployment, fetched)

    async def check(self, deployment: Deployment) -> None:
        """Raises LaunchError if it could not load as it is now listed. Nothing changes."""
        fetched = await deployment.listed.fetch()
        try:
            await self._resources.prepare([deployment.listed])
            async with self._measuring:
                await self._resources.allocate({deployment: fetched}, self._deployments)
        finally:
            for file in fetched[1]:
                release(file)

    async def _place_all(self, come: dict[Deployment, Fetched]) -> None:
        try:
            print(await self._resources.measure(come, self._deployments), flush=True)
        except LaunchError as error:
            if len(self._deployments) == 1:
                raise
            log.debug("the models do not fit together: %s", error)
            for each in sorted(come, key=lambda each: come[each][0].header.weights_bytes):
                await self._place(each, come[each])

    async def _place(self, deployment: Deployment, fetched: Fetched) -> None:
        try:
            await self._resources.prepare([deployment.listed])
            async with self._measuring:
                allocation = await self._resources.measure({deployment: fetched}, self._deployments)
        except LaunchError as error:
            deployment.fail(str(error))
        else:
            assert deployment.processes
            if deployment.policy.fast_loads:
                deployment.processes.want_spares()
            if deployment.policy.starts_with_server:
                print(allocation, flush=True)
            else:
                deployment.failure = ""
        finally:
            for file in () if deployment.processes else fetched[1]:
                release(file)


async def _fetch(deployment: Deployment) -> Fetched | None:
    try:
        return await deployment.listed.fetch()
    except LaunchError as error:
        deployment.fail(str(error))
        return None
