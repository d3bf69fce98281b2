"""The fast path's stages: top-k, top-p, min-p, temperature and the draw, for many rows or one.

A row's token depends on nothing but that row, so it is the same in any batch and after a failover.

In a `Ranking`, a candidate is one float64: its logit negated, with its id in the low bits, which a
float32 leaves empty. One sort then ranks all rows, and breaks ties the same way each time.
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
_LOGIT_LIMIT = float(BANNED)
_ID_BITS = 2**24 - 1
_NO_TOP_P = 2.0
_NO_MIN_P = -math.inf


class RowParams(NamedTuple):
    """One row's parameters on the fast path. The defaults are greedy."""

    top_k: int = 1
    top_p: float = _NO_TOP_P
    log_min_p: float = _NO_MIN_P
    min_keep: int = 1
    temperature: float = 1.0

    @classmethod
    def from_params(cls, params: Params, stages: Sequence[Stage]) -> "RowParams":
        return cls(
            params.top_k,
            params.top_p if Stage.TOP_P in stages else _NO_TOP_P,
            math.log(params.min_p) if Stage.MIN_P in stages else _NO_MIN_P,
            max(params.min_keep, 1),
            params.temperature if Stage.TEMPERATURE in stages else 1.0,
        )


def rank_candidates(logits: Logits, ids: Ids) -> Ranking:
    """Sort the candidates along the last axis, best first."""
    ranking: Ranking = np.fmin(-logits, BANNED).astype(np.float64)
    bits = ranking.view(np.int64)
    bits |= ids
    ranking.sort()
    return ranking


class BatchedStages:
    """The stages for a batch: each row's parameters, and the uniform number for its draw."""

    def __init__(self, rows: Sequence[RowParams], uniforms: Sequence[float]) -> None:
        columns = np.array(rows).T[:, :, None]
        top_k, self._top_p, self._log_min_p, min_keep, self._temperature = columns
        self._uniforms = np.array(uniforms)[:, None]
        self._width = int(top_k.max())
        ranks = np.arange(self._width)
        self._beyond_top_k = ranks >= top_k
        self._beyond_min_keep = ranks >= min_keep
        self._rows = np.arange(len(rows))
        self._last_ranks = top_k[:, 0].astype(np.intp) - 1

    def find_rows_at_floor(self, ranking: Ranking, floors: Logits) -> list[int]:
        """Return the rows whose top k logits are not all above that row's floor."""
        kth_logits = -ranking[self._rows, self._last_ranks].astype(np.float32)
        return list((kth_logits <= floors).nonzero()[0].tolist())

    def draw(self, ranking: Ranking) -> list[int]:
        """Return each row's token, or NO_TOKEN where all are banned."""
        negated = ranking[:, : self._width].astype(np.float32).astype(np.float64)
        gaps = negated[:, :1] - negated  # each logit minus its row's best
        weights = np.exp(gaps)
        weights[self._beyond_top_k] = 0
        cumulative = weights.cumsum(1)
        dropped = gaps < self._log_min_p
        dropped[:, 1:] |= cumulative[:, :-1] >= self._top_p * cumulative[:, -1:]

        weights = np.exp(gaps / self._temperature)
        weights[(dropped & self._beyond_min_keep) | self._beyond_top_k] = 0
        cumulative = weights.cumsum(1)
        ranks = (cumulative > self._uniforms * cumulative[:, -1:]).argmax(1)
        picked = ranking[self._rows, ranks]
        tokens = np.where(abs(picked) < _LOGIT_LIMIT, picked.view(np.int64) & _ID_BITS, NO_TOKEN)
        return list(tokens.tolist())


def draw_one_row(logits: list[float], ids: list[int], params: RowParams, uniform: float) -> int:
    """Return the token that the batched draw would, in plain Python.

    After a step has emptied the CPU's caches, that is faster than numpy for one row.
    """
    n_kept, top_p, log_min_p, min_keep, temperature = params
    best = sorted(logits, reverse=True)[:n_kept]
    if not best or not abs(best[0]) < _LOGIT_LIMIT:
        return NO_TOKEN
    gaps = [logit - best[0] for logit in best]
    if top_p != _NO_TOP_P:
        cumulative = list(accumulate(map(math.exp, gaps)))
        n_kept = bisect_left(cumulative, top_p * cumulative[-1]) + 1
    n_above_min_p = bisect_right(gaps, -log_min_p, key=neg)
    n_kept = max(min(n_kept, n_above_min_p), min_keep)

    cumulative = list(accumulate([math.exp(gap / temperature) for gap in gaps[:n_kept]]))
    rank = min(bisect_right(cumulative, uniform * cumulative[-1]), len(cumulative) - 1)
    picked = best[rank]
    if logits.count(picked) == 1:
        return ids[logits.index(picked)]
    # Break the tie as a `Ranking` does, where a higher id makes a negative number smaller.
    tied = [id for id, logit in zip(ids, logits, strict=True) if logit == picked]
    return sorted(tied, reverse=picked >= 0)[rank - best.index(picked)]
