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

_LOOK_SECONDS = 0.1
_NOTICES = 4096  # that are kept for a client that does not read


class _Changes:
    """A mailbox that looks for its news, until a drain or until the caller's key is revoked."""

    ending = True
    on_news: Callable[[], object] | None = None

    def __init__(self, call: Call) -> None:
        self._service, self._caller = call.service, call.caller
        self._told: dict[str, tuple[str, str]] = {}
        self._notices: deque[dict[str, Any]] = deque(maxlen=_NOTICES)
        self._wait = 0.0

    @property
    def finished(self) -> bool:
        digest, service = self._caller.digest, self._service
        revoked = service.keyring.needs_key and digest not in service.keyring.callers
        return bool(self._wait) and (service.draining or revoked)

    async def read(self) -> list[bytes]:
        await asyncio.sleep(self._wait)
        self._wait = _LOOK_SECONDS
        return self.take()

    def take(self) -> list[bytes]:
        self.look()
        events = [*map(event, self._notices)]
        self._notices.clear()
        return events

    def look(self) -> None:
        models = self._service.catalog.allowed(self._caller)
        before, self._told = (
            self._told,
            {m.name: (m.status, m.pool.load_queue.failure) for m in models},
        )
        self._notices += (
            self._event(m) for m in models if before.get(m.name) != self._told[m.name]
        )
        self._notices += ({"model": n, "event": "model_remove"} for n in before.keys() - self._told)

    def hear(self, notice: dict[str, Any]) -> None:
        self.look()
        if notice["model"] == "*" or self._caller.may_use(notice["model"]):
            self._notices.append(notice)

    def wake(self) -> None:
        """`read` never waits for long."""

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
    stream = EventStream(call.http, changes := _Changes(call), b"".join, *timing)
    changes.look()
    call.service.listeners.add(changes)
    try:
        await stream.follow(bytes)
    finally:
        call.service.listeners.remove(changes)
        stream.close()
    return stream.response


ROUTES = (Route("GET", ("/models/sse",), model_events, access=Access.READ),)
