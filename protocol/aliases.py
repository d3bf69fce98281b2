"""Modules that have moved since a release. Each can still be imported by its old name."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "gateway.api.access": "gateway.http.access",
    "gateway.api.adapters": "gateway.routes.llamacpp.adapters",
    "gateway.api.anthropic.messages": "gateway.routes.anthropic.messages",
    "gateway.api.anthropic.reply": "gateway.routes.anthropic.reply",
    "gateway.api.anthropic.request": "gateway.routes.anthropic.request",
    "gateway.api.anthropic.signature": "gateway.routes.history.signature",
    "gateway.api.app": "gateway.http.app",
    "gateway.api.blocks": "gateway.routes.blocks",
    "gateway.api.body": "gateway.http.body",
    "gateway.api.call": "gateway.routes.call",
    "gateway.api.choices": "gateway.generation.choices",
    "gateway.api.console": "gateway.routes.console",
    "gateway.api.conversation": "gateway.generation.conversation",
    "gateway.api.defaults": "gateway.generation.defaults",
    "gateway.api.embeddings": "gateway.routes.embeddings",
    "gateway.api.errors": "gateway.http.errors",
    "gateway.api.formats": "gateway.generation.formats",
    "gateway.api.generation": "gateway.generation.generate",
    "gateway.api.infill": "gateway.routes.llamacpp.infill",
    "gateway.api.journal": "gateway.http.request_log",
    "gateway.api.limits": "gateway.http.limits",
    "gateway.api.native": "gateway.routes.llamacpp.completion",
    "gateway.api.openai.chat": "gateway.routes.openai.chat",
    "gateway.api.openai.chunks": "gateway.routes.openai.chunks",
    "gateway.api.openai.completions": "gateway.routes.openai.completions",
    "gateway.api.openai.messages": "gateway.routes.openai.messages",
    "gateway.api.openai.responses.reply": "gateway.routes.openai.responses.reply",
    "gateway.api.openai.responses.request": "gateway.routes.openai.responses.request",
    "gateway.api.openai.responses.responses": "gateway.routes.openai.responses.responses",
    "gateway.api.openai.responses.tools": "gateway.routes.openai.responses.tools",
    "gateway.api.openapi": "gateway.routes.openapi",
    "gateway.api.params": "gateway.generation.params",
    "gateway.api.prompts": "gateway.generation.prompts",
    "gateway.api.rerank": "gateway.routes.rerank",
    "gateway.api.routes": "gateway.routes.table",
    "gateway.api.scores": "gateway.generation.scores",
    "gateway.api.service": "gateway.generation.catalog",
    "gateway.api.slots": "gateway.routes.llamacpp.slots",
    "gateway.api.status": "gateway.routes.status",
    "gateway.api.stream": "gateway.http.sse",
    "gateway.api.tokens": "gateway.routes.llamacpp.tokens",
    "gateway.chat.formats.call": "gateway.chat.formats.reader",
    "gateway.chat.formats.harmony": "gateway.chat.formats.table",
    "gateway.chat.formats.marked": "gateway.chat.formats.format",
    "gateway.chat.shield": "gateway.chat.escaping",
    "gateway.pool.patience": "gateway.pool.affinity",
    "gateway.pool.tally": "gateway.pool.stats",
    "worker.engine.chance": "worker.sampling.random_stages",
    "worker.engine.sampler": "worker.sampling.sampler",
    "worker.engine.scores": "worker.sampling.scores",
    "worker.engine.splitting": "worker.scheduling.shapes",
    "worker.launcher.sizing": "worker.launcher.placement.sizes",
    "worker.sampling.drafts": "worker.drafting.drafter",
    "worker.slots.drafting": "worker.drafting.drafter",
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
        held_some = any(old.startswith(f"{name}.") for old in MOVED)  # a package that is gone
        return ModuleSpec(name, self, is_package=held_some) if held_some or name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            sys.modules[module.__name__] = import_module(MOVED[module.__name__])


sys.meta_path.append(_MovedModules())
