"""/models/sse: each model's state, and then each change of it."""

import asyncio
from collections.abc import Callable
from typing import Any

from aiohttp import web

from gateway.generation.catalog import Served
from gateway.http.exchange import Access, Route
from gateway.http.sse import EventStream, event
from gateway.routes.call import Call
from gateway.routes.models import model_json

_STATUS = {"ready": "loaded", "loading": "loading", "down": "unloaded"}
_LOOK_SECONDS = 0.25


class _Changes:
    """A mailbox that looks for its news, until a drain or until the caller's key is revoked."""

    ending = True
    on_news: Callable[[], object] | None = None

    def __init__(self, call: Call) -> None:
        self._service, self._caller = call.service, call.caller
        self._told: dict[str, str] = {}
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
        changed = [model for model in models if self._told.get(model.name) != model.state]
        self._told = {model.name: model.state for model in models}
        return [self._event(model) for model in changed]

    def wake(self) -> None:
        """`read` never waits for long."""

    def _event(self, model: Served) -> bytes:
        data: dict[str, Any] = {"status": _STATUS[model.state]}
        if model.pool.ready:
            data["info"] = model_json(model, self._service.started)
        return event({"model": model.name, "event": "status_change", "data": data})


async def model_events(call: Call) -> web.StreamResponse:
    """A stream of the models' states: loading, loaded or unloaded."""
    timing = call.settings.ping_interval, call.settings.client_timeout
    stream = EventStream(call.http, _Changes(call), b"".join, *timing)
    try:
        await stream.follow(bytes)
    finally:
        stream.close()
    return stream.response


ROUTES = (Route("GET", ("/models/sse",), model_events, access=Access.READ),)
