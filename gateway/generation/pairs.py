"""A query with each of its documents, as a reranker's inputs."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gateway.chat.escaping import Escaper
from gateway.generation.errors import too_long
from gateway.generation.prompts import Prompt, tokenize
from gateway.generation.truncation import Side, cut, shares
from gateway.generation.use import ModelUse
from protocol.model import NO_TOKEN, ModelInfo
from protocol.tasks import SpecialTokenMode
from protocol.tokens import count, pack, unpack

_PLACE = re.compile("{(query|document)}")
Joiner = Callable[[bytes, bytes], bytes]


@dataclass(frozen=True, slots=True)
class PairLimits:
    """In tokens; 0 for no limit."""

    query: int
    document: int
    pair: int
    side: Side


async def pairs(
    query: str, documents: Sequence[str], field: str, limits: PairLimits, use: ModelUse
) -> list[bytes]:
    info = use.served.info
    template = info.rerank_template
    spelling = SpecialTokenMode.ALL_AS_TEXT if template else SpecialTokenMode.CONTROL_AS_TEXT

    async def tokens_of(prompts: Sequence[Prompt]) -> list[bytes]:
        return await tokenize(prompts, field, use, add_special=False, spelling=spelling)

    [whole_query] = await tokens_of([[query]])
    asked = cut(whole_query, limits.query or count(whole_query), limits.side)
    if not limits.pair and count(asked) > info.n_ctx:  # before it is copied for each document
        raise too_long("query", count(asked), info.n_ctx)
    if not template:
        return _cut(asked, await tokens_of([[d] for d in documents]), _segments(info), limits)
    escaper = Escaper(info.vocabulary.special, template)

    async def uncut(texts: Iterable[str]) -> list[bytes]:
        return await tokens_of([_filled(template, escaper, query=query, document=t) for t in texts])

    if not (limits.query or limits.document or limits.pair):
        return await uncut(documents)
    parts = _PLACE.split(template)
    frame, places = await tokens_of([_filled(part, escaper) for part in parts[::2]]), parts[1::2]

    def framed(query: bytes, document: bytes) -> bytes:
        texts = [query if place == "query" else document for place in places]
        return b"".join(own + text for own, text in zip(frame, [*texts, b""], strict=True))

    answers = await tokens_of([[d] for d in documents])
    joined = _cut(asked, answers, framed, limits)
    # Tokens merge across the template's seams, so an intact pair is tokenized as one text.
    n_besides = len(framed(whole_query, b""))
    intact = [i for i, own in enumerate(answers) if len(joined[i]) >= n_besides + len(own)]
    for index, tokens in zip(intact, await uncut(documents[i] for i in intact), strict=True):
        if not limits.pair or count(tokens) <= limits.pair:
            joined[index] = tokens
    return joined


def _cut(query: bytes, documents: Sequence[bytes], join: Joiner, limits: PairLimits) -> list[bytes]:
    side, joined = limits.side, []
    query = cut(query, limits.pair or count(query), side)
    for whole in documents:
        document = cut(whole, limits.document or count(whole), side)
        n_query, n_document = count(query), count(document)
        if limits.pair:
            n_query, n_document = shares(query, document, limits.pair - count(join(b"", b"")))
        joined.append(join(cut(query, n_query, side), cut(document, n_document, side)))
    return joined


def _segments(info: ModelInfo) -> Joiner:
    vocabulary, offset = info.vocabulary, info.second_segment_offset
    start = pack([vocabulary.bos] * vocabulary.add_bos)
    end = [vocabulary.sep if vocabulary.eos == NO_TOKEN else vocabulary.eos] * vocabulary.add_eos
    between = pack(end + [vocabulary.sep] * vocabulary.add_sep)
    return lambda query, document: (
        start + query + between + pack([token + offset for token in unpack(document) + end])
    )


def _filled(template: str, escaper: Escaper, **texts: str) -> Prompt:
    text = _PLACE.sub(lambda found: escaper.text(texts[found[1]]), template)
    return [piece if isinstance(piece, str) else pack([piece.id]) for piece in escaper.split(text)]
