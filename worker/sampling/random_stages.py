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


class RandomValues(NamedTuple):
    """Uniform numbers in [0, 1) for one attempt at one token."""

    draw: float
    xtc: float


def roll(seed: int, choice: int, place: int, attempt: int) -> RandomValues:
    digest = hashlib.blake2b(
        struct.pack("<4q", seed, choice, place, attempt), digest_size=8
    ).digest()
    draw, xtc = struct.unpack("<2I", digest)
    return RandomValues(draw / 2**32, xtc / 2**32)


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
