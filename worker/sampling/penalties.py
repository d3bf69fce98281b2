"""Logit biases and repetition penalties.

Each changes a token's logit independently of the others. So they give the same result on a few
candidates as on a whole row.
"""

import math
from collections import deque
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from protocol.params import Params
from worker.engine.interface import Ids, Logits
from worker.engine.vocabulary import Vocabulary


class Penalties:
    """One task's biases, with its repetition penalties if it `penalizes`."""

    def __init__(self, params: Params, vocabulary: Vocabulary, *, penalizes: bool) -> None:
        biases: dict[int, float] = {}
        for token, bias in params.logit_bias:
            biases[token] = biases.get(token, 0.0) + bias
        vocabulary.check(list(biases))
        biases |= dict.fromkeys(vocabulary.suppressed, -math.inf)
        if params.ignore_eos:
            biases |= dict.fromkeys(vocabulary.ending, -math.inf)
        self._biased_set = frozenset(biases)
        self._biased_ids = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self.bias_table: Logits | None = None  # by token
        if biases:
            self.bias_table = _bias_table(
                vocabulary.size, self._biased_ids.tobytes(), self._biases.tobytes()
            )

        self._recent: deque[int] = deque(maxlen=params.repeat_last_n)
        self.counts: Logits | None = None  # by token, how often it is among the recent ones
        self.factors = 1.0, 0.0, 0.0
        if penalizes:
            self.counts = np.zeros(vocabulary.size, np.float32)
            self.factors = params.repeat_penalty, params.frequency_penalty, params.presence_penalty
        repeat, frequency, presence = self.factors
        self.only_lowers = min(repeat - 1, frequency, presence, *(-self._biases)) >= 0

    def accept(self, token: int) -> None:
        if self.counts is not None:
            if len(self._recent) == self._recent.maxlen:
                self.counts[self._recent[0]] -= 1
            self._recent.append(token)
            self.counts[token] += 1

    def may_change(self, ids: list[int]) -> bool:
        return self.counts is not None or not self._biased_set.isdisjoint(ids)

    def apply_to_row(self, row: Logits) -> None:
        if self.bias_table is not None:
            row[self._biased_ids] += self._biases
        if self.counts is not None and self._recent:
            seen = np.array(self._recent)
            factors = np.array(self.factors, np.float32)
            row[seen] = _penalize(row[seen], self.counts[seen], *factors)


class BatchPenalties:
    """The `Penalties` of several tasks, applied to a few candidates in each task's row."""

    def __init__(self, rows: Sequence[Penalties]) -> None:
        self._bias_tables = [row.bias_table for row in rows]
        self._counts = [row.counts for row in rows]
        self._n_bias_tables = len({id(table) for table in self._bias_tables})
        self._factors = None
        if any(table is not None for table in self._counts):
            self._factors = np.array([row.factors for row in rows], np.float32).T[:, :, None]

    def apply(self, logits: Logits, ids: Ids) -> Logits:
        """Return the changed logits in a new array, or `logits` itself if nothing applies."""
        if self._n_bias_tables > 1:
            logits = logits + _gather(self._bias_tables, ids)
        elif (table := self._bias_tables[0]) is not None:
            logits = logits + table.take(ids)
        if self._factors is not None:
            logits = _penalize(logits, _gather(self._counts, ids), *self._factors)
        return logits


@lru_cache(maxsize=8)
def _bias_table(n_vocab: int, ids: bytes, biases: bytes) -> Logits:
    """Return each token's bias. Most tasks ban the same tokens, so share a table and a lookup."""
    table = np.zeros(n_vocab, np.float32)
    table[np.frombuffer(ids, np.intp)] = np.frombuffer(biases, np.float32)
    return table


def _gather(tables: list[Logits | None], ids: Ids) -> Logits:
    """Look up each row's ids in that row's table. A row with no table gets zeros."""
    found = np.zeros(ids.shape, np.float32)
    for table, row_ids, row in zip(tables, ids.astype(np.intp), found, strict=True):
        if table is not None:
            table.take(row_ids, out=row, mode="clip")  # the default mode would copy twice
    return found


def _penalize(
    logits: Logits, counts: Logits, repeat: Logits, frequency: Logits, presence: Logits
) -> Logits:
    """Apply llama.cpp's formula, in its precision."""
    scaled = np.where(logits <= 0, logits * repeat, logits / repeat)
    return np.where(counts > 0, scaled - (counts * frequency + presence), logits)
