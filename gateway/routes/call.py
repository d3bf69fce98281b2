"""One call of a route, and what all calls share."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from aiohttp import web

from gateway.chat.errors import ChatError
from gateway.config.settings import ServerSettings
from gateway.generation.body import GenerationBody
from gateway.generation.catalog import Catalog, ServedModel
from gateway.generation.errors import as_api_error
from gateway.generation.use import ModelUse
from gateway.http.app import AppState
from gateway.http.body import ModelBody
from gateway.http.caller import ANONYMOUS, Caller
from gateway.http.errors import ApiError
from gateway.http.exchange import Exchange
from gateway.http.sse import keep_alive_until
from gateway.pool.errors import PoolError
from gateway.pool.pool import Pool
from gateway.routes.clients import is_codex
from gateway.telemetry.log_fields import log_fields
from gateway.telemetry.usage import UsageTable
from protocol.model import Purpose
from protocol.presence import GpuUse, ModelStatus
from protocol.tokens import count

_USER_CHARACTERS = 256


class RouterOrders(Protocol):
    """What a router can be told. Each may raise ApiError."""

    @property
    def max_models(self) -> int: ...

    def reload(self) -> None: ...

    def load(self, name: str) -> None: ...

    def unload(self, name: str) -> None: ...

    async def download(self, repo: str, sidecars: Sequence[str]) -> None: ...

    async def delete(self, name: str, sidecar: str) -> None: ...


class Listener(Protocol):
    def look(self) -> None:
        """A model's status may have changed."""

    def hear(self, notice: dict[str, Any]) -> None: ...


class Host(Protocol):
    """What this host's launcher shows of itself."""

    n_rolls: int  # under way, each of which replaces workers
    roll_failed: bool

    def gpu_use(self) -> list[GpuUse]: ...

    def context_of(self, name: str) -> int | None:
        """Return the context that a model's slots will have, if it has been measured."""


class Service(AppState["Call"]):
    def __init__(self, settings: ServerSettings, pool: Pool, catalog: Catalog) -> None:
        super().__init__(settings)
        self.pool, self.catalog = pool, catalog
        self.started = int(time.time())
        self.outcomes: Counter[tuple[str, str, str]] = Counter()  # by model, route and outcome
        self.usage = UsageTable()
        self.router: RouterOrders | None = None
        self.host: Host | None = None
        self.autoloads = True
        self.reloaded_at: float | None = None  # a Unix time
        self.reload_error = ""  # of the last reload
        self.downloads: dict[str, str] = {}  # the statuses of those that are not finished
        self.listeners: set[Listener] = set()  # to /models/sse
        pool.on_status = self._look

    def notify(self, model: str, event: str, data: dict[str, Any] | None = None) -> None:
        for listener in self.listeners:
            listener.hear({"model": model, "event": event} | ({"data": data} if data else {}))

    def _look(self) -> None:
        for listener in self.listeners:
            listener.look()

    def begin(self, request: web.Request, id: str) -> "Call":
        return Call(request, self, id)

    def set_keys(self, settings: ServerSettings, named: Sequence[Caller]) -> bool:
        changed = super().set_keys(settings, named)
        self.usage.keep({each.name for each in (ANONYMOUS, *self.keyring.callers.values())})
        return changed


class Call(Exchange):
    def __init__(self, http: web.Request, service: Service, id: str) -> None:
        super().__init__(http, service.settings, id, service.body_memory)
        self.service = service
        self._use: ModelUse | None = None
        self._ended = False

    @property
    def use(self) -> ModelUse:
        """Of the model that `find` has found."""
        assert self._use
        return self._use

    def find(self, name: str = "", purpose: Purpose | None = None) -> ServedModel:
        """It may not be loaded."""
        name = name or self.http.query.get("model", "")
        served = self.service.catalog.find(self.caller, name, purpose)
        self.close()
        record_usage = partial(self.service.usage.add_jobs, self.caller.name, served.name)
        self._use = ModelUse(served, self.caller, self.settings, self.claim, record_usage)
        return served

    async def model(
        self, name: str = "", purpose: Purpose | None = None, ping: float = 0
    ) -> ServedModel:
        """It is loaded, and stays so until this call ends. `ping` times the keep-alives."""
        served, asked = self.find(name, purpose), self.http.query.get("autoload")
        loads = self.service.autoloads if asked is None else asked in ("true", "1")
        if not loads and served.pool.load_queue.status in (
            ModelStatus.UNLOADED,
            ModelStatus.DRAINING,
        ):
            raise ApiError(400, "model is not loaded", "model")
        visit = self.use.visit()
        if not visit.settled.is_set() and ping > 0:
            await keep_alive_until(visit.settled, self.http, ping)
        await visit.settled.wait()
        if visit.error:
            raise visit.error
        if purpose and served.purpose is not purpose:  # it was edited meanwhile
            self.service.catalog.find(self.caller, served.name, purpose)
        return served

    async def known_model(self) -> ServedModel:
        """It is loaded only if it never was with these settings, as what it told is kept."""
        served = self.find()
        return served if served.pool.info else await self.model()

    async def admit(self, body: ModelBody, purpose: Purpose) -> ServedModel:
        """For a request that needs a slot: it takes its place before any work is done for it."""
        served = await self.model(body.model, purpose, self.ping_interval(body))
        self.use.admit(_user_in(self.data))
        return served

    def ping_interval(self, body: ModelBody) -> float:
        """0 if the reply is no stream."""
        if not (isinstance(body, GenerationBody) and body.stream):
            return 0
        own = body.sse_ping_interval
        return self.settings.ping_interval if own is None else own

    def as_api_error(self, error: Exception) -> ApiError:
        if isinstance(error, ChatError | PoolError):
            error = as_api_error(error)
        known = super().as_api_error(error)
        if known.status == 429 and is_codex(self.http):  # it retries a 5xx, and never a 429
            busy = ApiError(503, known.message)
            busy.retry_after = known.retry_after
            return busy
        return known

    @property
    def n_computed(self) -> int:
        # Until a worker reports on a prompt, nobody knows how much of it was cached.
        return sum(
            count(job.prompt) - job.cache.n_cached + count(job.generated)
            for job in (self._use.jobs if self._use else ())
            if job.has_started and (self._ended or job.timings.prompt_seconds or job.result)
        )

    def close(self) -> None:
        if self._use:
            self._use.close()

    def end(self, route: str, outcome: str) -> dict[str, Any]:
        model = self._use.served.name if self._use else ""
        self.service.outcomes[model, route, outcome] += 1
        self.service.usage.of(self.caller.name, model).add_request(refused=outcome == "refused")
        self._ended = True
        return log_fields(model, self._use.jobs) if self._use else {}


def _user_in(body: Any) -> str:
    """As OpenAI's dialects name them, or Anthropic's."""
    match body:
        case (
            {"user": str() | int() as user}
            | {"safety_identifier": str() | int() as user}
            | {"metadata": {"user_id": str() | int() as user}}
            | {"user": {"id": str() | int() as user}}
        ):
            return str(user)[:_USER_CHARACTERS]
    return ""
