"""A generation's choices in a dialect, as one reply or as a stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from aiohttp import web

from gateway.generation.body import GenerationBody
from gateway.generation.choices import Choice, Delta
from gateway.generation.generate import Generation, generating
from gateway.http.body import json_work
from gateway.http.errors import ApiError
from gateway.http.exchange import reply
from gateway.http.sse import KEEP_ALIVE, EventStream, Mailbox, event
from gateway.pool.request import JobOutput
from gateway.routes.call import Call
from gateway.routes.progress import ProgressReports
from protocol.params import MAX_PROBS

_ENTRY_BYTES = 64  # of a score or a bias, as JSON


class Renderer(ABC):
    """A dialect's replies. A stream is its opening, its deltas, and its closing or its failure."""

    @abstractmethod
    def whole(self, choices: Sequence[Choice]) -> Any: ...

    @abstractmethod
    def delta(self, choice: Choice, delta: Delta) -> bytes: ...

    async def prepare(self, call: Call, generation: Generation) -> None:  # noqa: B027
        """Fetch what rendering will need, which cannot wait for anything."""

    def progress(self, choice: Choice, fields: dict[str, Any]) -> bytes:
        """An event with these fields of llama-server's, if the dialect has a place for them."""
        return b""

    def opening(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def closing(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def failure(self, error: ApiError) -> bytes:
        return event(error.as_openai())


async def generate(
    call: Call, body: GenerationBody, generation: Generation, renderer: Renderer
) -> web.StreamResponse:
    await renderer.prepare(call, generation)
    async with generating(call.use, body, generation) as (request, choices):
        if body.stream:
            return await _stream(call, body, request, choices, renderer)
        while not request.finished:
            for news in await request.read():
                choices[news.job.index].take(news)
    return await sized_reply(call, sum(map(_n_bytes, choices)), lambda: renderer.whole(choices))


async def sized_reply(call: Call, n_bytes: int, content: Callable[[], Any]) -> web.Response:
    """A reply of about so many bytes. If they are many, a thread writes it."""

    def written() -> web.Response:
        return own if isinstance(own := content(), web.Response) else reply(own)

    return await json_work(call.caller.name, n_bytes, written)


def _n_bytes(choice: Choice) -> int:
    params, n_scored = choice.task.params, len(choice.scores) + len(choice.prompt_scores)
    return _ENTRY_BYTES * (16 + len(params.logit_bias) + n_scored * (params.n_probs + 1))


class _Rendered:
    """A request's mailbox for a stream that scores its prompt, which is rendered in a thread."""

    ending = True  # nothing is written without the reader
    on_news: Callable[[], object] | None = None

    def __init__(
        self, call: Call, request: Mailbox[JobOutput], render: Callable[[list[JobOutput]], bytes]
    ) -> None:
        self._caller, self._request, self._render = call.caller.name, request, render

    @property
    def finished(self) -> bool:
        return self._request.finished

    async def read(self) -> list[bytes]:
        batch = await self._request.read()
        n_bytes = MAX_PROBS * _ENTRY_BYTES * sum(len(news.prompt_scores) for news in batch)
        return [await json_work(self._caller, n_bytes, lambda: self._render(batch))]

    def take(self) -> list[bytes]:
        return [self._render(self._request.take())]

    def wake(self) -> None:
        self._request.wake()


async def _stream(
    call: Call,
    body: GenerationBody,
    request: Mailbox[JobOutput],
    choices: list[Choice],
    renderer: Renderer,
) -> web.StreamResponse:
    n_open, prefills = len(choices), ProgressReports(timed=body.timings_per_token)

    def render(batch: list[JobOutput]) -> bytes:
        nonlocal n_open
        data = b""
        for news in batch:
            choice = choices[news.job.index]
            if news.progress and body.return_progress:
                for fields in prefills.of(choice, news.progress):
                    data += renderer.progress(choice, fields)
            data += renderer.delta(choice, choice.take(news))
            n_open -= news.ended
        return data if n_open else data + renderer.closing(choices)

    timing = call.ping_interval(body), call.settings.client_timeout, renderer.keep_alive
    stream: EventStream[Any] = (
        EventStream(call.http, _Rendered(call, request, render), b"".join, *timing)
        if choices[0].task.score_prompt
        else EventStream(call.http, request, render, *timing)
    )
    try:
        async with call.interruptible():
            await stream.follow(lambda: renderer.opening(choices))
    except ConnectionError:
        raise
    except Exception as cause:
        if not stream.has_begun:
            raise
        call.error = call.explain(cause)
        await stream.write(renderer.failure(call.error))
    finally:
        stream.close()
    return stream.response
