"""/score: how well each pair of texts matches, by a reranker or by an embedding model."""

from typing import Annotated, NamedTuple

import numpy as np
from aiohttp import web
from pydantic import AliasChoices, BeforeValidator, Field

from gateway.generation.catalog import Work
from gateway.generation.encoders import embed_inputs, rank_inputs, tokenize_inputs
from gateway.generation.heads import (
    find_head,
    gives_one_score,
    read_logits,
    relevance_logits,
    sigmoid,
)
from gateway.generation.pairs import PairBody, tokenize_pairs
from gateway.generation.prompts import check_lengths
from gateway.generation.use import ModelUse
from gateway.http import limits
from gateway.http.errors import ApiError, invalid
from gateway.http.exchange import Route, reply
from gateway.routes.call import Call
from gateway.routes.vllm.pooling import HeadFields, reply_frame
from protocol.model import Pooling, Purpose

_SCORING = Work((Purpose.RERANK, Purpose.EMBEDDING), "scores", "with --reranking or --embeddings")
_QUERY_FIELDS = ("queries", "text_1", "data_1")
_DOCUMENT_FIELDS = ("documents", "text_2", "data_2", "items")


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


_Texts = Annotated[
    list[str],
    Field(min_length=1, max_length=limits.INPUTS),
    BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
]


class ScoreBody(PairBody, HeadFields):
    """The body of /score."""

    queries: _Texts = Field(validation_alias=AliasChoices(*_QUERY_FIELDS))
    documents: _Texts = Field(validation_alias=AliasChoices(*_DOCUMENT_FIELDS))


class _FieldNames(NamedTuple):
    """What a request calls its queries and its documents, for errors."""

    queries: str
    documents: str


class _Scored(NamedTuple):
    scores: list[float]
    inputs: list[bytes]  # all the tokens that were computed


async def score(call: Call) -> web.Response:
    """Score one query against each document, or each query against the document in its place."""
    body = await call.body(ScoreBody)
    names = _FieldNames(_given_name(call, _QUERY_FIELDS), _given_name(call, _DOCUMENT_FIELDS))
    n_queries = len(body.queries)
    n_documents = len(body.documents)
    if n_queries not in (1, n_documents):
        advice = f"give one, or as many as {names.documents} has, which is {n_documents}"
        raise invalid(names.queries, f"it has {n_queries} texts; {advice}")
    served = await call.admit(body, _SCORING)
    if served.purpose is Purpose.RERANK:
        scored = await _score_with_head(body, names, call.use)
    else:
        scored = await _score_by_cosine(body, names, call.use)
    data = [{"index": i, "object": "score", "score": each} for i, each in enumerate(scored.scores)]
    return reply(reply_frame(call, "score", scored.inputs) | {"data": data})


def _given_name(call: Call, spellings: tuple[str, ...]) -> str:
    return next(name for name in spellings if call.data.get(name) is not None)


async def _score_with_head(body: ScoreBody, names: _FieldNames, use: ModelUse) -> _Scored:
    served = use.served
    head = find_head(served)
    if not gives_one_score(head):
        problem = f"the model {served.name} has {len(head.labels)} labels, and a score needs one"
        raise ApiError(501, f"{problem}; use /classify")
    most = body.pair_limits(served.info.n_ctx)
    if len(body.queries) == 1:
        inputs = await tokenize_pairs(body.queries[0], body.documents, names.documents, most, use)
    else:
        inputs = []
        for query, document in zip(body.queries, body.documents, strict=True):
            inputs += await tokenize_pairs(query, [document], names.documents, most, use)
    check_lengths(inputs, names.documents, served, room_after=0)
    results = await rank_inputs(inputs, body.lora, use)
    logits = relevance_logits(read_logits(results, head), head)
    scores = sigmoid(logits) if body.use_activation else logits
    return _Scored(scores.tolist(), inputs)


async def _score_by_cosine(body: ScoreBody, names: _FieldNames, use: ModelUse) -> _Scored:
    served = use.served
    if served.info.pooling is Pooling.NONE:
        problem = f"the model {served.name} has pooling none, and a score needs one vector a text"
        raise ApiError(501, f"{problem}; set --pooling")
    most = body.pair_limits(served.info.n_ctx)

    async def tokens_of(texts: list[str], field: str, own_limit: int) -> list[bytes]:
        limit = min(filter(None, (own_limit, most.pair)), default=None)
        return await tokenize_inputs([[text] for text in texts], field, limit, most.side, use)

    queries = await tokens_of(body.queries, names.queries, most.query)
    documents = await tokens_of(body.documents, names.documents, most.document)
    inputs = queries + documents
    values = await embed_inputs(inputs, body.lora, use)
    vectors = np.frombuffer(b"".join(values), np.float32).reshape(len(inputs), -1)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    directions = vectors / np.where(lengths > 0, lengths, 1)
    cosines = (directions[: len(queries)] * directions[len(queries) :]).sum(axis=1)
    return _Scored(cosines.clip(-1, 1).tolist(), inputs)


ROUTES = (Route("POST", ("/score", "/v1/score"), score, (ScoreBody,)),)
