"""Processes that have imported their code ahead, so that a model's load begins at once."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress

from gateway.control.launcher.child import Child
from protocol.codec import encode
from protocol.launch.facts import LaunchError
from protocol.launch.spec import Placement, Spec
from protocol.messages import TOKENIZER

_Kind = tuple[bool, tuple[tuple[str, str], ...]]  # whether for a tokenizer, and its GPUs


class Spares:
    """A driver may read its variables as it is imported, so each set of GPUs has its own."""

    def __init__(self) -> None:
        self._ready: dict[_Kind, Child] = {}
        self._wanted: set[_Kind] = set()

    @property
    def lacks_any(self) -> bool:
        return not self._wanted <= self._ready.keys()

    def want(self, placement: Placement, *, tokenizer: bool) -> None:
        self._wanted.add((tokenizer, placement.environment))

    async def refill(self) -> None:
        for kind in self._wanted - self._ready.keys():
            with suppress(LaunchError):  # the load that needs a process will say why there is none
                self._ready[kind] = await Child.spawn(
                    "worker.main spare", "spare", _on_demand(kind)
                )

    async def start(self, spec: Spec, label: str) -> Child:
        kind = spec.status.worker == TOKENIZER, spec.placement.environment
        if (child := self._ready.pop(kind, None)) and child.is_alive:
            child.label = label
            child.write(encode(spec).hex())
            return child
        environment = _on_demand(kind) if spec.on_demand else _with(kind)
        return await Child.start("worker.main", label, spec, environment, spec.descriptors)

    async def close(self) -> None:
        await asyncio.gather(*(child.end() for child in self._ready.values()))


def _with(kind: _Kind) -> Mapping[str, str]:
    # numpy's BLAS would start a thread for each core, and a worker never uses it.
    return dict(kind[1], OPENBLAS_NUM_THREADS="1")


def _on_demand(kind: _Kind) -> Mapping[str, str]:
    """With huge pages, a worker clears its cache and frees it in a fraction of the time."""
    tunables = os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    return _with(kind) if kind[0] else {**_with(kind), "GLIBC_TUNABLES": tunables}
