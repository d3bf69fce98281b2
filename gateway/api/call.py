"""A route, and one call of it."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import orjson
from aiohttp import web
from pydantic import BaseModel

from gateway.api.body import B, read_json, validate
from gateway.api.errors import ApiError
from gateway.api.service import Served, Service
from gateway.pool.request import Job, Request
from protocol.model import Purpose
from protocol.tasks import SlotTask


class Access(Enum):
    OPEN = auto()
    READ = auto()  # needs the key, and answers during a drain
    WORK = auto()  # a drain refuses new ones, and waits for the rest
    ADMIN = auto()  # work that changes the server


@dataclass(slots=True)
class Call:
    http: web.Request
    service: Service
    id: str
    data: Any = None  # the body, once it is read
    served: Served | None = None
    jobs: list[Job] = field(default_factory=list)  # for the log
    error: ApiError | None = None  # also one that ended a stream

    async def json(self) -> Any:
        if self.data is None:
            self.data = await read_json(self.http, self.service.settings.client_timeout)
        return self.data

    async def body(self, model: type[B]) -> B:
        return validate(model, await self.json())

    def model(self, name: str = "", purpose: Purpose | None = None) -> Served:
        self.served = self.service.find(name or self.http.query.get("model", ""), purpose)
        return self.served

    @contextmanager
    def submit(
        self, tasks: Sequence[SlotTask], pin: int | None = None, *, pin_is_hint: bool = False
    ) -> Iterator[Request]:
        assert self.served
        with self.served.pool.submit(tasks, pin, pin_is_hint=pin_is_hint) as request:
            self.jobs += request.jobs
            yield request


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    paths: tuple[str, ...]  # the first names it in logs and metrics
    handler: Callable[[Call], Awaitable[web.StreamResponse]]  # its docstring is its summary
    bodies: tuple[type[BaseModel], ...] = ()  # all read from the one JSON object
    access: Access = Access.WORK
    error_shape: Callable[[ApiError], Any] = ApiError.as_openai


def reply(content: Any, status: int = 200) -> web.Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(body=body, status=status, content_type="application/json", charset="utf-8")
