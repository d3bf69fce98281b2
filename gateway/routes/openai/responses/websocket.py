"""Responses over a WebSocket: `response.create` comes in, and the usual events go out."""

import asyncio
import time
from contextlib import closing, suppress
from functools import partial
from typing import Literal

from aiohttp import WSCloseCode, WSMsgType, web

from gateway.generation.errors import is_overflow
from gateway.generation.generate import start
from gateway.generation.run import Run
from gateway.generation.use import ModelUse
from gateway.http.access import check_access
from gateway.http.body import parse_json, run_json_work, validate
from gateway.http.errors import ApiError, invalid
from gateway.http.exchange import Access
from gateway.http.json_limits import JsonLimits
from gateway.http.sse import event
from gateway.routes.call import Call
from gateway.routes.clients import is_codex
from gateway.routes.detached import DetachedCall
from gateway.routes.errors import as_responses_error, rename_fields
from gateway.routes.openai.responses.build import make_bare_renderer, prepare_whole
from gateway.routes.openai.responses.envelope import Json
from gateway.routes.openai.responses.history import Unstored, WholeInput, complete_input
from gateway.routes.openai.responses.listing import stored_route
from gateway.routes.openai.responses.reply import ResponseRenderer, payloads_in
from gateway.routes.openai.responses.request import ResponsesBody
from gateway.routes.openai.responses.saving import as_stored, save_response, will_store
from gateway.routes.openai.responses.socket_memory import ReceivedBytes, SharedBudget
from protocol.model import Purpose

MESSAGE_BYTES = 16 * 2**20  # also of the history that a socket remembers
LIFE_SECONDS = 3600
_HEARTBEAT_SECONDS = 30
_histories = SharedBudget(key_limit=128 * 2**20, total_limit=256 * 2**20)
_messages = SharedBudget(key_limit=128 * 2**20, total_limit=256 * 2**20)


class CreateEvent(ResponsesBody):
    """A client's message."""

    type: Literal["response.create"]
    generate: bool = True


