"""/models/sse: each model's state, and then each change of it."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from aiohttp import web

from gateway.generation.catalog import ServedModel
from gateway.http.exchange import Access, Route
from gateway.http.sse import EventStream, event
from gateway.routes.call import Call
from gateway.routes.models import failure_json, model_json

_POLL_SECONDS = 0.1
_MAX_NOTICES = 4096  # that are kept for a client that does not read


class _StatusMailbox:
    """A mailbox that polls the models, until the server drains or the caller's key is revoked."""

    is_ending = True
    on_output: Callable[[], object] | None = None

    def __init__(self, call: Call) -> None:
        self._service = call.service
        self._caller = call.caller
        self._reported: dict[str, tuple[str, str]] = {}  # each model's status and failure
        self._notices: deque[dict[str, Any]] = deque(maxlen=_MAX_NOTICES)
        self._has_read = False

    @property
    def finished(self) -> bool:
        keyring = self._service.keyring
        revoked = keyring.needs_key and self._caller.digest not in keyring.callers
        return self._has_read and (self._service.draining or revoked)

    async def read(self) -> list[bytes]:
        await asyncio.sleep(_POLL_SECONDS if self._has_read else 0)
        self._has_read = True
        return self.take()

    def take(self) -> list[bytes]:
        self.poll_statuses()
        events = [*map(event, self._notices)]
        self._notices.clear()
        return events

    def poll_statuses(self) -> None:
        models = self._service.catalog.allowed(self._caller)
        before = self._reported
        self._reported = {m.name: (m.status, m.pool.load_queue.failure) for m in models}
        for model in models:
            if before.get(model.name) != self._reported[model.name]:
                self._notices.append(self._event(model))
        for name in before.keys() - self._reported:
            self._notices.append({"model": name, "event": "model_remove"})

    def add_notice(self, notice: dict[str, Any]) -> None:
        self.poll_statuses()
        if notice["model"] == "*" or self._caller.may_use(notice["model"]):
            self._notices.append(notice)

    def wake(self) -> None:
        """Do nothing, as `read` never waits for long."""

    def _event(self, model: ServedModel) -> dict[str, Any]:
        data: dict[str, Any] = {"status": model.status} | failure_json(model)
        if model.pool.ready:
            data["info"] = model_json(model, self._service)
        begins = self._service.router and model.status == "loading"
        kind = "model_status" if begins else "status_change"
        return {"model": model.name, "event": kind, "data": data}


async def model_events(call: Call) -> web.StreamResponse:
    """A stream of the models' statuses, and of downloads and reloads."""
    timing = call.settings.ping_interval, call.settings.client_timeout
    mailbox = _StatusMailbox(call)
    stream = EventStream(call.http, mailbox, b"".join, *timing)
    mailbox.poll_statuses()
    call.service.listeners.add(mailbox)
    try:
        await stream.follow(bytes)
    finally:
        call.service.listeners.remove(mailbox)
        stream.close()
    return stream.response


ROUTES = (Route("GET", ("/models/sse",), model_events, access=Access.READ),)
