"""`Call`, which a route's handler is given, and the `Service` that all calls share."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from aiohttp import web

from gateway.chat.errors import ChatError
from gateway.config.settings import ServerSettings
from gateway.generation.body import GenerationBody
from gateway.generation.catalog import Catalog, ServedModel, Work
from gateway.generation.errors import as_api_error
from gateway.generation.use import ModelUse
from gateway.http.app import AppState
from gateway.http.body import ModelBody
from gateway.http.body_memory import BodyMemory, Claim
from gateway.http.caller import ANONYMOUS, Caller
from gateway.http.errors import ApiError
from gateway.http.exchange import Exchange
from gateway.http.request_log import RequestRecord, log_request, short_text
from gateway.http.sse import keep_alive_until
from gateway.pool.errors import PoolError
from gateway.pool.pool import Pool
from gateway.routes.clients import is_codex
from gateway.store.store import Store
from gateway.store.upkeep import NodeLease
from gateway.telemetry.log_fields import phase_fields, use_fields
from gateway.telemetry.outcome import recording_end
from gateway.telemetry.phases import split_time, waiting_seconds
from gateway.telemetry.recent import RecentRequests
from gateway.telemetry.tracing import trace_id_of
from gateway.telemetry.usage import UsageTable
from protocol.model import Purpose
from protocol.model_status import GpuUse
from protocol.tokens import count

if TYPE_CHECKING:
    from gateway.telemetry.spans import RequestTracer

_USER_CHARACTERS = 256
_BATCH_WAIT_SECONDS = 24 * 3600  # as long as a batch lasts


class RouterCommands(Protocol):
    """The commands that a router takes. Each may raise ApiError."""

    @property
    def max_models(self) -> int: ...

    def reload(self) -> None: ...

    def load(self, name: str) -> None: ...

    def unload(self, name: str) -> None: ...

    async def download(self, repo: str, sidecars: Sequence[str]) -> None: ...

    async def delete(self, name: str, sidecar: str) -> None: ...


class Listener(Protocol):
    """A client of /models/sse."""

    def poll_statuses(self) -> None:
        """Queue an event for each model whose status has changed."""

    def add_notice(self, notice: dict[str, Any]) -> None: ...


class Host(Protocol):
    """What the routes read from this host's launcher."""

    n_reloads: int  # rolling reloads that are under way
    last_reload_failed: bool

    def gpu_use(self) -> list[GpuUse]: ...

    def pursue_first_loads(self) -> bool:
        """Return whether the start's loads are done, and order those that failed again."""

    def context_of(self, name: str) -> int | None:
        """Return the context that a model's slots will have, if it has been measured."""


class Service(AppState["Call"]):
    """The state that all calls share: the pool, the catalog, usage and the router."""

    def __init__(
        self,
        settings: ServerSettings,
        pool: Pool,
        catalog: Catalog,
        host: Host | None = None,
        router: RouterCommands | None = None,
    ) -> None:
        super().__init__(settings)
        self.pool = pool
        self.catalog = catalog
        self.host = host
        self.router = router
        self.started = int(time.time())
        self.outcomes: Counter[tuple[str, str, str]] = Counter()  # by model, route and outcome
        self.store = Store(settings.store)
        self.node_lease = NodeLease(self.store)
        self.usage = UsageTable(self.store)
        # A line keeps its files while it waits for live requests, so it must not take their memory.
        self.batch_memory = BodyMemory(_with_batch_timeout(settings))
        self.recent_requests = RecentRequests()
        self.tracer: RequestTracer | None = None
        self.autoloads = True
        self.reloaded_at: float | None = None  # a Unix time
        self.reload_error = ""  # of the last reload
        self.downloads: dict[str, str] = {}  # the statuses of those that are not finished
        self.listeners: set[Listener] = set()  # to /models/sse
        pool.on_status = self._poll_listeners

    def notify(self, model: str, event: str, data: dict[str, Any] | None = None) -> None:
        """Send an event to the clients of /models/sse."""
        notice: dict[str, Any] = {"model": model, "event": event}
        if data:
            notice["data"] = data
        for listener in self.listeners:
            listener.add_notice(notice)

    def _poll_listeners(self) -> None:
        for listener in self.listeners:
            listener.poll_statuses()

    def begin(self, request: web.Request, id: str) -> "Call":
        return Call(request, self, id)

    def configure(
        self, settings: ServerSettings, keys: Sequence[Caller], *, autoloads: bool
    ) -> bool:
        """Apply new settings and named keys. Return whether the keys have changed."""
        self.settings = settings
        self.body_memory.settings = settings
        self.batch_memory.settings = _with_batch_timeout(settings)
        self.autoloads = autoloads
        changed = self.set_keys(settings, keys)
        callers = (ANONYMOUS, *self.keyring.callers.values())
        self.usage.forget_removed_keys({caller.name for caller in callers})
        return changed

    def use_model(
        self, caller: Caller, name: str, work: Purpose | Work | None, claim: Claim, n_bytes: int
    ) -> ModelUse:
        """Find a model for a request whose body has `n_bytes`, without loading it."""
        served = self.catalog.find(caller, name, work)
        record_usage = partial(self.usage.add_jobs, caller, served.name)
        return ModelUse(served, caller, self.settings, claim, n_bytes, record_usage)

    async def wait_for_load(self, use: ModelUse, work: Purpose | Work | None) -> None:
        """Wait until a request's lease is granted. Raise if the model cannot serve it."""
        assert use.lease
        await use.lease.answered.wait()
        if use.lease.error:
            raise use.lease.error
        if work and not use.served.can_do(work):  # a reload has changed it, so this raises
            self.catalog.find(use.caller, use.served.name, work)

    def end_request(
        self, record: RequestRecord, caller: Caller, body: Any, use: ModelUse | None, named: Any
    ) -> None:
        """Count, trace and log a request that has ended. `named` is the model that it asked for."""
        intervals = split_time(record, use)
        model = use.served.name if use else ""
        self.outcomes[model, record.route, record.outcome] += 1
        self.usage.add_request(
            caller,
            find_user(body),
            model,
            refused=record.outcome == "refused",
            waiting_seconds=waiting_seconds(intervals),
        )

        fields = record.fields(caller.name)
        if caller.is_batch:
            fields["batch"] = True
        if use:
            fields |= use_fields(use)
        elif named and isinstance(named, str):
            fields["model"] = short_text(named)
        fields |= phase_fields(intervals, use)
        trace_id = self.tracer.add_request(record, use, fields, intervals) if self.tracer else None
        if trace_id := trace_id or trace_id_of(record.trace_headers.get("traceparent", "")):
            fields["trace_id"] = trace_id
        self.recent_requests.add(caller, fields)
        log_request(fields)

    def record_reload(self, error: str = "") -> None:
        self.reloaded_at = time.time()
        self.reload_error = error


