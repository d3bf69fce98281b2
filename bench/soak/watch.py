"""What an operator can see of the server: its metrics, its workers, and what it holds."""

from typing import Any, NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from bench.processes import Running
from bench.soak.pool import ADMIN

_HEADERS = {"Authorization": f"Bearer {ADMIN}"}


class Holdings(NamedTuple):
    memory: float  # the gateway's RSS, in MiB
    files: float  # that it has open
    children: float


class Watch:
    def __init__(self, server: Running, session: aiohttp.ClientSession) -> None:
        self.gateway, self._session = server.process, session

    def holdings(self) -> Holdings:
        gateway = self.gateway
        return Holdings(
            gateway.memory_info().rss / 2**20, gateway.num_fds(), len(gateway.children())
        )

    async def total(self, name: str, **labels: str) -> float:
        async with self._session.get("/metrics", headers=_HEADERS) as response:
            families = text_string_to_metric_families(await response.text())
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    async def generating_pids(self) -> list[int]:
        """Of the chat model's workers."""
        slots, workers = [await self._get(f"/{path}?model=chat") for path in ("slots", "workers")]
        busy = {slot["worker"] for slot in slots if slot["state"] == "generating"}
        return [worker["pid"] for worker in workers if worker["id"] in busy and worker["pid"]]

    async def _get(self, path: str) -> Any:
        async with self._session.get(path, headers=_HEADERS, raise_for_status=True) as response:
            return await response.json()
