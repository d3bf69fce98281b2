"""The routes that a batch's lines may name. Each is answered by the code of the live route."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, TypeVar

import orjson

from gateway.generation.body import GenerationBody
from gateway.generation.generate import Generation, start
from gateway.generation.use import ModelUse
from gateway.http.body import validate
from gateway.http.errors import ApiError
from gateway.routes.anthropic.messages import build_message
from gateway.routes.anthropic.reply import as_anthropic
from gateway.routes.anthropic.request import MessagesBody
from gateway.routes.embeddings import EmbeddingBody, build_embeddings
from gateway.routes.errors import as_openai_chat, as_responses_error, rename_fields
from gateway.routes.openai.chat import build_chat
from gateway.routes.openai.completions import TextBody, build_text_completion
from gateway.routes.openai.messages import ChatBody
from gateway.routes.openai.responses.build import prepare_response
from gateway.routes.openai.responses.request import ResponsesBody
from gateway.routes.renderer import Renderer
from gateway.store.store import Store
from protocol.model import Purpose

B = TypeVar("B", bound=GenerationBody)

MESSAGES = "/v1/messages"


class Endpoint(NamedTuple):
    """How the lines of one route are answered."""

    work: Purpose
    answer: Callable[[Store, dict[str, Any], ModelUse], Awaitable[bytes]]  # gives the reply's JSON
    error_shape: Callable[[ApiError], Any]


async def _generate(
    kind: type[B],
    build: Callable[[B, dict[str, Any], ModelUse], Awaitable[tuple[Generation, Renderer]]],
    _store: Store,
    fields: dict[str, Any],
    use: ModelUse,
) -> bytes:
    body = await use.offload(lambda: validate(kind, fields))
    generation, renderer = await build(body, fields, use)
    await renderer.prepare(use, generation)
    with rename_fields(renderer.field_names):
        run = await start(use, body, generation)
    with closing(run):
        await run.wait()
        return await _serialize(lambda: renderer.whole(run.choices))


async def _respond(store: Store, fields: dict[str, Any], use: ModelUse) -> bytes:
    if fields.get("store") is None:  # the output file has the response already
        fields = fields | {"store": False}
    return await _generate(ResponsesBody, partial(prepare_response, store), store, fields, use)


async def _embed(_store: Store, fields: dict[str, Any], use: ModelUse) -> bytes:
    body = await use.offload(lambda: validate(EmbeddingBody, fields))
    _, make_reply = await build_embeddings(body, fields, use)
    return await _serialize(make_reply)


async def _serialize(make_reply: Callable[[], Any]) -> bytes:
    """Write a reply in a thread. It may be large, and nobody waits for it."""
    return await asyncio.to_thread(
        lambda: orjson.dumps(make_reply(), option=orjson.OPT_SERIALIZE_NUMPY)
    )


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(
        Purpose.COMPLETION, partial(_generate, ChatBody, build_chat), as_openai_chat
    ),
    "/v1/completions": Endpoint(
        Purpose.COMPLETION, partial(_generate, TextBody, build_text_completion), ApiError.as_openai
    ),
    "/v1/embeddings": Endpoint(Purpose.EMBEDDING, _embed, ApiError.as_openai),
    "/v1/responses": Endpoint(Purpose.COMPLETION, _respond, as_responses_error),
    MESSAGES: Endpoint(
        Purpose.COMPLETION, partial(_generate, MessagesBody, build_message), as_anthropic
    ),
}
