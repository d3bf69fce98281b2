"""Turns a Responses request into a `Generation`, and the renderer of its reply."""

from dataclasses import replace
from functools import partial

from gateway.chat.conversation import Conversation
from gateway.generation.conversation import chat_generation
from gateway.generation.generate import Generation
from gateway.generation.params import read_params
from gateway.generation.shortening import shorten_conversation
from gateway.generation.use import ModelUse
from gateway.http.errors import invalid
from gateway.routes.errors import rename_fields
from gateway.routes.openai.responses.codex import CodexRenderer
from gateway.routes.openai.responses.envelope import Json, make_envelope
from gateway.routes.openai.responses.history import WholeInput, complete_input
from gateway.routes.openai.responses.reply import ResponseRenderer
from gateway.routes.openai.responses.request import ResponsesBody, read_conversation
from gateway.routes.openai.responses.saving import save_response, will_store
from gateway.routes.openai.responses.tools import Toolbox
from gateway.store.store import Store


async def prepare_response(
    store: Store, body: ResponsesBody, fields: Json, use: ModelUse, *, for_codex: bool = False
) -> tuple[Generation, ResponseRenderer]:
    """Return what to generate for a request, and how to write its reply. Its run stores it."""
    whole = await complete_input(store, body, fields, use)
    return await prepare_whole(store, whole, fields, use, for_codex=for_codex)


async def prepare_whole(
    store: Store, whole: WholeInput, fields: Json, use: ModelUse, *, for_codex: bool
) -> tuple[Generation, ResponseRenderer]:
    """Do the same for a request whose stored history has been read."""
    if whole.body.background:
        raise invalid("background", "only POST /v1/responses takes it")
    is_stored = await will_store(store, whole.body)
    generation, renderer = await build_response(whole.body, fields, use, for_codex=for_codex)
    if not is_stored:
        return generation, renderer
    renderer.envelope["store"] = True
    save = partial(save_response, store, whole, use, renderer)
    return replace(generation, on_finish=save), renderer


async def build_response(
    body: ResponsesBody,
    fields: Json,
    use: ModelUse,
    *,
    for_codex: bool = False,
    envelope: Json | None = None,
) -> tuple[Generation, ResponseRenderer]:
    """Build a request whose input is complete, with no store. A resumed one has its `envelope`."""
    with rename_fields(ResponseRenderer.field_names):
        toolbox = await use.offload(body.toolbox)
        params = await read_params(body.param_fields(fields), use)
        conversation = await read_and_shorten(body, toolbox, use)
        generation = await chat_generation(conversation, params, use)
    envelope = envelope or make_envelope(body, fields, params, use.served.name)
    use.reply_id = envelope["id"]
    kind = CodexRenderer if for_codex else ResponseRenderer
    return generation, kind(envelope, toolbox, timed=body.timings_per_token)


async def make_bare_renderer(body: ResponsesBody, fields: Json, use: ModelUse) -> ResponseRenderer:
    """Return the renderer of a response for which nothing is generated."""
    params = await read_params(body.param_fields(fields), use)
    return ResponseRenderer(make_envelope(body, fields, params, use.served.name), Toolbox([]))


async def read_and_shorten(body: ResponsesBody, toolbox: Toolbox, use: ModelUse) -> Conversation:
    whole = await use.offload(lambda: read_conversation(body, toolbox, use.served, use.media))
    if body.truncation == "auto":
        return await shorten_conversation(whole, body.max_output_tokens or -1, use)
    return whole
