"""The usual samplers (top-k, top-p, min-p, temperature, the draw), for many rows at once.

A row's token depends on nothing but that row, so it is the same in any batch and after a failover.

A candidate is one float64: its logit negated, with its id in the low bits, which a float32 leaves
empty. One sort then ranks all rows, and breaks ties the same way each time.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import neg
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from protocol.model import NO_TOKEN
from protocol.params import Params
from protocol.stages import Stage
from worker.engine.interface import Ids, Logits

Ranking = NDArray[np.float64]

BANNED = np.float32(3e38)  # finite, since infinity with an id in it would be NaN
_LIMIT = float(BANNED)
_ID_BITS = 2**24 - 1
_NO_TOP_P, _NO_MIN_P = 2.0, -math.inf


class Rule(NamedTuple):
    """One row's settings."""

    top_k: int = 1
    top_p: float = _NO_TOP_P
    log_min_p: float = _NO_MIN_P
    min_keep: int = 1
    temperature: float = 1.0

    @classmethod
    def of(cls, params: Params, in_use: Sequence[Stage]) -> "Rule":
        return cls(
            params.top_k,
            params.top_p if Stage.TOP_P in in_use else _NO_TOP_P,
            math.log(params.min_p) if Stage.MIN_P in in_use else _NO_MIN_P,
            max(params.min_keep, 1),
            params.temperature if Stage.TEMPERATURE in in_use else 1.0,
        )


def ranked(logits: Logits, ids: Ids) -> Ranking:
    """Best first, along the last axis."""
    ranking: Ranking = np.fmin(-logits, BANNED).astype(np.float64)
    bits = ranking.view(np.int64)
    bits |= ids
    ranking.sort()
    return ranking


class Rules:
    """Those of a batch, each with its uniform number."""

    def __init__(self, rules: Sequence[Rule], numbers: Sequence[float]) -> None:
        top_k, self._top_p, self._log_min_p, min_keep, self._temperature = np.array(rules).T[
            :, :, None
        ]
        self._width = int(top_k.max())
        self._uniform, places = np.array(numbers)[:, None], np.arange(self._width)
        self._beyond_top_k, self._optional = places >= top_k, places >= min_keep
        self._rows, self._last = np.arange(len(rules)), top_k[:, 0].astype(np.intp) - 1

    def reaching(self, ranking: Ranking, floors: Logits) -> list[int]:
        """The rows whose top k are not all above their floor."""
        lasts = -ranking[self._rows, self._last].astype(np.float32)
        return list((lasts <= floors).nonzero()[0].tolist())

    def draw(self, ranking: Ranking) -> list[int]:
        """Each row's token, or NO_TOKEN where all are banned."""
        negated = ranking[:, : self._width].astype(np.float32).astype(np.float64)
        gaps = negated[:, :1] - negated
        odds = np.exp(gaps)
        odds[self._beyond_top_k] = 0
        running = odds.cumsum(1)
        dropped = gaps < self._log_min_p
        dropped[:, 1:] |= running[:, :-1] >= self._top_p * running[:, -1:]
        weights = np.exp(gaps / self._temperature)
        weights[dropped & self._optional | self._beyond_top_k] = 0
        running = weights.cumsum(1)
        picked = ranking[self._rows, (running > self._uniform * running[:, -1:]).argmax(1)]
        tokens = np.where(abs(picked) < _LIMIT, picked.view(np.int64) & _ID_BITS, NO_TOKEN)
        return list(tokens.tolist())


def draw_alone(logits: list[float], ids: list[int], rule: Rule, number: float) -> int:
    """The same for one row. After a step has emptied the CPU's caches, numpy is the slower here."""
    n, top_p, log_min_p, min_keep, temperature = rule
    best = sorted(logits, reverse=True)[:n]
    if not best or not abs(best[0]) < _LIMIT:
        return NO_TOKEN
    gaps = [logit - best[0] for logit in best]
    if top_p != _NO_TOP_P:
        running = list(accumulate(map(math.exp, gaps)))
        n = bisect_left(running, top_p * running[-1]) + 1
    n = max(min(n, bisect_right(gaps, -log_min_p, key=neg)), min_keep)
    running = list(accumulate([math.exp(gap / temperature) for gap in gaps[:n]]))
    logit = best[place := min(bisect_right(running, number * running[-1]), len(running) - 1)]
    if logits.count(logit) == 1:
        return ids[logits.index(logit)]
    tied = [id for id, own in zip(ids, logits, strict=True) if own == logit]
    return sorted(tied, reverse=logit >= 0)[place - best.index(logit)]
