"""`DetachedCall`: a request that no connection waits for, such as a line of a batch."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from gateway.chat.errors import ChatError
from gateway.generation.catalog import Work
from gateway.generation.errors import as_api_error
from gateway.generation.use import ModelUse
from gateway.http.body import run_json_work
from gateway.http.body_memory import Claim
from gateway.http.caller import Caller
from gateway.http.errors import ApiError
from gateway.http.request_log import CLIENT_LEFT, milliseconds, outcome_of
from gateway.pool.errors import PoolError
from gateway.routes.call import Service, count_computed, find_user
from gateway.telemetry.log_fields import log_fields
from protocol.model import Purpose

log = logging.getLogger("slotpool")

T = TypeVar("T")


class DetachedCall:
    """Does for such a request what `Call` does for an HTTP one: limits, usage and the log line."""

    def __init__(
        self, service: Service, caller: Caller, route: str, fields: dict[str, Any], n_bytes: int
    ) -> None:
        """`fields` is the request's body, which had `n_bytes` as JSON."""
        self.id = secrets.token_hex(8)
        self.caller = caller
        self._service = service
        self._route = route
        self._fields = fields
        self._n_bytes = n_bytes
        self._claim = Claim(service.body_memory, caller.name)
        self._use: ModelUse | None = None
        self._scope: asyncio.Timeout | None = None
        self._interruption: ApiError | None = None
        self._ended = False

    @property
    def n_computed(self) -> int:
        return count_computed(self._use, ended=self._ended)

    def interrupt(self, error: ApiError) -> None:
        """Make `run` raise this error, as when the caller's key is revoked."""
        if self._scope and not self._interruption:
            self._interruption = error
            self._scope.reschedule(0)

    async def run(
        self, model: str, work: Purpose | Work, use_model: Callable[[ModelUse], Awaitable[T]]
    ) -> T:
        """Load and admit as a route does, and return what `use_model` does. Raise ApiError."""
        started = time.monotonic()
        quota = self._service.quotas[self.caller.name]
        quota.admit(self)
        status = CLIENT_LEFT
        try:
            result = await self._run_until_interrupted(model, work, use_model)
            status = 200
            return result
        except (ApiError, ChatError, PoolError) as cause:
            error = as_api_error(cause)
            status = error.status
            raise error from None
        finally:
            self._end(status, time.monotonic() - started)
            quota.release(self)

    async def _run_until_interrupted(
        self, model: str, work: Purpose | Work, use_model: Callable[[ModelUse], Awaitable[T]]
    ) -> T:
        try:
            async with asyncio.timeout(None) as self._scope:
                return await use_model(await self._admit(model, work))
        except TimeoutError as timeout:
            raise self._interruption or timeout from None
        finally:
            self._scope = None

    async def _admit(self, model: str, work: Purpose | Work) -> ModelUse:
        service = self._service
        served = service.catalog.find(self.caller, model, work)
        offload = partial(run_json_work, self.caller.name, self._n_bytes)
        record_usage = partial(service.usage.add_jobs, self.caller, served.name)
        self._use = ModelUse(
            served, self.caller, service.settings, self._claim, offload, record_usage
        )
        if not service.autoloads and served.is_unloaded:
            raise ApiError(400, "model is not loaded", "model")
        lease = self._use.lease_model()
        await lease.answered.wait()
        if lease.error:
            raise lease.error
        self._use.admit(find_user(self._fields))
        return self._use

    def _end(self, status: int, seconds: float) -> None:
        self._ended = True
        self._claim.release()
        outcome = outcome_of(status)
        fields = {"id": self.id, "route": self._route, "status": status, "outcome": outcome}
        fields |= {"total_ms": milliseconds(seconds), "caller": self.caller.name}
        model = ""
        if self._use:
            self._use.close()
            model = self._use.served.name
            fields |= log_fields(model, self._use.jobs)
        self._service.count_request(self.caller, self._fields, model, self._route, outcome)
        log.info("request", extra={"fields": fields})
