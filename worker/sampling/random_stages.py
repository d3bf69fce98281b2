"""The random stages of sampling.

llama.cpp's own keep private generators that cannot be replayed. Here the numbers for a token
depend only on the seed, the choice and the token's place, so neither failover, preemption nor
speculation can change them.
"""

import hashlib
import math
import struct
from bisect import bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from worker.engine.candidates import Candidates

_FEW = 64  # after a decode has emptied the CPU's caches, numpy is slower than Python on so few
_MIROSTAT_SAMPLE = 100  # best tokens from which version 1 estimates the Zipf exponent


class Dice(NamedTuple):
    """Uniform numbers in [0, 1) for one attempt at one token."""

    draw: float
    xtc: float


def roll(seed: int, choice: int, place: int, attempt: int) -> Dice:
    digest = hashlib.blake2b(
        struct.pack("<4q", seed, choice, place, attempt), digest_size=8
    ).digest()
    draw, xtc = struct.unpack("<2I", digest)
    return Dice(draw / 2**32, xtc / 2**32)


def draw(candidates: Candidates, number: float) -> int:
    """The place of the candidate that a uniform number lands on."""
    logits = candidates.logits
    running: Any
    if len(logits) <= _FEW:
        values = logits.tolist()
        best = max(values)
        running = list(accumulate([math.exp(value - best) for value in values]))
    else:
        running = np.exp(logits - logits.max()).cumsum(dtype=np.float64)
    return min(bisect_right(running, number * running[-1]), len(running) - 1)


def exclude_top_choices(candidates: Candidates, threshold: float, min_keep: int) -> None:
    """XTC: of the tokens above the threshold, only the least likely stays."""
    odds = candidates.probabilities()
    top = (odds >= threshold).nonzero()[0]
    if len(top) > 1 and len(odds) - len(top) + 1 >= min_keep:
        kept = odds < threshold
        kept[top[odds[top].argmin()]] = True
        candidates.keep(kept.nonzero()[0])


def limit_surprise(candidates: Candidates, version: int, mu: float) -> None:
    """Mirostat: keep the tokens that the surprise allowed by mu leaves room for."""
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
