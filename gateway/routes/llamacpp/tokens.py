"""/tokenize and /detokenize, in the dialects of llama-server and vLLM."""

from typing import Any

from aiohttp import web
from pydantic import AliasChoices, Field

from gateway.generation.prompts import as_text, pack_ids, read_prompt, tokenize
from gateway.http.body import ModelBody
from gateway.http.errors import invalid
from gateway.http.exchange import Route, reply
from gateway.http.fragments import serialize_fragment
from gateway.routes.call import Call
from gateway.routes.respond import sized_reply
from protocol.tasks import SpecialTokenMode
from protocol.tokens import count, unpack


class TokenizeBody(ModelBody):
    """The body of /tokenize."""

    content: Any = ""
    prompt: str | None = Field(None, description="vLLM's name for content")
    add_special: bool | None = Field(
        None,
        validation_alias=AliasChoices("add_special", "add_special_tokens"),
        description="by default false with content, and true with prompt",
    )
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(ModelBody):
    """The body of /detokenize."""

    tokens: list[Any] = []


def _piece_json(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _with_pieces(tokens: bytes, pieces: list[bytes]) -> list[Any]:
    """Return each token's id and piece. Each distinct token is serialized only once."""
    ids = unpack(tokens)
    distinct = dict(zip(ids, pieces, strict=True))
    entries = {
        id: serialize_fragment({"id": id, "piece": _piece_json(data)})
        for id, data in distinct.items()
    }
    return [entries[id] for id in ids]


def _find_text_field(body: TokenizeBody, fields: dict[str, Any]) -> str:
    """Return the field that holds the text. Refuse messages, which would pass for no text."""
    if "content" in body.model_fields_set:
        return "content"
    if body.prompt is not None:
        return "prompt"
    if fields.get("messages") is not None:
        raise invalid("messages", "send them to /apply-template, and its prompt to /tokenize")
    return "content"


async def tokenize_text(call: Call) -> web.Response:
    """A text's token ids."""
    body = await call.body(TokenizeBody)
    field = _find_text_field(body, call.data)
    is_vllm = field == "prompt"
    served = await call.load_model(body.model)
    add_special = is_vllm if body.add_special is None else body.add_special
    special_tokens = (
        SpecialTokenMode.PARSED if body.parse_special else SpecialTokenMode.CONTROL_AS_TEXT
    )
    text = body.prompt if is_vllm else body.content
    prompt = await call.run_body_work(lambda: read_prompt(text, field, served))
    [tokens] = await tokenize(
        [prompt], field, call.use, add_special=add_special, special_tokens=special_tokens
    )
    sizes = {"count": count(tokens), "max_model_len": served.info.n_ctx} if is_vllm else {}
    if not body.with_pieces:
        return await sized_reply(call, len(tokens), lambda: {"tokens": unpack(tokens), **sizes})
    pieces = await call.use.detokenize([tokens], as_pieces=True)
    return await sized_reply(
        call, 8 * len(tokens), lambda: {"tokens": _with_pieces(tokens, pieces), **sizes}
    )


async def detokenize_ids(call: Call) -> web.Response:
    """The text that token ids spell."""
    body = await call.body(DetokenizeBody)
    served = await call.load_model(body.model)
    tokens = await call.run_body_work(lambda: pack_ids(body.tokens, "tokens", served))
    [data] = await call.use.detokenize([tokens])
    text = as_text(data)
    return reply({"content": text, "prompt": text})  # llama-server's name, and vLLM's


ROUTES = (
    Route("POST", ("/tokenize",), tokenize_text, (TokenizeBody,)),
    Route("POST", ("/detokenize",), detokenize_ids, (DetokenizeBody,)),
)
