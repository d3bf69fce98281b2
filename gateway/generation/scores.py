"""Log-probabilities as JSON. There may be millions, so only one token's are objects at a time."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from gateway.generation.prompts import as_text
from gateway.http.fragments import written
from gateway.http.lanes import stop_if_abandoned
from protocol.codec import decode, encode
from protocol.results import Candidate, Score

_IMPOSSIBLE = -9999.0  # minus infinity is not JSON
_FEW = 8  # alternatives

Kept = Score | bytes  # encoded, it takes an eighth of the memory


def kept(score: Score) -> Kept:
    return score if len(score.top) <= _FEW else encode(score)


def opened(scores: Iterable[Kept]) -> Iterator[Score]:
    for score in scores:
        stop_if_abandoned()
        yield decode(Score, score) if isinstance(score, bytes) else score


def logprob(candidate: Candidate) -> float:
    return candidate.logprob if candidate.logprob > _IMPOSSIBLE else _IMPOSSIBLE


def scores_json(scores: Iterable[Kept], as_probabilities: bool = False) -> list[orjson.Fragment]:
    def entry(candidate: Candidate) -> dict[str, Any]:
        value = (
            {"prob": math.exp(logprob(candidate))}
            if as_probabilities
            else {"logprob": logprob(candidate)}
        )
        return {
            "id": candidate.token,
            "token": as_text(candidate.piece),
            "bytes": list(candidate.piece),
        } | value

    top = "top_probs" if as_probabilities else "top_logprobs"
    return [
        written(entry(score.chosen) | {top: list(map(entry, score.top))})
        for score in opened(scores)
    ]
