"""/v1/responses, and the route that counts its prompt."""

from functools import partial

from aiohttp import web

from gateway.generation.errors import is_overflow
from gateway.generation.params import ParamFields
from gateway.http.errors import ApiError, without_tracebacks
from gateway.http.exchange import Route, reply
from gateway.routes.call import Call
from gateway.routes.clients import is_codex
from gateway.routes.counting import count_input_tokens
from gateway.routes.errors import as_responses_error, rename_fields
from gateway.routes.openai.responses import compaction, websocket
from gateway.routes.openai.responses.background import respond_in_background
from gateway.routes.openai.responses.build import (
    make_bare_renderer,
    prepare_response,
    read_and_shorten,
)
from gateway.routes.openai.responses.history import complete_input
from gateway.routes.openai.responses.reply import ResponseRenderer
from gateway.routes.openai.responses.request import ResponsesBody
from gateway.routes.respond import respond
from gateway.routes.resumable import run_resumable
from protocol.model import Purpose


async def responses(call: Call) -> web.StreamResponse:
    """The assistant's next items, in OpenAI's Responses dialect."""
    body = await call.body(ResponsesBody)
    if body.background:
        return await respond_in_background(call, body)
    return await run_resumable(call, body, partial(_answer, call, body), as_responses_error)


async def _answer(call: Call, body: ResponsesBody) -> web.StreamResponse:
    await call.admit(body, Purpose.COMPLETION)
    for_codex = body.stream and is_codex(call.http)
    try:
        generation, renderer = await prepare_response(
            call.service.store, body, call.data, call.use, for_codex=for_codex
        )
        return await respond(call, body, generation, renderer)
    except ApiError as error:
        if not (for_codex and is_overflow(error)):
            raise
        return await _refuse_in_stream(call, body, error)


async def _refuse_in_stream(call: Call, body: ResponsesBody, error: ApiError) -> web.Response:
    """Tell Codex that its prompt does not fit, with status 200 and a stream that fails."""
    call.error = without_tracebacks(error)
    renderer = await make_bare_renderer(body, call.data, call.use)
    events = renderer.opening([]) + renderer.failure(error)
    return web.Response(body=events, content_type="text/event-stream")


async def input_tokens(call: Call) -> web.Response:
    """How many tokens the prompt of a Responses request has."""
    body = await call.body(ResponsesBody)
    await call.load_model(body.model, Purpose.COMPLETION)
    use = call.use
    body = (await complete_input(call.service.store, body, call.data, use)).body
    with rename_fields(ResponseRenderer.field_names):
        toolbox = await use.offload(body.toolbox)
        conversation = await read_and_shorten(body, toolbox, use)
        n_tokens = await count_input_tokens(conversation, body, body.param_fields(call.data), use)
    return reply({"object": "response.input_tokens", "input_tokens": n_tokens})


ROUTES = (
    Route(
        "POST",
        ("/v1/responses", "/responses"),
        responses,
        (ResponsesBody, ParamFields),
        error_shape=as_responses_error,
    ),
    Route(
        "POST",
        ("/v1/responses/input_tokens", "/responses/input_tokens"),
        input_tokens,
        (ResponsesBody,),
        error_shape=as_responses_error,
    ),
    *compaction.ROUTES,
    *websocket.ROUTES,
)
