"""/v1/responses/compact, which has the model summarise a history to make room in its context."""

import secrets
import time
from contextlib import closing
from dataclasses import replace

import orjson
from aiohttp import web
from pydantic import Field

from gateway.chat.conversation import Conversation, Message
from gateway.generation.choices import Choice
from gateway.generation.conversation import chat_generation, merge_turns
from gateway.generation.errors import overflow_error
from gateway.generation.generate import start
from gateway.generation.params import read_params
from gateway.generation.shortening import shorten_conversation
from gateway.generation.use import ModelUse
from gateway.http.errors import ApiError, invalid
from gateway.http.exchange import reply
from gateway.routes.blocks import blocks_of
from gateway.routes.call import Call
from gateway.routes.errors import rename_fields
from gateway.routes.history.signature import sign
from gateway.routes.openai.responses.envelope import Json
from gateway.routes.openai.responses.history import complete_input
from gateway.routes.openai.responses.listing import as_listed, stored_route
from gateway.routes.openai.responses.reply import ResponseRenderer, usage_of
from gateway.routes.openai.responses.request import ResponsesBody, read_conversation
from gateway.routes.openai.responses.saving import as_stored
from protocol.model import Purpose

_REQUEST = (
    "Write a summary of this conversation, from which you can go on with it without the messages"
    " above. Give the user's requests, the facts, names and numbers that matter, what was decided"
    " and done, and what is left to do. Write only the summary."
)
_HEADING = "This is a summary of the conversation so far:\n\n"
_MOST_TOKENS = 4096  # of a summary, and never more than a quarter of the context


class CompactBody(ResponsesBody):
    """The body of /v1/responses/compact."""

    model: str = Field(min_length=1)


async def compact(call: Call) -> web.Response:
    """A summary of a history, as items that take its place in the next request."""
    given = await call.body(CompactBody)
    await call.admit(given, Purpose.COMPLETION)
    use = call.use
    whole = await complete_input(call.service.store, given, call.data, use)
    if not whole.items:
        raise invalid("input", "there is nothing to compact; give at least one item")
    with rename_fields(ResponseRenderer.field_names):
        choice = await _summarise(whole.body, call.data, use)
    if choice.filled_context:
        problem = "the history leaves no room for its summary; set truncation to auto"
        raise overflow_error(problem, "input", use.served.info.n_ctx)
    if not choice.text.strip():
        raise ApiError(500, "the model wrote no summary; try again, or raise max_output_tokens")
    key = secrets.token_hex(12)
    summary = sign(_HEADING + choice.text.strip())
    room = use.served.info.n_ctx // 2  # in bytes, and so about an eighth of the context
    kept = await use.offload(lambda: _keep_messages(whole.items, key, room))
    compaction = {
        "id": f"resp_{key}",
        "object": "response.compaction",
        "created_at": int(time.time()),
        "output": [*kept, {"type": "compaction", "id": f"cmp_{key}", "encrypted_content": summary}],
        "usage": usage_of(choice, blocks_of(choice.events)),
    }
    return await use.offload(lambda: reply(compaction))


async def _summarise(body: ResponsesBody, fields: Json, use: ModelUse) -> Choice:
    n_tokens = body.max_output_tokens or min(use.served.info.n_ctx // 4, _MOST_TOKENS)
    params = await read_params(fields | {"n_predict": n_tokens}, use)

    def ask_for_summary() -> Conversation:
        history = read_conversation(body, body.toolbox(), use.served, use.media)
        messages = merge_turns([*history.messages, Message("user", _REQUEST)])
        return replace(history, messages=messages, tool_choice="none", schema=None, thinking=False)

    conversation = await use.offload(ask_for_summary)
    if body.truncation == "auto":
        conversation = await shorten_conversation(conversation, n_tokens, use)
    generation = await chat_generation(conversation, params, use)
    with closing(await start(use, body, generation)) as run:
        await run.wait()
        return run.choices[0]


def _keep_messages(items: list[Json], key: str, room: int) -> list[Json]:
    """Return the messages that stay as they are, since a summary may get them wrong.

    They are the system and developer messages, and the user's latest ones up to `room` bytes.
    """
    kept = []
    for item in reversed(items):
        role = item.get("role")
        if role == "user":
            room -= len(orjson.dumps(item.get("content")))
        if role in ("system", "developer") or (role == "user" and room >= 0):
            kept.append(item)
    stored = enumerate(as_stored(kept[::-1]))
    return [as_listed(item._replace(id=f"msg_{key}{index}")) for index, item in stored]


ROUTES = (stored_route("POST", "/responses/compact", compact, (CompactBody,)),)
