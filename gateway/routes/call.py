"""One call of a route, and what all calls share."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from gateway.chat.errors import ChatError
from gateway.generation.catalog import Catalog, Served
from gateway.generation.errors import as_api_error
from gateway.generation.use import ModelUse
from gateway.http.app import Front
from gateway.http.caller import ANONYMOUS, Caller
from gateway.http.errors import ApiError
from gateway.http.exchange import Exchange
from gateway.http.request_log import milliseconds
from gateway.metrics.usage import UsageTable
from gateway.pool.errors import PoolError
from gateway.pool.pool import Pool
from gateway.pool.stats import Miss
from gateway.settings import ServerSettings
from protocol.model import Purpose
from protocol.tokens import count

_USER_CHARACTERS = 256


class Service(Front["Call"]):
    def __init__(self, settings: ServerSettings, pool: Pool, catalog: Catalog) -> None:
        super().__init__(settings)
        self.pool, self.catalog = pool, catalog
        self.started = int(time.time())
        self.outcomes: Counter[tuple[str, str, str]] = Counter()  # by model, route and outcome
        self.usage = UsageTable()

    def begin(self, request: web.Request, id: str) -> "Call":
        return Call(request, self, id)

    def set_keys(self, settings: ServerSettings, named: Sequence[Caller]) -> bool:
        changed = super().set_keys(settings, named)
        self.usage.keep({each.name for each in (ANONYMOUS, *self.keyring.callers.values())})
        return changed


class Call(Exchange):
    def __init__(self, http: web.Request, service: Service, id: str) -> None:
        super().__init__(http, service.settings, id)
        self.service = service
        self._use: ModelUse | None = None
        self._ended = False

    @property
    def use(self) -> ModelUse:
        """Of the model that `model` has found."""
        assert self._use
        return self._use

    def model(self, name: str = "", purpose: Purpose | None = None) -> Served:
        name = name or self.http.query.get("model", "")
        served = self.service.catalog.find(self.caller, name, purpose)
        self._use = ModelUse(served, self.caller, self.settings)
        return served

    def admit(self, name: str, purpose: Purpose) -> Served:
        """For a request that needs a slot: it takes its place before any work is done for it."""
        served = self.model(name, purpose)
        self.use.admit(_user_in(self.data))
        return served

    def explain(self, error: Exception) -> ApiError:
        if isinstance(error, ChatError | PoolError):
            return as_api_error(error)
        return super().explain(error)

    @property
    def n_computed(self) -> int:
        # Until a worker reports on a prompt, nobody knows how much of it was cached.
        return sum(
            count(job.prompt) - job.n_cached + count(job.generated)
            for job in (self._use.jobs if self._use else ())
            if job.id and (self._ended or job.prompt_seconds or job.end)
        )

    def end(self, route: str, outcome: str) -> dict[str, Any]:
        if self._use:
            self._use.close()
        model = self._use.served.name if self._use else ""
        self.service.outcomes[model, route, outcome] += 1
        self._ended, submitted = True, self._use.jobs if self._use else []
        totals = self.service.usage.of(self.caller.name, model)
        totals.add(submitted, time.monotonic(), refused=outcome == "refused")
        if not (jobs := [job for job in submitted if job.id]):
            return {}
        arrived = jobs[0].request.arrived
        fields = {
            "model": model,
            "worker": ",".join(map(str, sorted({job.worker for job in jobs}))),
            "prompt_tokens": sum(count(job.prompt) for job in jobs),
            "cached_tokens": sum(job.n_cached for job in jobs),
            "generated_tokens": sum(count(job.generated) for job in jobs),
            "queue_ms": milliseconds(min(job.started_at for job in jobs) - arrived),
        }
        if tiers := sorted({job.tier for job in jobs if job.tier}):
            fields["cache_tier"] = ",".join(tiers)
        # Of several prompts, the one that computed most.
        if (worst := max(jobs, key=lambda job: count(job.prompt) - job.n_cached)).miss:
            fields["cache_miss"] = worst.miss.value
        if worst.miss is Miss.CHANGED:
            fields["changed_at"] = worst.changed_at
        if firsts := [job.first_token_at for job in jobs if job.first_token_at]:
            fields["first_token_ms"] = milliseconds(min(firsts) - arrived)
        return fields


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
