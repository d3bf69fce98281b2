"""Spare processes, which have imported their code ahead, so that a model's load begins at once."""

import asyncio
import os
from contextlib import suppress
from typing import NamedTuple

from gateway.control.launcher.child import Child
from protocol.launch.facts import LaunchError
from protocol.launch.spec import WorkerSpec
from protocol.messages import TOKENIZER


class _Kind(NamedTuple):
    """What a spare is for. Its GPUs count, as a driver may read its variables at import."""

    is_tokenizer: bool
    gpu_variables: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, spec: WorkerSpec) -> "_Kind":
        return cls(spec.status.worker == TOKENIZER, spec.placement.environment)

    def environment(self, *, fast_loads: bool) -> dict[str, str]:
        # numpy's BLAS would start a thread for each core, and a worker never uses it.
        variables = dict(self.gpu_variables, OPENBLAS_NUM_THREADS="1")
        if fast_loads and not self.is_tokenizer:
            # With huge pages, a worker clears its cache and frees it in a fraction of the time.
            variables["GLIBC_TUNABLES"] = os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        return variables


class Spares:
    """Starts workers and tokenizers, from a spare process where one is ready."""

    def __init__(self) -> None:
        self._ready: dict[_Kind, Child] = {}
        self._requested: set[_Kind] = set()

    @property
    def is_complete(self) -> bool:
        return self._requested <= self._ready.keys()

    def request(self, spec: WorkerSpec) -> None:
        """Have `refill` keep a process that could run this spec."""
        self._requested.add(_Kind.of(spec))

    async def refill(self) -> None:
        for kind in self._requested - self._ready.keys():
            environment = kind.environment(fast_loads=True)
            with suppress(LaunchError):  # the load that needs a process will say why there is none
                self._ready[kind] = await Child.spawn("worker.main spare", "spare", environment)

    async def start_child(self, spec: WorkerSpec, label: str) -> Child:
        """Return a process that has begun to load this spec."""
        kind = _Kind.of(spec)
        child = self._ready.pop(kind, None)
        if child and child.is_alive:
            child.label = label
        else:
            environment = kind.environment(fast_loads=spec.on_demand)
            child = await Child.spawn("worker.main", label, environment, spec.descriptors)
        child.send_request(spec)
        return child

    async def close(self) -> None:
        await asyncio.gather(*(child.kill() for child in self._ready.values()))
