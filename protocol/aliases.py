"""Modules that have moved since a release. Each can still be imported by its old name."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "gateway.pool.patience": "gateway.pool.affinity",
    "gateway.pool.tally": "gateway.pool.stats",
    "worker.engine.chance": "worker.sampling.random_stages",
    "worker.engine.sampler": "worker.sampling.sampler",
    "worker.engine.scores": "worker.sampling.scores",
    "worker.engine.splitting": "worker.scheduling.shapes",
    "worker.launcher.sizing": "worker.launcher.placement.sizes",
    "worker.slots.drafting": "worker.sampling.drafts",
    "worker.slots.extend": "worker.sampling.draws",
    "worker.slots.generation": "worker.slots.continuation",
    "worker.slots.pace": "worker.scheduling.prompts",
    "worker.slots.packing": "worker.kv.packing",
    "worker.slots.parking": "worker.kv.device",
    "worker.slots.planner": "worker.scheduling.scheduler",
    "worker.slots.reuse": "worker.kv.manager",
    "worker.slots.scheduler": "worker.scheduling.scheduler",
    "worker.slots.shelf": "worker.kv.host",
    "worker.slots.slot": "worker.scheduling.sequence",
    "worker.slots.slotfile": "worker.kv.slotfile",
    "worker.slots.store": "worker.kv.files",
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


sys.meta_path.append(_MovedModules())
