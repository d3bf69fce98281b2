"""A generation's choices in a dialect, as one reply or as a stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from aiohttp import web

from gateway.generation.body import GenerationBody
from gateway.generation.choices import Choice, Delta
from gateway.generation.generate import Generation, start
from gateway.generation.run import Run
from gateway.http.body import json_work
from gateway.http.errors import ApiError
from gateway.http.exchange import reply
from gateway.http.sse import KEEP_ALIVE, EventStream, event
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
    """Start a run, and answer with it. A client that leaves closes the run, and so cancels it."""
    await renderer.prepare(call, generation)
    with closing(await start(call.use, body, generation)) as run:
        if body.stream:
            return await _stream(call, body, run, renderer)
        await run.wait()
        n_bytes = sum(map(_n_bytes, run.choices))
        return await sized_reply(call, n_bytes, lambda: renderer.whole(run.choices))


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

    def __init__(self, call: Call, run: Run, render: Callable[[list[Delta]], bytes]) -> None:
        self._caller = call.caller.name
        self._run = run
        self._render = render

    @property
    def finished(self) -> bool:
        return self._run.finished

    async def read(self) -> list[bytes]:
        deltas = await self._run.read()
        n_scores = sum(len(delta.output.prompt_scores) for delta in deltas)
        n_bytes = MAX_PROBS * _ENTRY_BYTES * n_scores
        return [await json_work(self._caller, n_bytes, lambda: self._render(deltas))]

    def take(self) -> list[bytes]:
        return [self._render(self._run.take())]

    def wake(self) -> None:
        self._run.wake()


async def _stream(
    call: Call, body: GenerationBody, run: Run, renderer: Renderer
) -> web.StreamResponse:
    choices = run.choices
    n_open = len(choices)
    prefills = ProgressReports(timed=body.timings_per_token)

    def render(deltas: list[Delta]) -> bytes:
        nonlocal n_open
        data = b""
        for delta in deltas:
            output = delta.output
            choice = choices[output.job.index]
            if output.progress and body.return_progress:
                for fields in prefills.of(choice, output.progress):
                    data += renderer.progress(choice, fields)
            data += renderer.delta(choice, delta)
            if output.ended:
                n_open -= 1
        return data if n_open else data + renderer.closing(choices)

    timing = call.ping_interval(body), call.settings.client_timeout, renderer.keep_alive
    stream: EventStream[Any] = (
        EventStream(call.http, _Rendered(call, run, render), b"".join, *timing)
        if choices[0].task.score_prompt
        else EventStream(call.http, run, render, *timing)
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
