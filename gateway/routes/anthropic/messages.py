"""/v1/messages, and the route that counts its prompt."""

from aiohttp import web

from gateway.generation.conversation import chat_generation, prepare, prompt_tokens
from gateway.generation.params import ParamFields, read_params
from gateway.http.exchange import Route, reply
from gateway.routes.anthropic.reply import MessageRenderer, as_anthropic
from gateway.routes.anthropic.request import MessagesBody, read_conversation
from gateway.routes.call import Call
from gateway.routes.errors import fields_renamed
from gateway.routes.rendering import generate
from protocol.model import Purpose
from protocol.tokens import count


async def messages(call: Call) -> web.StreamResponse:
    """The assistant's next message, in Anthropic's dialect."""
    body = await call.body(MessagesBody)
    served = call.admit(body.model, Purpose.COMPLETION)
    stops = {"stop": body.stop_sequences} if body.stop_sequences else {}
    with fields_renamed({"stop": "stop_sequences", "response_format": body.schema_field}):
        params = await read_params(call.data | stops, call.use)
        conversation = await call.digest(lambda: read_conversation(body, served))
        generation = await chat_generation(conversation, params, call.use)
        return await generate(call, body, generation, MessageRenderer(body, served.name))


async def count_tokens(call: Call) -> web.Response:
    """How many tokens the prompt of a Messages request has."""
    body = await call.body(MessagesBody)
    served = call.model(body.model, Purpose.COMPLETION)
    with fields_renamed({"response_format": body.schema_field}):
        turn = await prepare(await call.digest(lambda: read_conversation(body, served)), call.use)
    return reply({"input_tokens": count(await prompt_tokens(turn, call.use))})


ROUTES = (
    Route(
        "POST", ("/v1/messages",), messages, (MessagesBody, ParamFields), error_shape=as_anthropic
    ),
    Route(
        "POST",
        ("/v1/messages/count_tokens",),
        count_tokens,
        (MessagesBody,),
        error_shape=as_anthropic,
    ),
)
