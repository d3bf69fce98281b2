"""Streams a background response's events to a reader, who sees only what is stored."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from sqlalchemy import Connection

from gateway.http.access import check_access
from gateway.http.errors import invalid
from gateway.http.exchange import Access
from gateway.http.sse import EventStream, event
from gateway.routes.call import Call
from gateway.routes.errors import as_responses_error
from gateway.routes.openai.responses.held import HeldResponse
from gateway.routes.openai.responses.node import node_of
from gateway.store import background, responses
from gateway.store.background import Step
from gateway.store.errors import StoreError

_POLL_SECONDS = 0.2  # while another node, or none, holds the response
_STEPS_A_QUERY = 256


class _StepReader:
    """The `Mailbox` of one reader. It asks the store only for what this node does not have."""

    is_ending = True  # nothing is written without the reader
    on_output: Callable[[], object] | None = None

    def __init__(self, call: Call, id: str, sequence: int, *, is_own: bool) -> None:
        self.finished = False
        self.changed = asyncio.Event()
        self.next_sequence = sequence
        self._call = call
        self._node = node_of(call.service)
        self._id = id
        self._next_step = 0
        self._is_found = is_own
        self._held: HeldResponse | None = None
        self._is_behind = True

    async def read(self) -> list[bytes]:
        if not self._is_behind:
            timeout = None if self._node.find_held(self._id) else _POLL_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), timeout)
        self.changed.clear()
        self._is_behind = False
        self._check_key()
        steps = self._find_recent_steps()
        if steps is None:
            steps = await self._query_steps()
        return [self._take_events(step) for step in steps]

    def take(self) -> list[bytes]:
        return []

    def wake(self) -> None:
        self.changed.set()

    def _check_key(self) -> None:
        """Raise a 401 if the reader's key has been revoked."""
        call = self._call
        keyring = call.service.keyring
        if keyring.needs_key and call.caller.digest not in keyring.callers:
            check_access(call.http, Access.READ, call.settings, keyring)

    def _find_recent_steps(self) -> list[Step] | None:
        if not (self._held and self._held.last_step):  # else it has all steps up to the end
            self._held = self._node.find_held(self._id)
        held = self._held
        if not (self._is_found and held and held.recent):
            return None
        first = held.recent[0]
        if first.number > self._next_step and first.next_sequence > self.next_sequence:
            return None
        self.finished = held.last_step is not None
        return [step for step in held.recent if step.number >= self._next_step]

    async def _query_steps(self) -> list[Step]:
        def read(connection: Connection) -> tuple[str, list[Step]]:
            # The status comes first, so that no step can be added between the last one and the end.
            status = responses.read_status(connection, self._id, self._call.caller.owner)
            if not (self._is_found or background.has_steps(connection, self._id)):
                raise invalid("stream", "only a response with background: true keeps its events")
            start = self._next_step, self.next_sequence
            steps = background.read_steps(connection, self._id, *start, _STEPS_A_QUERY)
            if not steps:  # a deletion between the two queries must not look like the end
                responses.read_status(connection, self._id, self._call.caller.owner)
            return status, steps

        try:
            status, steps = await self._call.service.store.read(read)
        except StoreError:
            if not self._is_found:
                raise
            return []
        self._is_found = True
        self._is_behind = len(steps) == _STEPS_A_QUERY
        self.finished = status not in responses.UNFINISHED and not self._is_behind
        return steps

    def _take_events(self, step: Step) -> bytes:
        """Return those of a step's events that the reader has not had."""
        self._next_step = step.number + 1
        n_new = step.next_sequence - self.next_sequence
        if n_new <= 0:
            return b""
        self.next_sequence = step.next_sequence
        *events, _ = step.events.split(b"\n\n")
        return b"\n\n".join(events[-n_new:]) + b"\n\n"


async def stream_stored_events(
    call: Call, id: str, sequence: int, ping_interval: float, *, is_own: bool = False
) -> web.StreamResponse:
    """Send a response's events from a sequence number on. A reader that leaves stops nothing.

    `is_own` says that this call has made the response.
    """
    reader = _StepReader(call, id, sequence, is_own=is_own)
    stream = EventStream(call.http, reader, b"".join, ping_interval, call.settings.client_timeout)
    try:
        with node_of(call.service).watch(id, reader.changed):
            await stream.follow(lambda: b"")
    except ConnectionError:
        raise
    except Exception as cause:
        if not stream.has_begun:
            raise
        call.error = call.error_for_client(cause)
        notice = {"type": "error", "sequence_number": reader.next_sequence}
        await stream.write(event(notice | as_responses_error(call.error), "error"))
    finally:
        stream.close()
    return stream.response
