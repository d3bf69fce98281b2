"""`LineRun`, which answers one line of a batch."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import orjson

from gateway.generation.catalog import ServedModel
from gateway.http.body import run_json_work
from gateway.http.caller import ANONYMOUS
from gateway.http.errors import ApiError, without_tracebacks
from gateway.routes.batches.endpoints import ENDPOINTS
from gateway.routes.batches.results import ResultWriter
from gateway.routes.call import Service
from gateway.routes.detached import DetachedCall
from gateway.store.batches import LineResult
from gateway.store.batches_lines import Backlog, Line
from gateway.store.errors import StoreError

log = logging.getLogger("slotpool")

_RETRY_SECONDS = 1.0
_TRIES_WHILE_UNAVAILABLE = 10


def find_model(service: Service, backlog: Backlog) -> ServedModel | None:
    """Return a backlog's model, unless this node lacks that model or the backlog's key."""
    if service.keyring.find_owner(backlog.owner) is None:
        return None
    try:
        # A key that has lost the right to a model gets that error for each line.
        served = service.catalog.find(ANONYMOUS, backlog.model, ENDPOINTS[backlog.endpoint].work)
    except ApiError:
        return None
    # A server of one model answers to any name, but may share its store with one of another.
    return served if served.name == backlog.model else None


class LineRun:
    """Runs a line in a task of its own, and tries again after a refusal that may pass."""

    def __init__(
        self, service: Service, backlog: Backlog, line: Line, on_result: Callable[[], None]
    ) -> None:
        self.line = line
        self.result: LineResult | None = None
        self._service = service
        self._backlog = backlog
        self._on_result = on_result
        self._call: DetachedCall | None = None
        self._task = asyncio.create_task(self._run())

    def has_run_since(self, moment: float) -> bool:
        return self._call is not None and self._call.has_run_since(moment)

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        line = self.line
        writer = ResultWriter(line.endpoint, line.number, line.custom_id)
        try:
            reply = await self._answer_with_retries()
            self.result = writer.success(self._request_id, reply)
        except asyncio.CancelledError:
            return  # a task keeps the traceback of its cancellation, and so this line, in a cycle
        except Exception as cause:
            error = without_tracebacks(_as_api_error(cause))
            error.request_id = self._request_id
            self.result = writer.failure(error)
        self._call = None
        self._on_result()

    @property
    def _request_id(self) -> str:
        return self._call.id if self._call else ""

    async def _answer_with_retries(self) -> bytes:
        n_unavailable = 0
        while True:
            try:
                return await self._answer()
            except ApiError as error:
                if error.status == 503 and not isinstance(error, StoreError):
                    n_unavailable += 1
                if n_unavailable >= _TRIES_WHILE_UNAVAILABLE or not self._may_pass(error):
                    raise
                seconds = max(error.retry_after, _RETRY_SECONDS * n_unavailable)
            await asyncio.sleep(seconds)

    def _may_pass(self, error: ApiError) -> bool:
        """Return whether an error is due to this moment or to this node, and not to the line."""
        served = find_model(self._service, self._backlog)
        has_left = served is None or not served.pool.load_queue.is_open
        return has_left or error.status in (401, 429, 503)

    async def _answer(self) -> bytes:
        service = self._service
        line = self.line
        caller = service.keyring.find_owner(self._backlog.owner)
        if caller is None:
            raise ApiError(401, "this batch's key has been revoked")
        n_bytes = len(line.body)
        fields = await run_json_work(caller.name, n_bytes, lambda: orjson.loads(line.body))
        endpoint = ENDPOINTS[line.endpoint]
        caller = replace(caller, is_batch=True)
        self._call = DetachedCall(service, caller, line.endpoint, fields, n_bytes)
        answer = partial(endpoint.answer, service.store, fields)
        return await self._call.run(self._backlog.model, endpoint.work, answer)


def _as_api_error(cause: Exception) -> ApiError:
    if isinstance(cause, ApiError):
        return cause
    log.error("a line of a batch failed unexpectedly", exc_info=cause)
    return ApiError(500, "an unexpected error; the server's log has its traceback")
