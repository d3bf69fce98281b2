"""What an operator can see of a server: its metrics, its workers, and what it holds."""

from typing import Any, NamedTuple

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench.soak.nodes import Gateway
from bench.soak.pool import ADMIN

_HEADERS = {"Authorization": f"Bearer {ADMIN}"}


class ResourceUse(NamedTuple):
    """The resources that a process holds at one moment."""

    memory: float  # resident MiB, without mapped files and the host tier, which have fixed sizes
    files: float  # that it has open
    children: float


def measure_resources(process: psutil.Process) -> ResourceUse:
    memory = process.memory_info()
    private = (memory.rss - memory.shared) / 2**20
    return ResourceUse(private, process.num_fds(), len(process.children()))


class Monitor:
    """A reader of a running server's metrics and workers."""

    def __init__(self, gateway: Gateway, session: aiohttp.ClientSession) -> None:
        self._url = gateway.server.url
        self._session = session

    async def total(self, name: str, **labels: str) -> float:
        """Return the sum of a metric's series that have these labels."""
        async with await self._get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    async def list_workers(self, model: str) -> list[Any]:
        async with await self._get("/workers") as response:
            return [worker for worker in await response.json() if worker["model"] == model]

    async def generating_pids(self, model: str) -> list[int]:
        """Return the process ids of a model's workers that are generating."""
        async with await self._get(f"/slots?model={model}") as response:
            slots = await response.json()
        busy = {slot["worker"] for slot in slots if slot["state"] == "generating"}
        workers = await self.list_workers(model)
        return [worker["pid"] for worker in workers if worker["id"] in busy and worker["pid"]]

    async def _get(self, path: str) -> aiohttp.ClientResponse:
        return await self._session.get(self._url + path, headers=_HEADERS, raise_for_status=True)
