"""Lets a stream with the header X-Conversation-Id outlive its connection.

The request's handler goes on when its client leaves. So limits, usage, the log line, a revoked key
and a drain all treat it as any other request. One task writes its events to a `ReplayBuffer`, and
another sends that buffer to the client, just as GET /v1/stream does for a client that comes back.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiohttp import web

from gateway.generation.body import GenerationBody
from gateway.http import limits
from gateway.http.errors import ApiError, invalid
from gateway.http.replay import ReplayReader
from gateway.http.sse import REPLAY_BUFFER, event, make_response
from gateway.http.stream_registry import STREAMS, ResumableStream
from gateway.routes.call import Call

_HEADER = "X-Conversation-Id"

Answer = Callable[[], Awaitable[web.StreamResponse]]
ErrorShape = Callable[[ApiError], Any]


async def run_resumable(
    call: Call, body: GenerationBody, answer: Answer, error_shape: ErrorShape = ApiError.as_openai
) -> web.StreamResponse:
    """Run `answer`, which is all of a handler after it has read the body.

    If the request is a stream with a conversation id, a disconnect does not cancel it.
    `error_shape` is the route's.
    """
    conversation_id = _read_conversation_id(call.http) if body.stream else ""
    if not conversation_id:
        return await answer()
    registry = call.http.app[STREAMS]
    stream = registry.open(call.caller.owner, conversation_id, call.interrupt)
    call.http[REPLAY_BUFFER] = stream.buffer
    response = make_response()
    reader = ReplayReader(call.http, response, stream.buffer, 0)
    sending = asyncio.create_task(reader.send(call.settings.client_timeout))
    recording = asyncio.create_task(_record(call, stream, answer, error_shape))
    recording.add_done_callback(lambda _: registry.finish(stream))
    try:
        await _wait_past_disconnect(call.http, recording, sending)
    finally:
        stream.interrupt = None
        stream.request_ended.set()
        await _cancel(recording, sending)
        if not stream.buffer.end:
            registry.remove(stream)
    if refusal := recording.result():
        raise refusal
    with suppress(ConnectionError):  # the client may have left before the first event
        await response.prepare(call.http)
    return response


def _read_conversation_id(http: web.Request) -> str:
    raw = http.headers.get(_HEADER, "").strip().encode(errors="surrogateescape")
    if len(raw) > limits.CONVERSATION_ID_BYTES:
        raise invalid(_HEADER, f"it is over the limit of {limits.CONVERSATION_ID_BYTES} bytes")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")  # as browsers write a header


async def _record(
    call: Call, stream: ResumableStream, answer: Answer, error_shape: ErrorShape
) -> ApiError | None:
    """Write the answer to the stream's buffer. Return an error that can still be an HTTP status."""
    try:
        async with call.interruptible():
            response = await answer()
    except Exception as cause:
        error = call.error_for_client(cause)
        if call.http.transport and not stream.buffer.end:
            return error
        call.error = error
        stream.buffer.append(event(error_shape(error), "error"))
        return None
    if isinstance(response, web.Response) and isinstance(response.body, bytes):
        stream.buffer.append(response.body)  # all of its events at once
    return None


async def _wait_past_disconnect(
    http: web.Request, recording: asyncio.Task[Any], sending: asyncio.Task[None]
) -> None:
    """Wait for both tasks. aiohttp cancels a handler when its client leaves: ignore that once."""
    try:
        await asyncio.wait([recording, sending])
    except asyncio.CancelledError:
        handler = asyncio.current_task()
        assert handler
        if http.transport or handler.cancelling() > 1:
            raise
        handler.uncancel()
        sending.cancel()
        await asyncio.wait([recording, sending])


async def _cancel(*tasks: asyncio.Task[Any]) -> None:
    """Cancel the tasks that have not ended, and wait until they have."""
    running = [task for task in tasks if not task.done()]
    for task in running:
        task.cancel()
    if running:
        await asyncio.wait(running)
