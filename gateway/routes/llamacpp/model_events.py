"""/models/sse: each model's state, and then each change of it."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from aiohttp import web

from gateway.generation.catalog import Served
from gateway.http.exchange import Access, Route
from gateway.http.sse import EventStream, event
from gateway.routes.call import Call
from gateway.routes.models import failure_json, model_json

_LOOK_SECONDS = 0.1
_NOTICES = 256  # that are kept for a client that does not read


class _Changes:
    """A mailbox that looks for its news, until a drain or until the caller's key is revoked."""

    ending = True
    on_news: Callable[[], object] | None = None

    def __init__(self, call: Call) -> None:
        self._service, self._caller = call.service, call.caller
        self._told: dict[str, tuple[str, str]] = {}
        self.notices: deque[dict[str, Any]] = deque(maxlen=_NOTICES)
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
        models = self._service.catalog.allowed(self._caller)
        before, self._told = self._told, {m.name: (m.status, m.pool.gate.failure) for m in models}
        events = [self._event(m) for m in models if before.get(m.name) != self._told[m.name]]
        events += [{"model": name, "event": "model_remove"} for name in before.keys() - self._told]
        events += [n for n in self.notices if n["model"] == "*" or self._caller.may_use(n["model"])]
        self.notices.clear()
        return [*map(event, events)]

    def wake(self) -> None:
        """`read` never waits for long."""

    def _event(self, model: Served) -> dict[str, Any]:
        data: dict[str, Any] = {"status": model.status} | failure_json(model)
        if model.pool.ready:
            data["info"] = model_json(model, self._service.started)
        begins = self._service.router and model.status == "loading"
        kind = "model_status" if begins else "status_change"
        return {"model": model.name, "event": kind, "data": data}


async def model_events(call: Call) -> web.StreamResponse:
    """A stream of the models' statuses, and of downloads and reloads."""
    timing = call.settings.ping_interval, call.settings.client_timeout
    stream = EventStream(call.http, changes := _Changes(call), b"".join, *timing)
    listeners = call.service.listeners
    listeners[changes] = changes.notices
    try:
        await stream.follow(bytes)
    finally:
        del listeners[changes]
        stream.close()
    return stream.response


ROUTES = (Route("GET", ("/models/sse",), model_events, access=Access.READ),)
