"""The served models: how each is configured, and which one a request means."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from gateway.chat.chat import Chat
from gateway.config.settings import ChatSettings
from gateway.http.caller import Caller
from gateway.http.errors import ApiError
from gateway.pool.load_queue import load_error
from gateway.pool.model import ModelPool
from gateway.pool.pool import Pool
from protocol.model import ModelInfo, Purpose
from protocol.model_status import ModelStatus
from protocol.params import Params
from protocol.results import MediaInspected
from protocol.tasks import Scales

_NAME_CHARACTERS = 1024
_STATUSES: dict[str | ModelStatus, str] = {
    "ready": "loaded",
    "loading": "loading",
    "down": "unloaded",
    ModelStatus.UNLOADED: "unloaded",
    ModelStatus.LOADING: "loading",
    ModelStatus.DRAINING: "loaded",
    ModelStatus.SLEEPING: "sleeping",
    ModelStatus.FAILED: "unloaded",
}
_WORK = {
    Purpose.COMPLETION: ("completions", "without --embeddings and --reranking"),
    Purpose.EMBEDDING: ("embeddings", "with --embeddings"),
    Purpose.RERANK: ("reranking", "with --reranking"),
}


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """The operator's settings for one model, as far as the gateway needs them."""

    chat_settings: ChatSettings = field(default_factory=ChatSettings)
    params: Mapping[str, Any] = field(default_factory=dict)  # the sampling defaults that flags set
    aliases: tuple[str, ...] = ()
    purpose: Purpose | None = None  # None for a model that another host brings
    pinned: bool = False
    source: str = "remote"
    hidden: bool = False  # left out of /v1/models, though it answers
    sidecars: tuple[str, ...] | None = None  # of a download
    modalities: tuple[str, ...] = ()  # beside text; used only until the model has been loaded
    n_ctx: int | None = None  # of a slot, if the flags set it
    is_removable: bool = False


class ServedModel:
    """A model as clients name it. Several may share one pool, each with defaults of its own."""

    def __init__(self, name: str, pool: ModelPool, config: ModelConfig) -> None:
        self.name = name
        self.pool = pool
        self.config = config
        self.chosen_scales: Scales | None = None  # through /lora-adapters
        self.inspections: dict[
            tuple[str, bytes], MediaInspected
        ] = {}  # by salt and file, oldest first
        self._derived_from: ModelInfo | None = None
        self._chat: Chat | None = None

    @property
    def purpose(self) -> Purpose | None:
        return self.pool.info.purpose if self.pool.info else self.config.purpose

    @property
    def info(self) -> ModelInfo:
        """What the model's workers report of it. Raises until one has joined."""
        if (info := self.pool.info) is None:
            if failure := self.pool.load_queue.failure:
                raise load_error(self.name, failure)
            raise ApiError(503, "Loading model")
        if info is not self._derived_from:  # a reload may bring another template
            if len(self.chosen_scales or ()) != len(info.adapters):
                self.chosen_scales = None
            self._derived_from = info
            self._chat = None
            self._defaults = replace(info.defaults, **self.config.params)
        return info

    @property
    def defaults(self) -> Params:
        _ = self.info  # it brings the defaults up to date
        return self._defaults

    @property
    def chat(self) -> Chat:
        info = self.info
        if self._chat is None:
            override = self.config.chat_settings.template
            tool_template = "" if override else info.tool_template
            self._chat = Chat(override or info.chat_template, info.vocabulary, tool_template)
        return self._chat

    @property
    def state(self) -> str:
        """The `state` in /health and /v1/models: ready, down, loading, failed or a `status`."""
        pool = self.pool
        if pool.ready:
            return "ready"
        if pool.load_queue.is_open:
            return "down" if pool.has_served else "loading"
        return "failed" if pool.load_queue.failure else self.status

    @property
    def status(self) -> str:
        """The model's status in llama-server's words: loaded, loading, unloaded or sleeping."""
        queue = self.pool.load_queue
        return _STATUSES[self.state if queue.is_open else queue.status]

    @property
    def is_draining(self) -> bool:
        return self.pool.load_queue.status is ModelStatus.DRAINING

    def set_config(self, config: ModelConfig) -> None:
        if config != self.config:
            self.config = config
            self._derived_from = None

    def is_missing(self) -> bool:
        """Return whether the server goes on without it: it has failed, is late, or has left."""
        queue = self.pool.load_queue
        # A model that only other hosts brought may be gone for good.
        has_left = self.config.purpose is None and not self.pool.ready
        return has_left or bool(queue.failure) or queue.status is ModelStatus.LATE

    @property
    def scales(self) -> Scales:
        return self.chosen_scales or tuple(adapter.scale for adapter in self.info.adapters)


