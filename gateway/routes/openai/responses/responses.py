"""/v1/responses, and the route that counts its prompt."""

from typing import Any

from aiohttp import web

from gateway.chat.conversation import Conversation
from gateway.generation.conversation import chat_generation
from gateway.generation.errors import is_overflow
from gateway.generation.params import ParamFields, read_params
from gateway.generation.shortening import shortened
from gateway.http.errors import ApiError
from gateway.http.exchange import Route, reply
from gateway.routes.call import Call
from gateway.routes.clients import is_codex
from gateway.routes.counting import counted
from gateway.routes.errors import as_responses_error, fields_renamed
from gateway.routes.openai.responses.codex import CodexRenderer
from gateway.routes.openai.responses.reply import ResponseRenderer
from gateway.routes.openai.responses.request import ResponsesBody, read_conversation
from gateway.routes.openai.responses.tools import Toolbox
from gateway.routes.rendering import generate
from protocol.model import Purpose

_OWN_NAMES = {
    "messages": "input",
    "n_predict": "max_output_tokens",
}


async def _conversation(call: Call, body: ResponsesBody, toolbox: Toolbox) -> Conversation:
    whole = await call.digest(
        lambda: read_conversation(body, toolbox, call.use.served, call.use.media)
    )
    if body.truncation == "auto":
        return await shortened(whole, body.max_output_tokens or -1, call.use)
    return whole


def _param_fields(call: Call, body: ResponsesBody) -> dict[str, Any]:
    limit = {} if body.max_output_tokens is None else {"n_predict": body.max_output_tokens}
    return {**call.data, **limit}


async def responses(call: Call) -> web.StreamResponse:
    """The assistant's next items, in OpenAI's Responses dialect. Nothing is stored."""
    body = await call.body(ResponsesBody)
    served = await call.admit(body, Purpose.COMPLETION)
    with fields_renamed(_OWN_NAMES):
        toolbox = await call.digest(body.toolbox)
        params = await read_params(_param_fields(call, body), call.use)
    kind = CodexRenderer if body.stream and is_codex(call.http) else ResponseRenderer
    renderer = kind(call.data, toolbox, params, served.name, timed=body.timings_per_token)
    try:
        with fields_renamed(_OWN_NAMES):
            conversation = await _conversation(call, body, toolbox)
            generation = await chat_generation(conversation, params, call.use)
            return await generate(call, body, generation, renderer)
    except ApiError as error:
        if not (is_overflow(error) and isinstance(renderer, CodexRenderer)):
            raise
        call.error = error.with_traceback(None)
        return renderer.refusal(error)


async def input_tokens(call: Call) -> web.Response:
    """How many tokens the prompt of a Responses request has."""
    body = await call.body(ResponsesBody)
    await call.model(body.model, Purpose.COMPLETION)
    with fields_renamed(_OWN_NAMES):
        conversation = await _conversation(call, body, await call.digest(body.toolbox))
        n_tokens = await counted(conversation, body, _param_fields(call, body), call.use)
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
