"""Background responses, which outlive their connection and their node: starting and cancelling."""

import asyncio
from contextlib import ExitStack
from functools import partial

import orjson
from aiohttp import web
from sqlalchemy import Connection

from gateway.generation.generate import start
from gateway.generation.use import ModelUse
from gateway.http.body_memory import Claim
from gateway.http.errors import ApiError, invalid
from gateway.routes.call import Call, Service, count_computed
from gateway.routes.errors import rename_fields
from gateway.routes.openai.responses.build import build_response
from gateway.routes.openai.responses.ending import end_early
from gateway.routes.openai.responses.following import stream_stored_events
from gateway.routes.openai.responses.held import HeldResponse
from gateway.routes.openai.responses.history import WholeInput, complete_input
from gateway.routes.openai.responses.listing import stored_route
from gateway.routes.openai.responses.node import node_of
from gateway.routes.openai.responses.request import ResponsesBody
from gateway.routes.openai.responses.saving import as_stored, take_snapshot
from gateway.store import background, responses
from gateway.store.background import Hold, Step
from gateway.store.errors import StoreError
from protocol.model import Purpose

_RESOLVED_FIELDS = ("previous_response_id", "conversation")


class _MeteredRun:
    """Takes a request's place in its caller's quota, for as long as the request's run goes on."""

    def __init__(self, use: ModelUse) -> None:
        self.caller = use.caller
        self.task: asyncio.Task[None] | None = None
        self._use = use

    @property
    def n_computed(self) -> int:
        return count_computed(self._use, ended=bool(self.task and self.task.done()))

    def interrupt(self, error: ApiError) -> None:
        if self.task:
            self.task.cancel()


async def respond_in_background(call: Call, body: ResponsesBody) -> web.StreamResponse:
    """Start a run that no connection owns. A fault in the request is still an HTTP status."""
    if body.store is False:
        raise invalid("store", "a background response must be stored")
    service = call.service
    store = service.store
    await store.check()  # so that nothing is loaded or generated in vain
    await call.admit(body, Purpose.COMPLETION)
    use = call.use
    whole = await complete_input(store, body, call.data, use)
    generation, renderer = await build_response(whole.body, call.data, use)
    queued = await use.offload(partial(take_snapshot, renderer.envelope))
    given = await use.offload(partial(as_stored, whole.own_items))
    request = await use.offload(partial(_as_whole_request, call, whole))
    events = await use.offload(partial(renderer.opening, []))
    first = Step(0, renderer.next_sequence, events)
    hold = Hold(queued.id, 0)
    with rename_fields(renderer.field_names):
        run = await start(use, body, generation)
    is_added = asyncio.get_running_loop().create_future()

    def add(connection: Connection) -> None:
        responses.add(connection, use.caller.owner, queued, whole.origin, given)
        background.add(connection, hold, store.node_id, use.served.name, request, first)

    async def generate(held: HeldResponse) -> None:
        try:
            await store.write_in_time(add)
        except StoreError as error:
            is_added.set_result(error)
            return
        held.note_stored([first])
        is_added.set_result(None)
        with call.continuing(), held.counting(use):
            await held.follow(run, renderer, use.served)

    with ExitStack() as resources:
        resources.callback(run.close)
        metered = _take_over_limits(call, resources)
        metered.task = node_of(service).start(hold, generate)
        owned = resources.pop_all()
        metered.task.add_done_callback(lambda _: owned.close())

    await asyncio.wait([is_added, metered.task], return_when=asyncio.FIRST_COMPLETED)
    if not is_added.done():
        raise ApiError(503, "the response was stopped before it was stored")
    if error := is_added.result():
        raise error
    if body.stream:
        return await stream_stored_events(call, hold.id, 0, call.ping_interval(body), is_own=True)
    return web.Response(body=queued.body, content_type="application/json")


def _as_whole_request(call: Call, whole: WholeInput) -> bytes:
    """Return the request with its history in its input, so that resuming it needs nothing else."""
    fields = {name: value for name, value in call.data.items() if name not in _RESOLVED_FIELDS}
    return orjson.dumps(fields | {"input": whole.items})


def _take_over_limits(call: Call, resources: ExitStack) -> _MeteredRun:
    """Move a call's place in its quota, and its body's memory, to what outlives the call."""
    resources.callback(call.claim.release)
    call.claim = Claim(call.service.body_memory, call.caller.name)
    metered = _MeteredRun(call.use)
    quota = call.service.quotas[call.caller.name]
    quota.release(call)
    quota.admit(metered)
    resources.callback(quota.release, metered)
    return metered


async def cancel_response(call: Call) -> web.Response:
    """Cancel a background response. One that has ended stays as it is."""
    id = call.http.match_info["id"]
    owner = call.caller.owner

    def cancel(connection: Connection) -> bytes:
        responses.read_status(connection, id, owner)
        if epochs := background.read_epochs(connection, [id], lock=True):
            end_early(connection, Hold(id, epochs[id]), None)
        elif not background.has_steps(connection, id):
            raise ApiError(400, "only a response with background: true can be cancelled")
        return responses.read_body(connection, id, owner)

    body = await call.service.store.write(cancel)
    node_of(call.service).stop_ended(id)
    return web.Response(body=body, content_type="application/json")


async def continue_responses(service: Service) -> None:
    """Write this node's background responses, and take over dead nodes', until cancelled."""
    await node_of(service).run()


ROUTES = (stored_route("POST", "/responses/{id}/cancel", cancel_response),)