class Catalog:
    """All served models, by name."""

    def __init__(
        self,
        pool: Pool,
        configs: Mapping[str, ModelConfig],
        fallback: ModelConfig,
        pool_names: Mapping[str, str],
        *,
        on_demand: bool = False,
    ) -> None:
        self._pool = pool
        self._on_demand = on_demand
        self._served: dict[str, ServedModel] = {}
        # A server that has only ever had one model answers to any name.
        self._serves_any_name = not on_demand and len(configs) == 1
        self._configs = configs
        self.configure(configs, fallback, pool_names)

    def configure(
        self,
        configs: Mapping[str, ModelConfig],
        fallback: ModelConfig,
        pool_names: Mapping[str, str],
    ) -> None:
        """Set the configured models. `pool_names` says which pool serves each of them.

        `fallback` is the configuration of any model that another host brings.
        """
        if configs.keys() != self._configs.keys():
            self._serves_any_name = False
        self._configs = configs
        self._fallback = fallback
        previous = self._served
        self._served = previous if self._pool.is_open else {}
        for served in self._served.values():
            served.set_config(fallback)
        for name, config in configs.items():
            pool = self._pool.models[pool_names[name]]
            known = previous.get(name)
            if known and known.pool is pool:
                self._served[name] = known
            else:
                self._served[name] = ServedModel(name, pool, config)
                self._served[name].chosen_scales = known.chosen_scales if known else None
            self._served[name].set_config(config)

    @property
    def models(self) -> Iterable[ServedModel]:
        pools = self._pool.models
        if len(self._served) < len(pools) and self._pool.is_open:
            for name, pool in pools.items():
                self._served.setdefault(name, ServedModel(name, pool, self._fallback))
        return self._served.values()

    def allowed(self, caller: Caller) -> list[ServedModel]:
        return [model for model in self.models if caller.may_use(model.name, *model.config.aliases)]

    def pools_of(self, models: Iterable[ServedModel]) -> list[ModelPool]:
        return list(dict.fromkeys(model.pool for model in models))

    def find(self, caller: Caller, name: str, purpose: Purpose | None = None) -> ServedModel:
        """Return the model that a request names or, with no name, the first that fits."""
        models = list(self.models)
        allowed = self.allowed(caller)
        if not (models or self._on_demand):
            raise ApiError(503, "no worker has joined yet")
        listed = ", ".join(model.name for model in allowed) or "those that have yet to come"
        if self._on_demand or (name and not self._serves_any_name):
            models = _match_name(name, models)
        if not models and not name:
            problem = f"model name is missing from the request; choose from {listed}"
            raise ApiError(400, problem, "model")
        if not models:
            problem = f"model: {name[:200]!r} is not served; choose from {listed}"
            raise ApiError(404, problem, "model")
        models = [model for model in models if model in allowed]
        if not models:
            raise ApiError(403, f"model: this key may not use it; choose from {listed}", "model")
        for model in sorted(models, key=ServedModel.is_missing):
            if purpose is None or model.purpose is purpose:
                return model
        assert purpose
        work, flags = _WORK[purpose]
        able = ", ".join(model.name for model in allowed if model.purpose is purpose)
        advice = f"choose from {able}" if able else f"start it {flags}"
        raise ApiError(501, f"the model {models[0].name} does not serve {work}; {advice}")


def _match_name(name: str, models: list[ServedModel]) -> list[ServedModel]:
    """Return the models of this name or alias, or else those with a pattern that matches it.

    A pattern is an alias like claude-*. The longest comes first.
    """
    if exact := [m for m in models if name == m.name or name in m.config.aliases]:
        return exact
    patterns = [
        (alias, model) for model in models for alias in model.config.aliases if "*" in alias
    ]
    patterns.sort(key=lambda pair: -len(pair[0]))
    return [model for alias, model in patterns if fnmatchcase(name[:_NAME_CHARACTERS], alias)]
