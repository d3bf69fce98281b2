"""The random numbers of sampling, and the stages that use them: the draw and XTC.

llama.cpp's own stages keep private generators that cannot be replayed. Here the numbers for a token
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

# After a decode has emptied the CPU's caches, Python is faster than numpy on up to so many logits.
_MAX_PYTHON_LOGITS = 64


class RandomValues(NamedTuple):
    """Uniform numbers in [0, 1) for one attempt at one token."""

    draw: float
    xtc: float


def hash_random_values(seed: int, choice: int, place: int, attempt: int) -> RandomValues:
    key = struct.pack("<4q", seed, choice, place, attempt)
    draw, xtc = struct.unpack("<2I", hashlib.blake2b(key, digest_size=8).digest())
    return RandomValues(draw / 2**32, xtc / 2**32)


def draw_index(candidates: Candidates, uniform: float) -> int:
    """Return the index of the candidate that a uniform number lands on."""
    logits = candidates.logits
    cumulative: Any
    if len(logits) <= _MAX_PYTHON_LOGITS:
        values = logits.tolist()
        best = max(values)
        cumulative = list(accumulate([math.exp(value - best) for value in values]))
    else:
        cumulative = np.exp(logits - logits.max()).cumsum(dtype=np.float64)
    return min(bisect_right(cumulative, uniform * cumulative[-1]), len(cumulative) - 1)


def exclude_top_choices(candidates: Candidates, threshold: float, min_keep: int) -> None:
    """Apply XTC: of the tokens above the threshold, keep only the least likely."""
    probs = candidates.probabilities()
    top = (probs >= threshold).nonzero()[0]
    if len(top) > 1 and len(probs) - len(top) + 1 >= min_keep:
        kept = probs < threshold
        kept[top[probs[top].argmin()]] = True
        candidates.keep(kept.nonzero()[0])
