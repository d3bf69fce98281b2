"""Mirostat and adaptive-p, the draws that adapt to their earlier picks.

Each keeps one number, `mu`, which a resumed task brings along.
"""

import math

import numpy as np

from protocol.params import Params
from worker.engine.candidates import Candidates
from worker.sampling.random_stages import draw_index

_MIROSTAT_SAMPLE = 100  # how many of the best tokens version 1 estimates the Zipf exponent from
_PEAK_WIDTH = 0.3  # adaptive-p's constants, as in llama.cpp
_PEAK_SHARPNESS = 10.0


class Mirostat:
    """Mirostat, version 1 or 2. `mu` is the surprise that it allows."""

    def __init__(self, params: Params, mu: float | None) -> None:
        self._params = params
        self._surprise = 0.0
        self.mu = 2 * params.mirostat_tau if mu is None else mu

    def draw_index(self, candidates: Candidates, uniform: float) -> int:
        _limit_surprise(candidates, self._params.mirostat, self.mu)
        index = draw_index(candidates, uniform)
        self._surprise = -math.log2(candidates.probabilities()[index])
        return index

    def update_mu(self) -> None:
        self.mu -= self._params.mirostat_eta * (self._surprise - self._params.mirostat_tau)


class AdaptiveP:
    """Adaptive-p. `mu` is the moving mean of its picks' probabilities, whose error it offsets."""

    def __init__(self, params: Params, mu: float | None) -> None:
        self._params = params
        self._picked_prob = 0.0
        self.mu = params.adaptive_target if mu is None else mu

    def draw_index(self, candidates: Candidates, uniform: float) -> int:
        probs = candidates.probabilities()
        target = min(max(2 * self._params.adaptive_target - self.mu, 0.0), 1.0)
        distance = np.abs(probs - target) / _PEAK_WIDTH
        peaked = -_PEAK_SHARPNESS * distance**2 / (1 + distance)
        np.putmask(candidates.logits, candidates.logits > -np.inf, peaked.astype(np.float32))
        index = draw_index(candidates, uniform)
        self._picked_prob = probs.item(index)
        return index

    def update_mu(self) -> None:
        self.mu += (1 - self._params.adaptive_decay) * (self._picked_prob - self.mu)


def create_adaptive_draw(params: Params, mu: float | None) -> Mirostat | AdaptiveP | None:
    if params.mirostat:
        return Mirostat(params, mu)
    return AdaptiveP(params, mu) if params.adapts else None


def _limit_surprise(candidates: Candidates, version: int, mu: float) -> None:
    """Keep the candidates that are no more surprising than `mu` allows, best first."""
    probs = candidates.probabilities()
    mu = min(max(mu, -100.0), 100.0)
    k = _zipf_cutoff(probs, mu) if version == 1 else int((probs >= 2.0**-mu).sum())
    k = min(max(k, 1), len(probs))
    best = np.argpartition(-probs, k - 1)[:k]
    candidates.keep(best[np.argsort(-probs[best], kind="stable")])


def _zipf_cutoff(probs: np.ndarray, mu: float) -> int:
    """Return the k of Mirostat 1, from a Zipf law that is fitted to the best tokens."""
    m = min(_MIROSTAT_SAMPLE, len(probs))
    best = -np.sort(np.partition(-probs, m - 1)[:m])
    best = best[best > 0]
    ranks = np.log(np.arange(2, len(best) + 1) / np.arange(1, len(best)))
    with np.errstate(all="ignore"):
        exponent = (ranks * np.log(best[:-1] / best[1:])).sum() / (ranks * ranks).sum()
        excess = exponent - 1
        k = (excess * 2.0**mu / (1 - float(len(probs)) ** -excess)) ** (1 / exponent)
    return 1 if math.isnan(k) else int(min(k, len(probs)))
