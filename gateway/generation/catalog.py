"""The served models: how each is presented, and which one a request means."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from gateway.chat.chat import Chat
from gateway.http.caller import Caller
from gateway.http.errors import ApiError
from gateway.pool.model import ModelPool
from gateway.pool.pool import Pool
from gateway.settings import Presentation
from protocol.model import ModelInfo, Purpose
from protocol.params import Params
from protocol.results import Inspected
from protocol.tasks import Scales

_NAME_CHARACTERS = 1024
_WORK = {
    Purpose.COMPLETION: ("completions", "without --embeddings and --reranking"),
    Purpose.EMBEDDING: ("embeddings", "with --embeddings"),
    Purpose.RERANK: ("reranking", "with --reranking"),
}


@dataclass(frozen=True, slots=True)
class Offer:
    """What the operator said about a model."""

    presentation: Presentation = field(default_factory=Presentation)
    params: Mapping[str, Any] = field(default_factory=dict)  # those that flags set
    aliases: tuple[str, ...] = ()
    purpose: Purpose | None = None  # None for a model that another host brings


class Served:
    def __init__(self, pool: ModelPool, offer: Offer) -> None:
        self.pool, self.offer, self.name = pool, offer, pool.name
        self.chosen_scales: Scales | None = None  # through /lora-adapters
        self.inspections: dict[tuple[str, bytes], Inspected] = {}  # by salt and file, oldest first
        self._derived_from: ModelInfo | None = None
        self._chat: Chat | None = None

    @property
    def purpose(self) -> Purpose | None:
        return self.pool.info.purpose if self.pool.info else self.offer.purpose

    @property
    def info(self) -> ModelInfo:
        if (info := self.pool.info) is None:
            raise ApiError(503, "Loading model")
        if info is not self._derived_from:  # a reload may bring another template
            self._derived_from, self._chat = info, None
            self._defaults = replace(info.defaults, **self.offer.params)
        return info

    @property
    def defaults(self) -> Params:
        _ = self.info
        return self._defaults

    @property
    def chat(self) -> Chat:
        info, own = self.info, self.offer.presentation.template
        if self._chat is None:
            self._chat = Chat(
                own or info.chat_template, info.vocabulary, "" if own else info.tool_template
            )
        return self._chat

    @property
    def state(self) -> str:
        return "ready" if self.pool.ready else "down" if self.pool.has_served else "loading"

    def has_left(self) -> bool:
        """A model that only other hosts brought may be gone for good."""
        return self.offer.purpose is None and not self.pool.ready

    @property
    def scales(self) -> Scales:
        return self.chosen_scales or tuple(adapter.scale for adapter in self.info.adapters)


class Catalog:
    def __init__(self, pool: Pool, offers: Mapping[str, Offer], fallback: Offer) -> None:
        self._pool, self._offers, self._fallback = pool, offers, fallback
        self._served: dict[str, Served] = {}

    @property
    def models(self) -> Iterable[Served]:
        if len(self._served) < len(self._pool.models):
            for name, pool in self._pool.models.items():
                self._served.setdefault(name, Served(pool, self._offers.get(name, self._fallback)))
        return self._served.values()

    def allowed(self, caller: Caller) -> list[Served]:
        return [model for model in self.models if caller.may_use(model.name, *model.offer.aliases)]

    def find(self, caller: Caller, name: str, purpose: Purpose | None = None) -> Served:
        """With one model, any name is served. With none given, the first that fits the route."""
        models, allowed = list(self.models), self.allowed(caller)
        if not models:
            raise ApiError(503, "no worker has joined yet")
        listed = ", ".join(model.name for model in allowed) or "those that have yet to join"
        if name and len(models) > 1 and not (models := _called(name, models)):
            raise ApiError(
                404, f"model: {name[:200]!r} is not served; choose from {listed}", "model"
            )
        if not (models := [model for model in models if model in allowed]):
            raise ApiError(403, f"model: this key may not use it; choose from {listed}", "model")
        for model in sorted(models, key=Served.has_left) if len(models) > 1 else models:
            if purpose is None or model.purpose is purpose:
                return model
        assert purpose
        work, flags = _WORK[purpose]
        able = ", ".join(model.name for model in allowed if model.purpose is purpose)
        advice = f"choose from {able}" if able else f"start it {flags}"
        raise ApiError(501, f"the model {models[0].name} does not serve {work}; {advice}")


def _called(name: str, models: list[Served]) -> list[Served]:
    """Those of this very name, or else those with an alias like claude-*, the longest first."""
    if exact := [m for m in models if name == m.name or name in m.offer.aliases]:
        return exact
    patterns = [(alias, model) for model in models for alias in model.offer.aliases if "*" in alias]
    patterns.sort(key=lambda pair: -len(pair[0]))
    return [model for alias, model in patterns if fnmatchcase(name[:_NAME_CHARACTERS], alias)]