class _Session:
    """One socket. Each turn is checked, counted and logged as an HTTP request is."""

    def __init__(self, call: Call, socket: web.WebSocketResponse) -> None:
        self._call = call
        self._service = call.service
        self._socket = socket
        self._is_codex = is_codex(call.http)
        self._last: Unstored | None = None
        self._begun: ResponseRenderer | None = None  # of the turn whose events are being sent

    async def serve(self, transport: asyncio.Transport) -> None:
        """Answer messages until the socket closes, or until they take too much memory."""
        overflowed = asyncio.Event()
        received = ReceivedBytes(transport, _messages, self._call.caller.owner, overflowed.set)
        reading = asyncio.create_task(self._read_messages(received))
        watching = asyncio.create_task(overflowed.wait())
        try:
            await asyncio.wait([reading, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            reading.cancel()
            watching.cancel()
            await asyncio.wait([reading])
        if not reading.cancelled():
            reading.result()
            return
        await self._send_error(ApiError(429, "too many large messages are under way"))
        await self._socket.close(code=WSCloseCode.TRY_AGAIN_LATER)

    async def _read_messages(self, received: ReceivedBytes) -> None:
        """Read the socket while a task runs its turns, so that closing it cancels a turn."""
        messages: asyncio.Queue[bytes] = asyncio.Queue(1)
        turns = asyncio.create_task(self._serve_turns(messages, received))
        try:
            async for message in self._socket:
                if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
                    break
                await messages.put(message.data)
                del message  # an idle socket must not keep its last message
        finally:
            self._remember(None)
            turns.cancel()
            await asyncio.gather(turns, return_exceptions=True)

    async def _serve_turns(self, messages: asyncio.Queue[bytes], received: ReceivedBytes) -> None:
        ends_at = time.monotonic() + LIFE_SECONDS
        try:
            with suppress(TimeoutError):
                while True:
                    raw = await asyncio.wait_for(messages.get(), ends_at - time.monotonic())
                    await self._serve_turn(raw)
                    received.release(len(raw))
                    del raw
            problem = f"this connection is {LIFE_SECONDS // 60} minutes old; open another"
            await self._send_error(ApiError(400, problem), "websocket_connection_limit_reached")
            await self._socket.close()
        except ConnectionError:
            if transport := self._call.http.transport:
                transport.abort()

    async def _serve_turn(self, raw: bytes) -> None:
        self._begun = None
        self._service.n_working += 1
        try:
            await self._admit_turn(raw)
        except ConnectionError:
            raise
        except Exception as cause:
            await self._report(self._call.error_for_client(cause))
        finally:
            self._service.n_working -= 1

    async def _admit_turn(self, raw: bytes) -> None:
        service = self._service
        caller = check_access(self._call.http, Access.WORK, service.settings, service.keyring)
        if service.draining:
            raise ApiError(503, "the server is shutting down")
        offload = partial(run_json_work, caller.name, len(raw))
        json_limits = JsonLimits("the message")
        await offload(partial(json_limits.add, raw))
        n_bytes = 2 * len(raw) + json_limits.parsed_bytes
        try:
            await self._call.claim.grow(n_bytes)
            fields = await offload(lambda: parse_json(bytearray(raw)))
            body = await offload(partial(validate, CreateEvent, fields))
        finally:
            self._call.claim.release()

        async def answer(use: ModelUse) -> None:
            await use.claim.grow(n_bytes)
            try:
                await self._answer(body, fields, use)
            except ApiError as error:
                # Codex learns of a full context only from a response that fails.
                if self._is_codex and is_overflow(error) and not self._begun:
                    await self._begin(await make_bare_renderer(body, fields, use))
                raise

        last = self._last
        try:
            headers = self._call.http.headers
            turn = DetachedCall(service, caller, "/v1/responses", fields, len(raw), headers)
            await turn.run(body.model, Purpose.COMPLETION, answer)
        except ApiError:
            if last and last.id == body.previous_response_id:
                self._remember(None)
            raise

    async def _answer(self, body: CreateEvent, fields: Json, use: ModelUse) -> None:
        if body.background:
            raise invalid("background", "a WebSocket does not take it; use POST /v1/responses")
        store = self._service.store
        whole = await complete_input(store, body, fields, use, self._last)
        if body.generate:
            generation, renderer = await prepare_whole(
                store, whole, fields, use, for_codex=self._is_codex
            )
            with rename_fields(renderer.field_names):
                run = await start(use, body, generation)
            with closing(run):
                await self._send_output(run, renderer)
                last_events = renderer.closing(run.choices)
        else:
            renderer = await make_bare_renderer(whole.body, fields, use)
            renderer.envelope["store"] = await will_store(store, body)
            if renderer.envelope["store"]:
                await save_response(store, whole, use, renderer, [])
            await self._begin(renderer)
            last_events = renderer.closing([])
        assert renderer.ended
        self._remember(await use.offload(partial(_as_unstored, whole, renderer.ended)))
        await self._send(last_events)

    def _remember(self, last: Unstored | None) -> None:
        """Replace the response that this socket remembers. One over a limit is not remembered."""
        owner = self._call.caller.owner
        if self._last:
            _histories.held[owner] -= self._last.n_bytes
            self._last = None
        if last and last.n_bytes <= min(MESSAGE_BYTES, _histories.room_for(owner)):
            _histories.held[owner] += last.n_bytes
            self._last = last

    async def _send_output(self, run: Run, renderer: ResponseRenderer) -> None:
        loop = asyncio.get_running_loop()
        interval = self._service.settings.ping_interval
        while not run.finished:
            timer = loop.call_later(interval, run.wake) if interval > 0 else None
            try:
                deltas = await run.read()
            finally:
                if timer:
                    timer.cancel()
            if not self._begun:
                await self._begin(renderer)
            events = b"".join(renderer.delta(run.choices[0], delta) for delta in deltas)
            await self._send(events if deltas else renderer.keep_alive())

    async def _begin(self, renderer: ResponseRenderer) -> None:
        self._begun = renderer
        renderer.sends_error_event = False  # a client would take a second end for the next turn's
        await self._send(renderer.opening([]))

    async def _report(self, error: ApiError) -> None:
        """End a turn with an error, and close a socket on which no other turn could succeed."""
        if self._begun:
            await self._send(self._begun.failure(error))
        else:
            await self._send_error(error)
        if error.status == 401:
            await self._socket.close(code=WSCloseCode.POLICY_VIOLATION)
        elif self._service.draining:
            await self._socket.close(code=WSCloseCode.SERVICE_RESTART)

    async def _send_error(self, error: ApiError, code: str = "") -> None:
        details = as_responses_error(error)["error"]
        details["code"] = code or details["code"] or details["type"]
        notice = {"type": "error", "status": error.status, "error": details}
        await self._send(event(notice))

    async def _send(self, events: bytes) -> None:
        """Send each event as a message. A client that has stopped reading counts as gone."""
        try:
            async with asyncio.timeout(self._service.settings.client_timeout):
                for payload in payloads_in(events):
                    await self._socket.send_frame(payload, WSMsgType.TEXT)
        except TimeoutError:
            raise ConnectionResetError from None


def _as_unstored(whole: WholeInput, response: Json) -> Unstored | None:
    """Return what the next turn needs of a response, unless the store has it."""
    if response["store"] or response["status"] == "failed":
        return None
    items = [item.data for item in as_stored([*whole.items, *response["output"]])]
    return Unstored(response["id"], items)


async def open_websocket(call: Call) -> web.StreamResponse:
    """Open a WebSocket, which takes response.create messages."""
    socket = web.WebSocketResponse(
        heartbeat=_HEARTBEAT_SECONDS, compress=False, max_msg_size=MESSAGE_BYTES, decode_text=False
    )
    if not socket.can_prepare(call.http):
        raise ApiError(400, "a GET of this route opens a WebSocket; to make a response, use POST")
    if call.service.draining:
        raise ApiError(503, "the server is shutting down")
    await socket.prepare(call.http)
    if transport := call.http.transport:
        await _Session(call, socket).serve(transport)
    await socket.close()
    return socket


ROUTES = (stored_route("GET", "/responses", open_websocket),)
