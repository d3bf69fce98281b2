"""/v1/responses, and the route that counts its prompt."""

from aiohttp import web

from gateway.generation.conversation import chat_generation, prepare, prompt_tokens
from gateway.generation.params import ParamFields, read_params
from gateway.http.exchange import Route, reply
from gateway.routes.call import Call
from gateway.routes.errors import as_openai_chat, fields_renamed
from gateway.routes.openai.responses.reply import ResponseRenderer
from gateway.routes.openai.responses.request import ResponsesBody, read_conversation
from gateway.routes.rendering import generate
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
    served = call.admit(body.model, Purpose.COMPLETION)
    toolbox = await call.digest(body.toolbox)
    limit = {} if body.max_output_tokens is None else {"n_predict": body.max_output_tokens}
    with fields_renamed(_OWN_NAMES):
        params = await read_params(call.data | limit, call.use)
        conversation = await call.digest(lambda: read_conversation(body, toolbox, served))
        generation = await chat_generation(conversation, params, call.use)
        renderer = ResponseRenderer(
            call.data, toolbox, params, served.name, timed=body.timings_per_token
        )
        return await generate(call, body, generation, renderer)


async def input_tokens(call: Call) -> web.Response:
    """How many tokens the prompt of a Responses request has."""
    body = await call.body(ResponsesBody)
    served = call.model(body.model, Purpose.COMPLETION)
    with fields_renamed(_OWN_NAMES):
        toolbox = await call.digest(body.toolbox)
        conversation = await call.digest(lambda: read_conversation(body, toolbox, served))
        turn = await prepare(conversation, call.use)
        tokens = await prompt_tokens(turn, call.use)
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
