"""`DetachedCall`: a request that no connection waits for, such as a line of a batch."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from gateway.chat.errors import ChatError
from gateway.generation.catalog import Work
from gateway.generation.errors import as_api_error
from gateway.generation.use import ModelUse
from gateway.http.body_memory import Claim
from gateway.http.caller import Caller
from gateway.http.errors import ApiError, without_tracebacks
from gateway.http.request_log import RequestRecord, find_trace_headers
from gateway.pool.errors import PoolError
from gateway.routes.call import Service, count_computed, find_user
from gateway.telemetry.outcome import recording_end
from protocol.model import Purpose

T = TypeVar("T")


class DetachedCall:
    """Does for such a request what `Call` does for an HTTP one: limits, usage, log and trace."""

    def __init__(
        self,
        service: Service,
        caller: Caller,
        route: str,
        fields: dict[str, Any],
        n_bytes: int,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`fields` is the request's body, which had `n_bytes` as JSON.

        `headers` are those of the HTTP request that asked for it, whose trace it joins.
        """
        self.id = secrets.token_hex(8)
        self.caller = caller
        self._service = service
        self._route = route
        self._trace_headers = find_trace_headers(headers or {})
        self._fields = fields
        self._n_bytes = n_bytes
        memory = service.batch_memory if caller.is_batch else service.body_memory
        self._claim = Claim(memory, caller.name)
        self._use: ModelUse | None = None
        self._scope: asyncio.Timeout | None = None
        self._interruption: ApiError | None = None
        self._ended = False

    @property
    def n_computed(self) -> int:
        return count_computed(self._use, ended=self._ended)

    def has_run_since(self, moment: float) -> bool:
        """Return whether one of its jobs has a slot, or has had one since this time."""
        jobs = self._use.jobs if self._use else ()
        stops = (job.timings.attempts[-1].stopped_at for job in jobs if job.timings.attempts)
        return any(stopped_at is None or stopped_at > moment for stopped_at in stops)

    def interrupt(self, error: ApiError) -> None:
        """Make `run` raise this error, as when the caller's key is revoked."""
        if self._scope and not self._interruption:
            self._interruption = error
            self._scope.reschedule(0)

    async def run(
        self, model: str, work: Purpose | Work, use_model: Callable[[ModelUse], Awaitable[T]]
    ) -> T:
        """Load and admit as a route does, and return what `use_model` does. Raise ApiError."""
        quota = self._service.quotas[self.caller.name]
        quota.admit(self)
        record = RequestRecord(self.id, route=self._route, trace_headers=self._trace_headers)
        record.mark_received()
        try:
            with recording_end(record):
                return await self._run_until_interrupted(model, work, use_model)
        except (ApiError, ChatError, PoolError) as cause:
            raise as_api_error(without_tracebacks(cause)) from None
        finally:
            self._end(record, model)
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
            self._interruption = None

    async def _admit(self, model: str, work: Purpose | Work) -> ModelUse:
        service = self._service
        self._use = service.use_model(self.caller, model, work, self._claim, self._n_bytes)
        self._use.lease_model(may_load=service.autoloads)
        await service.wait_for_load(self._use, work)
        self._use.admit(find_user(self._fields))
        return self._use

    def _end(self, record: RequestRecord, model: str) -> None:
        self._ended = True
        self._claim.release()
        if self._use:
            self._use.close()
        self._service.end_request(record, self.caller, self._fields, self._use, model)
