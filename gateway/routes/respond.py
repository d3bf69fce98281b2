"""Runs a generation for an HTTP call, and sends its reply whole or as a stream."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any, TypeVar

from aiohttp import web

from gateway.generation.body import GenerationBody
from gateway.generation.choices import Choice, Delta
from gateway.generation.generate import Generation, start
from gateway.generation.run import Run
from gateway.generation.use import ModelUse
from gateway.http.body import run_json_work
from gateway.http.errors import ApiError
from gateway.http.exchange import reply
from gateway.http.sse import EventStream
from gateway.routes.call import Call
from gateway.routes.errors import rename_fields
from gateway.routes.progress import ProgressReports
from gateway.routes.renderer import Renderer
from gateway.routes.resumable import ErrorShape, run_resumable
from protocol.model import Purpose
from protocol.params import MAX_PROBS

_ENTRY_BYTES = 64  # of a score or a bias, as JSON

B = TypeVar("B", bound=GenerationBody)


async def admit_and_respond(
    call: Call,
    body: B,
    build: Callable[[B, dict[str, Any], ModelUse], Awaitable[tuple[Generation, Renderer]]],
    error_shape: ErrorShape = ApiError.as_openai,
) -> web.StreamResponse:
    """Admit a request, build its generation, and answer with that. Its stream may be resumable."""

    async def answer() -> web.StreamResponse:
        await call.admit(body, Purpose.COMPLETION)
        generation, renderer = await build(body, call.data, call.use)
        return await respond(call, body, generation, renderer)

    return await run_resumable(call, body, answer, error_shape)


async def respond(
    call: Call, body: GenerationBody, generation: Generation, renderer: Renderer
) -> web.StreamResponse:
    """Start a run, and answer with it. A handler that is cancelled closes the run."""
    await renderer.prepare(call.use, generation)
    with rename_fields(renderer.field_names):
        run = await start(call.use, body, generation)
    with closing(run):
        if body.stream:
            return await _stream(call, body, run, renderer)
        await run.wait()
        n_bytes = sum(map(_estimate_bytes, run.choices))
        return await sized_reply(call, n_bytes, lambda: renderer.whole(run.choices))


async def sized_reply(call: Call, n_bytes: int, make_content: Callable[[], Any]) -> web.Response:
    """Write a reply of about `n_bytes`, in a thread if they are many. A string is sent as text."""

    def write() -> web.Response:
        content = make_content()
        return web.Response(text=content) if isinstance(content, str) else reply(content)

    return await run_json_work(call.caller.name, n_bytes, write)


def _estimate_bytes(choice: Choice) -> int:
    params = choice.task.params
    n_scored = len(choice.scores) + len(choice.prompt_scores)
    return _ENTRY_BYTES * (16 + len(params.logit_bias) + n_scored * (params.n_probs + 1))


class _ThreadedMailbox:
    """A run's mailbox that renders in a thread, for a stream that has its prompt's scores."""

    is_ending = True  # nothing is written without the reader
    on_output: Callable[[], object] | None = None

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
        return [await run_json_work(self._caller, n_bytes, lambda: self._render(deltas))]

    def take(self) -> list[bytes]:
        return [self._render(self._run.take())]

    def wake(self) -> None:
        self._run.wake()


async def _stream(
    call: Call, body: GenerationBody, run: Run, renderer: Renderer
) -> web.StreamResponse:
    choices = run.choices
    n_open = len(choices)
    reports = ProgressReports(timed=body.timings_per_token)

    def render(deltas: list[Delta]) -> bytes:
        nonlocal n_open
        data = b""
        for delta in deltas:
            output = delta.output
            choice = choices[output.job.index]
            if output.progress and body.return_progress:
                for fields in reports.fields_for(choice, output.progress):
                    data += renderer.progress(choice, fields)
            data += renderer.delta(choice, delta)
            if output.ended:
                n_open -= 1
        return data if n_open else data + renderer.closing(choices)

    timing = call.ping_interval(body), call.settings.client_timeout, renderer.keep_alive
    stream: EventStream[Any]
    if choices[0].task.score_prompt:
        stream = EventStream(call.http, _ThreadedMailbox(call, run, render), b"".join, *timing)
    else:
        stream = EventStream(call.http, run, render, *timing)
    try:
        async with call.interruptible():
            await stream.follow(lambda: renderer.opening(choices))
    except ConnectionError:
        raise
    except Exception as cause:
        if not stream.has_begun:
            raise
        call.error = call.error_for_client(cause)
        await stream.write(renderer.failure(call.error))
    finally:
        stream.close()
    return stream.response
