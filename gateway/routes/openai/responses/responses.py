"""/v1/responses, and the route that counts its prompt."""

from typing import Any

from aiohttp import web

from gateway.chat.conversation import Conversation
from gateway.generation.conversation import chat_generation
from gateway.generation.errors import is_overflow
from gateway.generation.generate import Generation
from gateway.generation.params import ParamFields, read_params
from gateway.generation.shortening import shorten_conversation
from gateway.generation.use import ModelUse
from gateway.http.errors import ApiError
from gateway.http.exchange import Route, reply
from gateway.routes.call import Call
from gateway.routes.clients import is_codex
from gateway.routes.counting import count_input_tokens
from gateway.routes.errors import as_responses_error, rename_fields
from gateway.routes.openai.responses.codex import CodexRenderer
from gateway.routes.openai.responses.reply import ResponseRenderer
from gateway.routes.openai.responses.request import ResponsesBody, read_conversation
from gateway.routes.openai.responses.tools import Toolbox
from gateway.routes.respond import respond
from protocol.model import Purpose


async def _read_and_shorten(body: ResponsesBody, toolbox: Toolbox, use: ModelUse) -> Conversation:
    whole = await use.offload(lambda: read_conversation(body, toolbox, use.served, use.media))
    if body.truncation == "auto":
        return await shorten_conversation(whole, body.max_output_tokens or -1, use)
    return whole


def _param_fields(body: ResponsesBody, fields: dict[str, Any]) -> dict[str, Any]:
    if body.max_output_tokens is None:
        return fields
    return fields | {"n_predict": body.max_output_tokens}


async def build_response(
    body: ResponsesBody, fields: dict[str, Any], use: ModelUse, *, for_codex: bool = False
) -> tuple[Generation, ResponseRenderer]:
    """Return what to generate for a Responses request, and how to write its reply."""
    with rename_fields(ResponseRenderer.field_names):
        toolbox = await use.offload(body.toolbox)
        params = await read_params(_param_fields(body, fields), use)
        conversation = await _read_and_shorten(body, toolbox, use)
        generation = await chat_generation(conversation, params, use)
    kind = CodexRenderer if for_codex else ResponseRenderer
    return generation, kind(fields, toolbox, params, use.served.name, timed=body.timings_per_token)


async def responses(call: Call) -> web.StreamResponse:
    """The assistant's next items, in OpenAI's Responses dialect. Nothing is stored."""
    body = await call.body(ResponsesBody)
    await call.admit(body, Purpose.COMPLETION)
    for_codex = body.stream and is_codex(call.http)
    try:
        generation, renderer = await build_response(body, call.data, call.use, for_codex=for_codex)
        return await respond(call, body, generation, renderer)
    except ApiError as error:
        if not (for_codex and is_overflow(error)):
            raise
        return await _refuse_in_stream(call, body, error)


async def _refuse_in_stream(call: Call, body: ResponsesBody, error: ApiError) -> web.Response:
    """Tell Codex that its prompt does not fit, with status 200 and a stream that fails."""
    call.error = error.with_traceback(None)
    params = await read_params(_param_fields(body, call.data), call.use)
    renderer = CodexRenderer(call.data, Toolbox([]), params, call.use.served.name)
    return web.Response(body=renderer.refusal(error), content_type="text/event-stream")


async def input_tokens(call: Call) -> web.Response:
    """How many tokens the prompt of a Responses request has."""
    body = await call.body(ResponsesBody)
    await call.load_model(body.model, Purpose.COMPLETION)
    with rename_fields(ResponseRenderer.field_names):
        toolbox = await call.run_body_work(body.toolbox)
        conversation = await _read_and_shorten(body, toolbox, call.use)
        fields = _param_fields(body, call.data)
        n_tokens = await count_input_tokens(conversation, body, fields, call.use)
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
)
