"""/v1/messages, and the route that counts its prompt."""

from aiohttp import web

from gateway.chat.conversation import Conversation
from gateway.generation.conversation import chat_generation
from gateway.generation.params import ParamFields, read_params
from gateway.http.exchange import Route, reply
from gateway.routes.anthropic.editing import edited
from gateway.routes.anthropic.reply import MessageRenderer, as_anthropic
from gateway.routes.anthropic.request import MessagesBody, read_conversation
from gateway.routes.call import Call
from gateway.routes.counting import counted
from gateway.routes.errors import fields_renamed
from gateway.routes.rendering import generate
from protocol.model import Purpose


async def _conversation(call: Call, body: MessagesBody) -> Conversation:
    whole = await call.digest(lambda: read_conversation(body, call.use.served, call.use.media))
    return await edited(whole, body.context_management, call.use)


async def messages(call: Call) -> web.StreamResponse:
    """The assistant's next message, in Anthropic's dialect."""
    body = await call.body(MessagesBody)
    served = await call.admit(body, Purpose.COMPLETION)
    stops = {"stop": body.stop_sequences} if body.stop_sequences else {}
    with fields_renamed({"stop": "stop_sequences"}):
        params = await read_params(call.data | stops, call.use)
        conversation = await _conversation(call, body)
        generation = await chat_generation(conversation, params, call.use)
        return await generate(call, body, generation, MessageRenderer(body, served.name))


async def count_tokens(call: Call) -> web.Response:
    """How many tokens the prompt of a Messages request has."""
    body = await call.body(MessagesBody)
    await call.model(body.model, Purpose.COMPLETION)
    n_tokens = await counted(await _conversation(call, body), body, call.data, call.use)
    return reply({"input_tokens": n_tokens})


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
