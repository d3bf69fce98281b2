"""/rerank: with `documents` for Jina, Cohere and Voyage, and with `texts` for TEI."""

import math
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from pydantic import Field

from gateway.generation.adapters import AdapterScale
from gateway.generation.encoders import rank_inputs
from gateway.generation.pairs import PairBody, tokenize_pairs
from gateway.generation.prompts import check_lengths
from gateway.generation.use import ModelUse
from gateway.http import limits
from gateway.http.body import Body
from gateway.http.errors import invalid
from gateway.http.exchange import Route, reply
from gateway.routes.call import Call
from protocol.media import Modality
from protocol.model import Purpose
from protocol.tokens import count


class Passage(Body):
    """A query or a document that is given as an object, and may have images."""

    text: str = ""
    image: str | list[str] = []


class RerankBody(PairBody):
    """The body of all rerank routes."""

    query: str | Passage
    documents: list[str | Passage] | None = Field(None, max_length=limits.INPUTS)
    texts: list[str | Passage] | None = Field(None, max_length=limits.INPUTS)
    top_n: int | None = Field(None, ge=1)
    top_k: int = Field(0, description="Voyage's name for top_n")
    return_text: bool = False
    return_documents: bool = False
    lora: list[AdapterScale] | None = None


@dataclass(frozen=True, slots=True)
class Ranking:
    """The outcome of a rerank request, in no dialect."""

    texts: list[str]
    best: list[tuple[int, float]]  # indexes, with their scores
    n_tokens: int

    def results(self, *, with_documents: bool) -> list[dict[str, Any]]:
        return [
            {"index": i, "relevance_score": score}
            | ({"document": {"text": self.texts[i]}} if with_documents else {})
            for i, score in self.best
        ]


def _passage_text(passage: str | Passage, field: str, use: ModelUse) -> str:
    """Return a passage's text with its images' markers after it, as llama-server does."""
    if isinstance(passage, str):
        return passage
    if not (passage.image or "text" in passage.model_fields_set):
        raise invalid(f"{field}.text", "Field required")
    images = [passage.image] if isinstance(passage.image, str) else passage.image
    marks = "".join(use.media.mark(Modality.IMAGE, field, image) for image in images if image)
    if marks and not use.served.info.rerank_template:
        raise invalid(field, "images need a model that has a rerank template")
    return passage.text + marks


async def _rank(call: Call, body: RerankBody, *, always_cuts: bool = False) -> Ranking:
    served = await call.admit(body, Purpose.RERANK)
    field = "documents" if body.texts is None else "texts"
    passages = body.documents if body.texts is None else body.texts
    if not passages:
        raise invalid(field, "give a list of at least one text")
    texts = [each if isinstance(each, str) else each.text for each in passages]
    marked = [
        _passage_text(each, f"{field}[{index}]", call.use) for index, each in enumerate(passages)
    ]
    most = body.pair_limits(served.info.n_ctx, always_cuts=always_cuts)
    inputs = await tokenize_pairs(
        _passage_text(body.query, "query", call.use), marked, field, most, call.use
    )
    check_lengths(inputs, field, served, room_after=0)
    scores = [result.score for result in await rank_inputs(inputs, body.lora, call.use)]
    n_best = body.top_n or max(body.top_k, 0) or None
    best = sorted(enumerate(scores), key=lambda entry: -entry[1])[:n_best]
    return Ranking(texts, best, sum(map(count, inputs)))


async def rerank(call: Call) -> web.Response:
    """Score documents against a query, best first. A score is the model's raw logit."""
    body = await call.body(RerankBody)
    ranking = await _rank(call, body)
    if body.texts is not None:
        return reply(
            [
                {"index": i, "score": score}
                | ({"text": ranking.texts[i]} if body.return_text else {})
                for i, score in ranking.best
            ]
        )
    results = ranking.results(with_documents=body.return_documents)
    usage = {"prompt_tokens": ranking.n_tokens, "total_tokens": ranking.n_tokens}
    answer = {"object": "list", "model": call.use.served.name, "results": results, "usage": usage}
    is_voyage = "truncation" in call.data or "top_k" in call.data
    return reply(answer | {"data": results} if is_voyage else answer)


async def cohere_rerank(call: Call) -> web.Response:
    """Score documents as Cohere does: from 0 to 1, and cutting those that do not fit."""
    body = await call.body(RerankBody)
    ranking = await _rank(call, body, always_cuts=True)
    results = ranking.results(with_documents=body.return_documents)
    # The rerankers that have a template are Qwen3's, whose scores llama.cpp makes probabilities.
    if not call.use.served.info.rerank_template:
        for result in results:
            result["relevance_score"] = (1 + math.tanh(result["relevance_score"] / 2)) / 2
    meta = {"api_version": {"version": "2"}, "tokens": {"input_tokens": ranking.n_tokens}}
    return reply({"id": call.id, "results": results, "meta": meta})


ROUTES = (
    Route("POST", ("/v1/rerank", "/rerank", "/reranking", "/v1/reranking"), rerank, (RerankBody,)),
    Route("POST", ("/v2/rerank",), cohere_rerank, (RerankBody,)),
)
