"""The served models: how each is configured, and which one a request means."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from gateway.chat.chat import Chat
from gateway.config.settings import ChatSettings
from gateway.http.caller import Caller
from gateway.http.errors import ApiError
from gateway.pool.load_queue import load_error
from gateway.pool.model import ModelPool
from gateway.pool.pool import Pool
from protocol.model import Adapter, ModelInfo, Purpose
from protocol.model_status import ModelStatus
from protocol.params import Params
from protocol.results import MediaInspected
from protocol.tasks import Scales

log = logging.getLogger("slotpool")

_NAME_CHARACTERS = 1024
_STATUSES: dict[str | ModelStatus, str] = {
    "ready": "loaded",
    "loading": "loading",
    "down": "unloaded",
    "failed": "loading",  # while its queue is open, it is being tried again
    ModelStatus.UNLOADED: "unloaded",
    ModelStatus.LOADING: "loading",
    ModelStatus.DRAINING: "loaded",
    ModelStatus.SLEEPING: "sleeping",
    ModelStatus.FAILED: "unloaded",
}


class Work(NamedTuple):
    """What a route asks of a model, with the words for the error if the model cannot do it."""

    purposes: tuple[Purpose, ...]  # any of which will do
    name: str
    flags: str  # that start such a model


_WORK = {
    Purpose.COMPLETION: Work(
        (Purpose.COMPLETION,), "completions", "without --embeddings and --reranking"
    ),
    Purpose.EMBEDDING: Work((Purpose.EMBEDDING,), "embeddings", "with --embeddings"),
    Purpose.RERANK: Work((Purpose.RERANK,), "reranking", "with --reranking"),
}


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """The operator's settings for one model, as far as the gateway needs them."""

    chat_settings: ChatSettings = field(default_factory=ChatSettings)
    params: Mapping[str, Any] = field(default_factory=dict)  # the sampling defaults that flags set
    aliases: tuple[str, ...] = ()
    named_adapters: tuple[Adapter, ...] = ()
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
        self.chosen_scales: Scales | None = None  # of unnamed adapters, through /lora-adapters
        self.inspections: dict[
            tuple[str, bytes], MediaInspected
        ] = {}  # by salt and file, oldest first
        self._derived_from: ModelInfo | None = None
        self._chat: Chat | None = None
        self._adapters: list[ServedAdapter] = []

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
            if len(self.chosen_scales or ()) != len(unnamed_adapters(info)):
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
        """The `state` in /health and /v1/models: ready, down, unloading, failed or a `status`."""
        pool = self.pool
        if self.is_draining:
            return "unloading"
        if pool.ready and pool.load_queue.is_open:
            return "ready"
        if pool.load_queue.failure:  # also while its load is tried again
            return "failed"
        if pool.load_queue.is_open:
            return "down" if pool.has_served else "loading"
        return self.status

    @property
    def is_unloaded(self) -> bool:
        """Whether a request for it would cause a load that nobody has ordered."""
        return self.pool.load_queue.status in (ModelStatus.UNLOADED, ModelStatus.DRAINING)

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
            self._adapters = []

    def can_do(self, work: Purpose | Work) -> bool:
        return self.purpose in _as_work(work).purposes

    def is_missing(self) -> bool:
        """Return whether the server goes on without it: it has failed, is late, or has left."""
        queue = self.pool.load_queue
        # A model that only other hosts brought may be gone for good.
        has_left = self.config.purpose is None and not self.pool.ready
        return has_left or bool(queue.failure) or queue.status is ModelStatus.LATE

    @property
    def adapters(self) -> list["ServedAdapter"]:
        """Its named adapters: as configured, or as reported if another host brings the model."""
        named = list(self.config.named_adapters)
        if self.config.purpose is None and self.pool.info:
            named = [adapter for adapter in self.pool.info.adapters if adapter.name]
        if named != [served.adapter for served in self._adapters]:
            self._adapters = [ServedAdapter(self, adapter) for adapter in named]
        return self._adapters

    @property
    def scales(self) -> Scales:
        """Each adapter's scale for a request that gives none. A named adapter's is 0."""
        adapters = self.info.adapters
        chosen = self.chosen_scales or ()
        return chosen + tuple(adapter.scale for adapter in adapters[len(chosen) :])


class ServedAdapter(ServedModel):
    """A named LoRA adapter. It is its base model, on the same workers, with the adapter added."""

    def __init__(self, base: ServedModel, adapter: Adapter) -> None:
        config = replace(
            base.config,
            aliases=(),
            named_adapters=(),
            source="adapter",
            hidden=False,
            sidecars=None,
            is_removable=False,
        )
        super().__init__(adapter.name, base.pool, config)
        self.base = base
        self.adapter = adapter
        self.inspections = base.inspections

    @property
    def info(self) -> ModelInfo:
        return self.base.info

    @property
    def defaults(self) -> Params:
        return self.base.defaults

    @property
    def chat(self) -> Chat:
        return self.base.chat

    @property
    def adapters(self) -> list["ServedAdapter"]:
        return []

    @property
    def scales(self) -> Scales:
        """The base's scales, with 1 for this adapter. Raises if the workers have not loaded it."""
        names = [adapter.name for adapter in self.info.adapters]
        if self.name not in names:
            problem = f"the adapter {self.name} is not loaded yet; if that lasts, the log says why"
            raise ApiError(503, problem)
        scales = list(self.base.scales)
        scales[names.index(self.name)] = 1.0
        return tuple(scales)


def unnamed_adapters(info: ModelInfo) -> list[Adapter]:
    """Return the adapters whose scales clients may set. They have the first ids."""
    return [adapter for adapter in info.adapters if not adapter.name]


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
        self._logged_collisions: set[tuple[str, str]] = set()
        # A server that has only ever had one model, and no named adapter, answers to any name.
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
        has_named_adapters = any(config.named_adapters for config in configs.values())
        if has_named_adapters or configs.keys() != self._configs.keys():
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
        """The models, and after them their named adapters."""
        pools = self._pool.models
        if len(self._served) < len(pools) and self._pool.is_open:
            for name, pool in pools.items():
                self._served.setdefault(name, ServedModel(name, pool, self._fallback))
        models = dict(self._served)
        for base in self._served.values():
            for adapter in base.adapters:
                # Only other hosts can bring a name twice, as the configuration is checked.
                if models.setdefault(adapter.name, adapter) is not adapter:
                    self._log_collision(adapter)
        return models.values()

    def _log_collision(self, adapter: ServedAdapter) -> None:
        names = adapter.name, adapter.base.name
        if names not in self._logged_collisions:
            self._logged_collisions.add(names)
            log.error("the adapter %r of %r is not served, as its name is taken; rename it", *names)

    def allowed(self, caller: Caller) -> list[ServedModel]:
        return [model for model in self.models if caller.may_use(model.name, *model.config.aliases)]

    def pools_of(self, models: Iterable[ServedModel]) -> list[ModelPool]:
        return list(dict.fromkeys(model.pool for model in models))

    def find(self, caller: Caller, name: str, work: Purpose | Work | None = None) -> ServedModel:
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
            if work is None or model.can_do(work):
                return model
        assert work
        work = _as_work(work)
        able = ", ".join(model.name for model in allowed if model.can_do(work))
        advice = f"choose from {able}" if able else f"start it {work.flags}"
        raise ApiError(501, f"the model {models[0].name} does not serve {work.name}; {advice}")


def _as_work(work: Purpose | Work) -> Work:
    return _WORK[work] if isinstance(work, Purpose) else work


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
