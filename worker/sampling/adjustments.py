"""Biases, bans and penalties. Each changes a token's logit whatever the others' are.

So they give the same on a few candidates as on a whole row.
"""

import math
from collections import deque
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from protocol.params import Params
from worker.engine.interface import Ids, Logits
from worker.engine.vocabulary import Vocabulary


class Adjustments:
    def __init__(self, params: Params, vocabulary: Vocabulary, *, penalizes: bool) -> None:
        total: dict[int, float] = {}
        for token, bias in params.logit_bias:
            total[token] = total.get(token, 0.0) + bias
        vocabulary.check(list(total))
        banned = [*vocabulary.suppressed, *(vocabulary.ending if params.ignore_eos else ())]
        total |= dict.fromkeys(banned, -math.inf)
        self._biased = np.array(list(total), np.intp)
        self._biases = np.array(list(total.values()), np.float32)
        self.biases = self.counts = None  # by token, where there are any
        if total:
            self.biases = _bias_table(
                vocabulary.size, self._biased.tobytes(), self._biases.tobytes()
            )
        self._is_biased = frozenset(total)
        self.penalties = 1.0, 0.0, 0.0
        if penalizes:
            self.counts = np.zeros(vocabulary.size, np.float32)
            self.penalties = (
                params.repeat_penalty,
                params.frequency_penalty,
                params.presence_penalty,
            )
        self._recent: deque[int] = deque(maxlen=params.repeat_last_n)
        repeat, frequency, presence = self.penalties
        self.only_lowers = min(repeat - 1, frequency, presence, *(-self._biases)) >= 0

    def accept(self, token: int) -> None:
        if self.counts is not None:
            if len(self._recent) == self._recent.maxlen:
                self.counts[self._recent[0]] -= 1
            self._recent.append(token)
            self.counts[token] += 1

    def may_change(self, ids: list[int]) -> bool:
        return self.counts is not None or not self._is_biased.isdisjoint(ids)

    def apply_to_row(self, row: Logits) -> None:
        if self.biases is not None:
            row[self._biased] += self._biases
        if self.counts is not None and self._recent:
            seen = np.array(self._recent)
            penalties = np.array(self.penalties, np.float32)
            row[seen] = _penalized(row[seen], self.counts[seen], *penalties)


class BatchAdjustments:
    """For a few candidates in each of several rows."""

    def __init__(self, each: Sequence[Adjustments]) -> None:
        self._biases = [own.biases for own in each]
        self._counts = [own.counts for own in each]
        self._n_bias_tables = len({id(table) for table in self._biases})
        self._penalties = None
        if any(table is not None for table in self._counts):
            self._penalties = np.array([own.penalties for own in each], np.float32).T[:, :, None]

    def applied(self, logits: Logits, ids: Ids) -> Logits:
        """The same array, if there is nothing to apply."""
        if self._n_bias_tables > 1:
            logits = logits + _looked_up(self._biases, ids)
        elif (table := self._biases[0]) is not None:
            logits = logits + table.take(ids)
        if self._penalties is not None:
            logits = _penalized(logits, _looked_up(self._counts, ids), *self._penalties)
        return logits


@lru_cache(maxsize=8)
def _bias_table(n_vocab: int, ids: bytes, biases: bytes) -> Logits:
    """Most tasks ban the same few tokens, and can then be looked up together."""
    table = np.zeros(n_vocab, np.float32)
    table[np.frombuffer(ids, np.intp)] = np.frombuffer(biases, np.float32)
    return table


def _looked_up(tables: list[Logits | None], ids: Ids) -> Logits:
    found = np.zeros(ids.shape, np.float32)
    for table, own, row in zip(tables, ids.astype(np.intp), found, strict=True):
        if table is not None:
            table.take(own, out=row, mode="clip")  # the default mode would copy twice
    return found


def _penalized(
    logits: Logits, counts: Logits, repeat: Logits, frequency: Logits, presence: Logits
) -> Logits:
    """llama.cpp's formula, in its precision."""
    scaled = np.where(logits <= 0, logits * repeat, logits / repeat)
    return np.where(counts > 0, scaled - (counts * frequency + presence), logits)
