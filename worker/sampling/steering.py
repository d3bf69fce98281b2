"""Draws that steer by their earlier picks. Each keeps one number, which a resumed task brings."""

import math

import numpy as np

from protocol.params import Params
from worker.engine.candidates import Candidates
from worker.sampling.random_stages import draw

_MIROSTAT_SAMPLE = 100  # best tokens from which version 1 estimates the Zipf exponent
_WIDTH, _SHARPNESS = 0.3, 10.0  # of adaptive-p's peak, as in llama.cpp


class Mirostat:
    """`mu` is the surprise that it allows."""

    def __init__(self, params: Params, mu: float | None) -> None:
        self._params, self._surprise = params, 0.0
        self.mu = 2 * params.mirostat_tau if mu is None else mu

    def draw(self, candidates: Candidates, number: float) -> int:
        _limit_surprise(candidates, self._params.mirostat, self.mu)
        place = draw(candidates, number)
        self._surprise = -math.log2(candidates.probabilities()[place])
        return place

    def settle(self) -> None:
        self.mu -= self._params.mirostat_eta * (self._surprise - self._params.mirostat_tau)


class AdaptiveP:
    """`mu` is the moving mean of its picks' probabilities, whose error the next pick offsets."""

    def __init__(self, params: Params, mu: float | None) -> None:
        self._params, self._picked = params, 0.0
        self.mu = params.adaptive_target if mu is None else mu

    def draw(self, candidates: Candidates, number: float) -> int:
        odds, logits = candidates.probabilities(), candidates.logits
        aim = min(max(2 * self._params.adaptive_target - self.mu, 0.0), 1.0)
        distance = np.abs(odds - aim) / _WIDTH
        np.putmask(
            logits,
            logits > -np.inf,
            (-_SHARPNESS * distance**2 / (1 + distance)).astype(np.float32),
        )
        place = draw(candidates, number)
        self._picked = odds.item(place)
        return place

    def settle(self) -> None:
        self.mu += (1 - self._params.adaptive_decay) * (self._picked - self.mu)


def steering_for(params: Params, mu: float | None) -> Mirostat | AdaptiveP | None:
    if params.mirostat:
        return Mirostat(params, mu)
    return AdaptiveP(params, mu) if params.adapts else None


def _limit_surprise(candidates: Candidates, version: int, mu: float) -> None:
    """Keep the tokens that the surprise allowed by mu leaves room for."""
    odds = candidates.probabilities()
    mu = min(max(mu, -100.0), 100.0)
    k = _zipf_cutoff(odds, mu) if version == 1 else int((odds >= 2.0**-mu).sum())
    k = min(max(k, 1), len(odds))
    best = np.argpartition(-odds, k - 1)[:k]
    candidates.keep(best[np.argsort(-odds[best], kind="stable")])


def _zipf_cutoff(odds: np.ndarray, mu: float) -> int:
    m = min(_MIROSTAT_SAMPLE, len(odds))
    best = -np.sort(np.partition(-odds, m - 1)[:m])
    best = best[best > 0]
    ranks = np.log(np.arange(2, len(best) + 1) / np.arange(1, len(best)))
    with np.errstate(all="ignore"):
        exponent = (ranks * np.log(best[:-1] / best[1:])).sum() / (ranks * ranks).sum()
        excess = exponent - 1
        k = (excess * 2.0**mu / (1 - float(len(odds)) ** -excess)) ** (1 / exponent)
    return 1 if math.isnan(k) else int(min(k, len(odds)))