class Call(Exchange):
    """One HTTP request to a route, with the model that it uses."""

    def __init__(self, http: web.Request, service: Service, id: str) -> None:
        super().__init__(http, service.settings, id, service.body_memory)
        self.service = service
        self._use: ModelUse | None = None
        self._ended = False

    @property
    def use(self) -> ModelUse:
        """The use of the model that `find_model` has found."""
        assert self._use
        return self._use

    def find_model(self, name: str = "", work: Purpose | Work | None = None) -> ServedModel:
        """Choose the model that this call uses, without loading it."""
        name = name or self.http.query.get("model", "")
        use = self.service.use_model(self.caller, name, work, self.claim, self.n_body_bytes)
        self.close()
        self._use = use
        return use.served

    async def load_model(
        self, name: str = "", work: Purpose | Work | None = None, ping_interval: float = 0
    ) -> ServedModel:
        """Find a model, wait until it is loaded, and keep it so until this call ends.

        With a `ping_interval`, the client gets keep-alives while it waits.
        """
        served = self.find_model(name, work)
        autoload = self.http.query.get("autoload")
        may_load = self.service.autoloads if autoload is None else autoload in ("true", "1")
        lease = self.use.lease_model(may_load=may_load)
        if not lease.answered.is_set() and ping_interval > 0:
            await keep_alive_until(lease.answered, self.http, ping_interval)
        await self.service.wait_for_load(self.use, work)
        return served

    async def inspect_model(self) -> ServedModel:
        """Find a model to read its `info`. Load it only if it never ran with these settings."""
        served = self.find_model()
        return served if served.pool.info else await self.load_model()

    async def admit(self, body: ModelBody, work: Purpose | Work) -> ServedModel:
        """Load the body's model, and take a place in its queue, before any work for it is done."""
        served = await self.load_model(body.model, work, self.ping_interval(body))
        self.use.admit(find_user(self.data))
        return served

    def ping_interval(self, body: ModelBody) -> float:
        """Return the seconds between keep-alives, or 0 if the reply is not a stream."""
        if not (isinstance(body, GenerationBody) and body.stream):
            return 0
        if body.sse_ping_interval is None:
            return self.settings.ping_interval
        return body.sse_ping_interval

    def as_api_error(self, error: Exception) -> ApiError:
        if isinstance(error, ChatError | PoolError):
            error = as_api_error(error)
        known = super().as_api_error(error)
        if known.status == 429 and is_codex(self.http):  # Codex retries a 5xx, and never a 429
            busy = ApiError(503, known.message)
            busy.retry_after = known.retry_after
            return busy
        return known

    @property
    def n_computed(self) -> int:
        return count_computed(self._use, ended=self._ended)

    def close(self) -> None:
        if self._use:
            self._use.close()

    @contextmanager
    def continuing(self) -> Iterator[None]:
        """Log and count this call when the block ends, for a run that outlives its handler."""
        if self._ended:  # its client has left, so it has its line
            yield
            return
        self._ended = True
        record = replace(self.record)
        try:
            with recording_end(record):
                yield
        finally:
            self._report(record)

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self._report(self.record)

    def _report(self, record: RequestRecord) -> None:
        in_body = self.data.get("model") if isinstance(self.data, dict) else None
        named = in_body or self.http.query.get("model")
        self.service.end_request(record, self.caller, self.data, self._use, named)


def _with_batch_timeout(settings: ServerSettings) -> ServerSettings:
    return replace(settings, queue_timeout=_BATCH_WAIT_SECONDS)


def count_computed(use: ModelUse | None, *, ended: bool) -> int:
    """Return the tokens that a request has cost so far, for its caller's quota."""
    if use is None:
        return 0
    # Until a worker reports on a prompt, nobody knows how much of it was cached.
    return sum(
        count(job.prompt) - job.cache.n_cached + count(job.generated)
        for job in use.jobs
        if job.has_started and (ended or job.timings.prompt_seconds or job.result)
    )


def find_user(body: Any) -> str:
    """Return the end user whom a body names, in the fields of OpenAI or of Anthropic."""
    match body:
        case (
            {"user": str() | int() as user}
            | {"safety_identifier": str() | int() as user}
            | {"metadata": {"user_id": str() | int() as user}}
            | {"user": {"id": str() | int() as user}}
        ):
            return str(user)[:_USER_CHARACTERS]
    return ""
