"""What an operator can see of the server: its metrics, its workers, and what it holds."""

from typing import Any, NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from bench.processes import ServerProcess
from bench.soak.pool import ADMIN

_HEADERS = {"Authorization": f"Bearer {ADMIN}"}


class ResourceUse(NamedTuple):
    """The resources that the gateway holds at one moment."""

    memory: float  # the gateway's RSS, in MiB
    files: float  # that it has open
    children: float


class Monitor:
    """A reader of a running server's metrics, workers and resources."""

    def __init__(self, server: ServerProcess, session: aiohttp.ClientSession) -> None:
        self.gateway = server.process
        self._session = session

    def resource_use(self) -> ResourceUse:
        gateway = self.gateway
        return ResourceUse(
            gateway.memory_info().rss / 2**20, gateway.num_fds(), len(gateway.children())
        )

    async def total(self, name: str, **labels: str) -> float:
        """Return the sum of a metric's series that have these labels."""
        async with self._session.get("/metrics", headers=_HEADERS) as response:
            families = text_string_to_metric_families(await response.text())
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    async def generating_pids(self) -> list[int]:
        """Return the process ids of the chat model's workers that are generating."""
        slots, workers = [await self._get(f"/{path}?model=chat") for path in ("slots", "workers")]
        busy = {slot["worker"] for slot in slots if slot["state"] == "generating"}
        return [worker["pid"] for worker in workers if worker["id"] in busy and worker["pid"]]

    async def _get(self, path: str) -> Any:
        async with self._session.get(path, headers=_HEADERS, raise_for_status=True) as response:
            return await response.json()
