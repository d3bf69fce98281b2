"""/v1/responses, and the route that counts its prompt."""

from aiohttp import web

from gateway.api.call import Call, Route, reply
from gateway.api.conversation import (
    as_openai_chat,
    chat_generation,
    fields_renamed,
    prepare,
    prompt_tokens,
)
from gateway.api.generation import generate
from gateway.api.openai.responses.reply import ResponseRenderer
from gateway.api.openai.responses.request import ResponsesBody, read_conversation
from gateway.api.openai.responses.tools import Toolbox
from gateway.api.params import ParamFields, read_params
from protocol.model import Purpose
from protocol.tokens import count

_OWN_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "n_predict": "max_output_tokens",
}


async def responses(call: Call) -> web.StreamResponse:
    """The assistant's next items, in OpenAI's Responses dialect. Nothing is stored."""
    body = await call.body(ResponsesBody)
    served, toolbox = call.model(body.model, Purpose.COMPLETION), Toolbox(body.tools)
    limit = {} if body.max_output_tokens is None else {"n_predict": body.max_output_tokens}
    with fields_renamed(_OWN_NAMES):
        params = await read_params(call.data | limit, served)
        generation = await chat_generation(read_conversation(body, toolbox, served), params, served)
        renderer = ResponseRenderer(call.data, toolbox, params, served.name)
        return await generate(call, body, generation, renderer)


async def input_tokens(call: Call) -> web.Response:
    """How many tokens the prompt of a Responses request has."""
    body = await call.body(ResponsesBody)
    served = call.model(body.model, Purpose.COMPLETION)
    with fields_renamed(_OWN_NAMES):
        turn = await prepare(read_conversation(body, Toolbox(body.tools), served), served)
        tokens = await prompt_tokens(turn, served)
    return reply({"object": "response.input_tokens", "input_tokens": count(tokens)})


ROUTES = (
    Route(
        "POST",
        ("/v1/responses", "/responses"),
        responses,
        (ResponsesBody, ParamFields),
        error_shape=as_openai_chat,
    ),
    Route(
        "POST",
        ("/v1/responses/input_tokens", "/responses/input_tokens"),
        input_tokens,
        (ResponsesBody,),
    ),
)
