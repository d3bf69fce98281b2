"""/tokenize and /detokenize."""

from typing import Any

from aiohttp import web

from gateway.generation.prompts import as_text, packed_ids, read_prompt, tokenize
from gateway.http.body import ModelBody
from gateway.http.exchange import Route, reply
from gateway.routes.call import Call
from protocol.tasks import Spelling
from protocol.tokens import unpack


class TokenizeBody(ModelBody):
    content: Any = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(ModelBody):
    tokens: list[Any] = []


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


async def tokenize_text(call: Call) -> web.Response:
    """A text's token ids."""
    body = await call.body(TokenizeBody)
    served = call.model(body.model)
    spelling = Spelling.PARSED if body.parse_special else Spelling.CONTROL_AS_TEXT
    prompt = read_prompt(body.content, "content", served)
    [tokens] = await tokenize(
        [prompt], "content", call.use, add_special=body.add_special, spelling=spelling
    )
    if not body.with_pieces:
        return reply({"tokens": unpack(tokens)})
    pieces = zip(
        unpack(tokens),
        await call.use.detokenize([tokens], as_pieces=True),
        strict=True,
    )
    return reply({"tokens": [{"id": id, "piece": _piece(data)} for id, data in pieces]})


async def detokenize_ids(call: Call) -> web.Response:
    """The text that token ids spell."""
    body = await call.body(DetokenizeBody)
    served = call.model(body.model)
    [text] = await call.use.detokenize([packed_ids(body.tokens, "tokens", served)])
    return reply({"content": as_text(text)})


ROUTES = (
    Route("POST", ("/tokenize",), tokenize_text, (TokenizeBody,)),
    Route("POST", ("/detokenize",), detokenize_ids, (DetokenizeBody,)),
)
