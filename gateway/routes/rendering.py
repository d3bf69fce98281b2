"""A generation's choices in a dialect, as one reply or as a stream."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from gateway.generation.body import GenerationBody
from gateway.generation.choices import Choice, Delta
from gateway.generation.generate import Generation, generating
from gateway.http.errors import ApiError
from gateway.http.exchange import reply
from gateway.http.sse import EventStream, event
from gateway.pool.request import News, Request
from gateway.routes.call import Call
from protocol.results import Progress


class Renderer(ABC):
    """A dialect's replies. A stream is its opening, its deltas, and its closing or its failure."""

    @abstractmethod
    def whole(self, choices: Sequence[Choice]) -> Any: ...

    @abstractmethod
    def delta(self, choice: Choice, delta: Delta) -> bytes: ...

    def opening(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def closing(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def failure(self, error: ApiError) -> bytes:
        return event(error.as_openai())


async def generate(
    call: Call, body: GenerationBody, generation: Generation, renderer: Renderer
) -> web.StreamResponse:
    async with generating(call.use, body, generation) as (request, choices):
        if body.stream:
            return await _stream(call, body, request, choices, renderer)
        while not request.finished:
            for news in await request.read():
                choices[news.job.index].take(news)
    return reply(renderer.whole(choices))


async def _stream(
    call: Call, body: GenerationBody, request: Request, choices: list[Choice], renderer: Renderer
) -> web.StreamResponse:
    settings = call.settings
    interval = settings.ping_interval if body.sse_ping_interval is None else body.sse_ping_interval

    def render(batch: list[News]) -> bytes:
        data = b""
        for news in batch:
            choice = choices[news.job.index]
            data += renderer.delta(choice, choice.take(news))
        return data + renderer.closing(choices) if request.n_ended == len(choices) else data

    stream = EventStream(call.http, request, render, interval, settings.client_timeout)
    try:
        async with call.interruptible():
            await stream.follow(lambda: renderer.opening(choices))
    except ConnectionError:
        raise
    except Exception as cause:
        if not stream.response.prepared:
            raise
        call.error = call.explain(cause)
        await stream.write(renderer.failure(call.error))
    finally:
        stream.close()
    return stream.response


def progress_json(choice: Choice, progress: Progress) -> dict[str, int]:
    return {
        "total": choice.n_prompt,
        "cache": progress.n_cached,
        "processed": progress.n_done,
        "time_ms": round(progress.seconds * 1000),
    }
