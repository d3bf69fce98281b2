"""Log-probabilities as JSON."""

import math
from collections.abc import Iterable
from typing import Any

from gateway.generation.prompts import as_text
from protocol.results import Candidate, Score

_IMPOSSIBLE = -9999.0  # minus infinity is not JSON


def logprob(candidate: Candidate) -> float:
    return candidate.logprob if candidate.logprob > _IMPOSSIBLE else _IMPOSSIBLE


def scores_json(scores: Iterable[Score], as_probabilities: bool = False) -> list[dict[str, Any]]:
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
    return [entry(score.chosen) | {top: list(map(entry, score.top))} for score in scores]
