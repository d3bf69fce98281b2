"""/v1/stream and /v1/streams/lookup: resume, stop and find streams that have a conversation id."""

from itertools import accumulate
from typing import Any

from aiohttp import web
from pydantic import Field

from gateway.http import limits
from gateway.http.body import Body
from gateway.http.errors import ApiError, invalid
from gateway.http.exchange import Access, Route, reply
from gateway.http.replay import ReplayBuffer, ReplayReader
from gateway.http.sse import make_response
from gateway.http.stream_registry import STREAMS, ResumableStream
from gateway.routes.call import Call

_MODEL_SEPARATOR = "::"  # llama-server's page adds a model's name to an id after this
_MAX_DIGITS = 19


class LookupBody(Body):
    """The body of /v1/streams/lookup."""

    conversation_ids: list[str] = Field(default_factory=list, max_length=limits.INPUTS)


def _find_stream(call: Call) -> ResumableStream | None:
    conversation_id = call.http.query.get("conv_id", "").strip()
    if not conversation_id:
        raise invalid("conv_id", "it is missing; give the X-Conversation-Id of the stream")
    return call.http.app[STREAMS].find(call.caller.owner, conversation_id)


def _not_found() -> ApiError:
    problem = "this key has no stream with this conv_id on this server, or it has expired"
    return ApiError(404, problem, "conv_id")


def _read_offset(call: Call, buffer: ReplayBuffer) -> int:
    text = call.http.query.get("from", "").strip() or "0"
    if not text.isdecimal() or len(text) > _MAX_DIGITS:
        raise invalid("from", f"{text[:40]!a} is not a number of bytes")
    offset = int(text)
    if offset < buffer.start:
        problem = f"the bytes before {buffer.start} are no longer kept; send the request again"
        raise invalid("from", problem)
    if offset > buffer.end:
        raise invalid("from", f"{offset} is past the stream's {buffer.end} bytes")
    return offset


async def resume_stream(call: Call) -> web.StreamResponse:
    """The stream whose X-Conversation-Id is `conv_id`, from the byte offset `from` to its end."""
    stream = _find_stream(call)
    if stream is None:
        raise _not_found()
    offset = _read_offset(call, stream.buffer)
    response = make_response()
    if call.http.method == "HEAD":
        return response
    reader = ReplayReader(call.http, response, stream.buffer, offset)
    call.service.n_working += 1  # a drain lets a client resume, and also waits for it
    try:
        await reader.send(call.settings.client_timeout)
    finally:
        call.service.n_working -= 1
    if not response.prepared:  # its request was refused
        raise _not_found()
    return response


async def stop_stream(call: Call) -> web.Response:
    """Stop the stream whose X-Conversation-Id is `conv_id`, if there is one, and forget it."""
    if stream := _find_stream(call):
        call.http.app[STREAMS].stop(stream, "its client deleted it")
        await stream.request_ended.wait()  # so that the key's limits allow its next request
    return web.Response(status=204)


async def look_up_streams(call: Call) -> web.Response:
    """The state of the key's streams that have these conversation ids."""
    wanted = set((await call.body(LookupBody)).conversation_ids)
    streams = call.http.app[STREAMS].streams_of(call.caller.owner)
    return reply([_stream_json(stream) for stream in streams if _matches(stream, wanted)])


def _matches(stream: ResumableStream, wanted: set[str]) -> bool:
    """Return whether its id is wanted, either whole or up to a `::`."""
    parts = stream.conversation_id.split(_MODEL_SEPARATOR)
    prefixes = accumulate(parts, lambda prefix, part: prefix + _MODEL_SEPARATOR + part)
    return not wanted.isdisjoint(prefixes)


def _stream_json(stream: ResumableStream) -> dict[str, Any]:
    return {
        "conversation_id": stream.conversation_id,
        "is_done": stream.buffer.is_finished,
        "total_bytes": stream.buffer.end,
        "started_at": stream.started_at,
        "completed_at": stream.completed_at or 0,
    }


# None of these starts work, so they answer during a drain, and when the key is at its limits.
ROUTES = (
    Route("GET", ("/v1/stream",), resume_stream, access=Access.READ),
    Route("DELETE", ("/v1/stream",), stop_stream, access=Access.READ),
    Route("POST", ("/v1/streams/lookup",), look_up_streams, (LookupBody,), access=Access.READ),
)
