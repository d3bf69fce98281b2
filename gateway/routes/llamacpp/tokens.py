"""/tokenize and /detokenize."""

from typing import Any

from aiohttp import web

from gateway.generation.prompts import as_text, pack_ids, read_prompt, tokenize
from gateway.http.body import ModelBody
from gateway.http.exchange import Route, reply
from gateway.http.fragments import serialize_fragment
from gateway.routes.call import Call
from gateway.routes.respond import sized_reply
from protocol.tasks import SpecialTokenMode
from protocol.tokens import unpack


class TokenizeBody(ModelBody):
    """The body of /tokenize."""

    content: Any = ""
    add_special: bool = False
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


async def tokenize_text(call: Call) -> web.Response:
    """A text's token ids."""
    body = await call.body(TokenizeBody)
    served = await call.load_model(body.model)
    special_tokens = (
        SpecialTokenMode.PARSED if body.parse_special else SpecialTokenMode.CONTROL_AS_TEXT
    )
    prompt = await call.run_body_work(lambda: read_prompt(body.content, "content", served))
    [tokens] = await tokenize(
        [prompt], "content", call.use, add_special=body.add_special, special_tokens=special_tokens
    )
    if not body.with_pieces:
        return await sized_reply(call, len(tokens), lambda: {"tokens": unpack(tokens)})
    pieces = await call.use.detokenize([tokens], as_pieces=True)
    return await sized_reply(
        call, 8 * len(tokens), lambda: {"tokens": _with_pieces(tokens, pieces)}
    )


async def detokenize_ids(call: Call) -> web.Response:
    """The text that token ids spell."""
    body = await call.body(DetokenizeBody)
    served = await call.load_model(body.model)
    tokens = await call.run_body_work(lambda: pack_ids(body.tokens, "tokens", served))
    [text] = await call.use.detokenize([tokens])
    return reply({"content": as_text(text)})


ROUTES = (
    Route("POST", ("/tokenize",), tokenize_text, (TokenizeBody,)),
    Route("POST", ("/detokenize",), detokenize_ids, (DetokenizeBody,)),
)
