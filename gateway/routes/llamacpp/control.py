"""/v1/chat/completions/control: end the reasoning of a chat that is under way."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from aiohttp import web
from pydantic import Field

from gateway.generation.generate import Generation
from gateway.generation.reasoning_control import ControlledChats, ControlRefused, make_reasoning_end
from gateway.http.body import ModelBody
from gateway.http.exchange import Access, Route, reply
from gateway.routes.call import Call
from gateway.routes.openai.messages import ChatBody

CHATS = web.AppKey("chats", ControlledChats)


class ControlBody(ModelBody):
    """The body of /v1/chat/completions/control. The id alone finds the chat, in a router too."""

    id: str = Field(min_length=1)
    action: Literal["reasoning_end"]


def allow_control(
    call: Call, body: ChatBody, generation: Generation, chat_id: str
) -> AbstractContextManager[None]:
    """Open a block in which the route finds this chat, if the chat has asked for that."""
    if not body.reasoning_control:
        return nullcontext()
    message = body.reasoning_budget_message
    if message is None:
        message = call.use.served.config.chat_settings.reasoning_budget_message
    ending = make_reasoning_end(generation, message, has_tools=bool(body.tools or body.functions))
    return call.http.app[CHATS].register(chat_id, call.use, ending)


async def control_chat(call: Call) -> web.Response:
    """End the reasoning of a running chat that was sent with `reasoning_control`."""
    body = await call.body(ControlBody)
    try:
        call.http.app[CHATS].end_reasoning(call.caller.owner, body.id)
    except ControlRefused as refusal:
        return reply({"success": False, "message": str(refusal)})
    return reply({"success": True})


# It starts no work, so it answers during a drain, and when the key is at its limits.
ROUTES = (
    Route(
        "POST", ("/v1/chat/completions/control",), control_chat, (ControlBody,), access=Access.READ
    ),
)
