"""Builds a reranker's inputs: the query with each of its documents."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pydantic import AliasChoices, Field

from gateway.chat.escaping import Escaper
from gateway.generation.errors import too_long_error
from gateway.generation.prompts import Prompt, tokenize
from gateway.generation.truncation import EncoderBody, Side, cut, divide_limit
from gateway.generation.use import ModelUse
from protocol.model import NO_TOKEN, ModelInfo
from protocol.tasks import SpecialTokenMode
from protocol.tokens import count, pack, unpack

_PLACE = re.compile("{(query|document)}")
Joiner = Callable[[bytes, bytes], bytes]


@dataclass(frozen=True, slots=True)
class PairLimits:
    """The most tokens of a query, of a document and of both together; 0 for no limit."""

    query: int
    document: int
    pair: int
    side: Side


class PairBody(EncoderBody):
    """A body with queries and documents, each of which may have a limit of its own."""

    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(
        0, ge=0, validation_alias=AliasChoices("max_tokens_per_doc", "max_doc_length")
    )

    def pair_limits(self, n_ctx: int, *, always_cuts: bool = False) -> PairLimits:
        n_pair = self.input_limit(n_ctx, by_default=always_cuts or self.max_tokens_per_doc > 0)
        n_query = self.max_tokens_per_query
        return PairLimits(n_query, self.max_tokens_per_doc, n_pair or 0, self.side)


async def tokenize_pairs(
    query: str, documents: Sequence[str], field: str, limits: PairLimits, use: ModelUse
) -> list[bytes]:
    """Return the tokens of each pair, in the model's rerank template if it has one."""
    info = use.served.info
    template = info.rerank_template
    special_tokens = SpecialTokenMode.ALL_AS_TEXT if template else SpecialTokenMode.CONTROL_AS_TEXT

    async def tokens_of(prompts: Sequence[Prompt]) -> list[bytes]:
        return await tokenize(prompts, field, use, add_special=False, special_tokens=special_tokens)

    [whole_query] = await tokens_of([[query]])
    cut_query = cut(whole_query, limits.query or count(whole_query), limits.side)
    if not limits.pair and count(cut_query) > info.n_ctx:  # before it is copied for each document
        raise too_long_error("query", count(cut_query), info.n_ctx)
    if not template:
        document_tokens = await tokens_of([[d] for d in documents])
        return _cut_and_join(cut_query, document_tokens, _segment_joiner(info), limits)
    escaper = Escaper(info.vocabulary.special, template)

    async def tokenize_whole(texts: Iterable[str]) -> list[bytes]:
        return await tokens_of(
            [_fill_template(template, escaper, query=query, document=t) for t in texts]
        )

    if not (limits.query or limits.document or limits.pair):
        return await tokenize_whole(documents)
    parts = _PLACE.split(template)
    frame = await tokens_of([_fill_template(part, escaper) for part in parts[::2]])
    places = parts[1::2]

    def join_in_frame(query: bytes, document: bytes) -> bytes:
        texts = [query if place == "query" else document for place in places]
        return b"".join(fixed + text for fixed, text in zip(frame, [*texts, b""], strict=True))

    document_tokens = await tokens_of([[d] for d in documents])
    joined = _cut_and_join(cut_query, document_tokens, join_in_frame, limits)
    # Tokens merge across the template's seams, so an intact pair is tokenized as one text.
    n_besides = len(join_in_frame(whole_query, b""))
    intact = [
        i for i, each in enumerate(document_tokens) if len(joined[i]) >= n_besides + len(each)
    ]
    retokenized = await tokenize_whole(documents[i] for i in intact)
    for index, tokens in zip(intact, retokenized, strict=True):
        if not limits.pair or count(tokens) <= limits.pair:
            joined[index] = tokens
    return joined


def _cut_and_join(
    query: bytes, documents: Sequence[bytes], join: Joiner, limits: PairLimits
) -> list[bytes]:
    side = limits.side
    joined = []
    query = cut(query, limits.pair or count(query), side)
    for whole in documents:
        document = cut(whole, limits.document or count(whole), side)
        n_query, n_document = count(query), count(document)
        if limits.pair:
            n_query, n_document = divide_limit(query, document, limits.pair - count(join(b"", b"")))
        joined.append(join(cut(query, n_query, side), cut(document, n_document, side)))
    return joined


def _segment_joiner(info: ModelInfo) -> Joiner:
    """Return how a model with no template, such as BERT, joins a query and a document."""
    vocabulary = info.vocabulary
    offset = info.second_segment_offset
    start = pack([vocabulary.bos] if vocabulary.add_bos else [])
    eos = vocabulary.sep if vocabulary.eos == NO_TOKEN else vocabulary.eos
    end = [eos] if vocabulary.add_eos else []
    between = pack([*end, vocabulary.sep] if vocabulary.add_sep else end)
    return lambda query, document: (
        start + query + between + pack([token + offset for token in unpack(document) + end])
    )


def _fill_template(template: str, escaper: Escaper, **texts: str) -> Prompt:
    text = _PLACE.sub(lambda found: escaper.text(texts[found[1]]), template)
    return [piece if isinstance(piece, str) else pack([piece.id]) for piece in escaper.split(text)]
