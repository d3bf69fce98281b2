"""/rerank, in the `documents` dialect of Jina and Cohere and the `texts` dialect of TEI."""

import re
from typing import Any

from aiohttp import web
from pydantic import Field

from gateway.chat.shield import Shield
from gateway.generation.adapters import AdapterScale, scales_for
from gateway.generation.errors import text_only, too_long
from gateway.generation.prompts import Prompt, check_lengths, tokenize
from gateway.generation.use import ModelUse
from gateway.http import limits
from gateway.http.body import Body, ModelBody
from gateway.http.errors import invalid
from gateway.http.exchange import Route, reply
from gateway.routes.call import Call
from protocol.model import NO_TOKEN, Purpose
from protocol.results import Ranked
from protocol.tasks import Rerank, Spelling
from protocol.tokens import count, pack, unpack


class Passage(Body):
    text: str
    image: Any = None


class RerankBody(ModelBody):
    query: str | Passage
    documents: list[str | Passage] | None = Field(None, max_length=limits.INPUTS)
    texts: list[str | Passage] | None = Field(None, max_length=limits.INPUTS)
    top_n: int | None = Field(None, ge=1)
    return_text: bool = False
    return_documents: bool = False
    lora: list[AdapterScale] | None = None


def _text(passage: str | Passage, field: str) -> str:
    if isinstance(passage, Passage) and passage.image:
        raise text_only(field, "image")
    return passage if isinstance(passage, str) else passage.text


async def _pairs(query: str, documents: list[str], field: str, use: ModelUse) -> list[bytes]:
    info, vocabulary = use.served.info, use.served.info.vocabulary
    texts: list[Prompt] = [[text] for text in (query, *(() if info.rerank_template else documents))]
    asked, *answers = await tokenize(
        texts, field, use, add_special=False, spelling=Spelling.CONTROL_AS_TEXT
    )
    if count(asked) > info.n_ctx:  # before it is copied for each document
        raise too_long("query", count(asked), info.n_ctx)
    if info.rerank_template:
        shield, template = Shield(vocabulary.special, info.rerank_template), info.rerank_template
        filled = [_filled(template, shield, query=query, document=text) for text in documents]
        return await tokenize(filled, field, use, add_special=False, spelling=Spelling.ALL_AS_TEXT)
    end = [vocabulary.sep if vocabulary.eos == NO_TOKEN else vocabulary.eos] * vocabulary.add_eos
    first = (
        [vocabulary.bos] * vocabulary.add_bos
        + unpack(asked)
        + end
        + [vocabulary.sep] * vocabulary.add_sep
    )
    offset = info.second_segment_offset
    return [pack(first + [token + offset for token in unpack(own) + end]) for own in answers]


def _filled(template: str, shield: Shield, **texts: str) -> Prompt:
    text = re.sub("{(query|document)}", lambda found: shield.text(texts[found[1]]), template)
    return [piece if isinstance(piece, str) else pack([piece.id]) for piece in shield.split(text)]


async def rerank(call: Call) -> web.Response:
    """Score documents against a query, best first. A score is the model's raw logit."""
    body = await call.body(RerankBody)
    served = call.admit(body.model, Purpose.RERANK)
    field, passages = ("documents", body.documents) if body.texts is None else ("texts", body.texts)
    if not passages:
        raise invalid(field, "give a list of at least one text")
    texts = [_text(passage, f"{field}[{index}]") for index, passage in enumerate(passages)]
    pairs = await _pairs(_text(body.query, "query"), texts, field, call.use)
    check_lengths(pairs, field, served, room_after=0)
    scales = scales_for(body.lora, served)
    with call.use.submit(
        [Rerank(index=i, tokens=t, scales=scales) for i, t in enumerate(pairs)]
    ) as request:
        scores = [result.score for result in await request.results() if isinstance(result, Ranked)]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    if field == "texts":
        return reply(
            [
                {"index": i, "score": scores[i]} | ({"text": texts[i]} if body.return_text else {})
                for i in best
            ]
        )
    results = [
        {"index": i, "relevance_score": scores[i]}
        | ({"document": {"text": texts[i]}} if body.return_documents else {})
        for i in best
    ]
    n_tokens = sum(map(count, pairs))
    usage = {"prompt_tokens": n_tokens, "total_tokens": n_tokens}
    return reply({"object": "list", "model": served.name, "results": results, "usage": usage})


ROUTES = (
    Route("POST", ("/v1/rerank", "/rerank", "/reranking", "/v1/reranking"), rerank, (RerankBody,)),
)
