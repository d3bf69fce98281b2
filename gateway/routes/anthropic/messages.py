"""/v1/messages, and the route that counts its prompt."""

from typing import Any

from aiohttp import web

from gateway.chat.conversation import Conversation
from gateway.generation.conversation import chat_generation
from gateway.generation.generate import Generation
from gateway.generation.params import ParamFields, read_params
from gateway.generation.use import ModelUse
from gateway.http.exchange import Route, reply
from gateway.routes.anthropic.editing import apply_edits
from gateway.routes.anthropic.reply import MessageRenderer, as_anthropic
from gateway.routes.anthropic.request import MessagesBody, read_conversation
from gateway.routes.call import Call
from gateway.routes.counting import count_input_tokens
from gateway.routes.errors import rename_fields
from gateway.routes.respond import admit_and_respond
from protocol.model import Purpose


async def _read_and_edit(body: MessagesBody, use: ModelUse) -> Conversation:
    whole = await use.offload(lambda: read_conversation(body, use.served, use.media))
    return await apply_edits(whole, body.context_management, use)


async def build_message(
    body: MessagesBody, fields: dict[str, Any], use: ModelUse
) -> tuple[Generation, MessageRenderer]:
    """Return what to generate for a Messages request, and how to write its reply."""
    if body.stop_sequences:
        fields = fields | {"stop": body.stop_sequences}
    with rename_fields(MessageRenderer.field_names):
        params = await read_params(fields, use)
        generation = await chat_generation(await _read_and_edit(body, use), params, use)
    return generation, MessageRenderer(body, use.served.name)


async def messages(call: Call) -> web.StreamResponse:
    """The assistant's next message, in Anthropic's dialect."""
    body = await call.body(MessagesBody)
    return await admit_and_respond(call, body, build_message, as_anthropic)


async def count_tokens(call: Call) -> web.Response:
    """How many tokens the prompt of a Messages request has."""
    body = await call.body(MessagesBody)
    await call.load_model(body.model, Purpose.COMPLETION)
    n_tokens = await count_input_tokens(
        await _read_and_edit(body, call.use), body, call.data, call.use
    )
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
