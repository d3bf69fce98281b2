"""Stores log-probabilities compactly, since there may be millions, and writes them as JSON."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from gateway.generation.prompts import as_text
from gateway.http.fair_limiter import stop_if_abandoned
from gateway.http.fragments import serialize_fragment
from protocol.codec import decode, encode
from protocol.results import Candidate, Score

_IMPOSSIBLE = -9999.0  # minus infinity is not JSON
_FEW = 8  # a score with more alternatives than this is stored encoded

StoredScore = Score | bytes  # encoded, it takes an eighth of the memory


def store_score(score: Score) -> StoredScore:
    return score if len(score.top) <= _FEW else encode(score)


def load_scores(scores: Iterable[StoredScore]) -> Iterator[Score]:
    """Yield stored scores as objects, one at a time."""
    for score in scores:
        stop_if_abandoned()
        yield decode(Score, score) if isinstance(score, bytes) else score


def logprob(candidate: Candidate) -> float:
    return candidate.logprob if candidate.logprob > _IMPOSSIBLE else _IMPOSSIBLE


def scores_json(
    scores: Iterable[StoredScore], as_probabilities: bool = False
) -> list[orjson.Fragment]:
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
        serialize_fragment(entry(score.chosen) | {top: list(map(entry, score.top))})
        for score in load_scores(scores)
    ]
