"""Guess the next tokens, so that one step can check several.

A guess is kept only if the sampler picks that very token, with the random numbers it would have
used anyway. So a draft changes how fast the output comes, and never what it is.
"""

from collections.abc import Sequence
from itertools import count, takewhile
from typing import NamedTuple, Protocol

import numpy as np

from protocol.params import Params
from protocol.tokens import common_prefix
from worker.engine.engine import Engine
from worker.engine.plan import CacheFull, Chunk, Plan
from worker.slots.slot import Slot, token_array

_NGRAM = 3
_LOOK_BACK = 48  # tokens; a longer match is no better evidence
_MEMORY = 0.9  # how much of the record of hits and misses each new guess leaves standing
_STEP_OVERHEAD = 1.5  # on a CPU, a step costs as much as this many more tokens in it


class Wish(NamedTuple):
    """A stream that could use a draft."""

    slot: Slot
    params: Params
    longest: int


class Drafter(Protocol):
    def draft(self, wishes: Sequence[Wish]) -> list[list[int]]: ...


class Lookup:
    """Where the last few tokens stood before in one context, and how often what followed recurs."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        ngrams = zip(*(tokens[start:-1] for start in range(_NGRAM)), strict=False)
        self._followers: dict[tuple[int, ...], int] = dict(zip(ngrams, count(_NGRAM), strict=False))
        self._source: int | None = None  # the position of the guess at the next token
        self._streak = 0  # how many tokens before the n-gram match there too
        self._hits, self._guesses = 0.0, 1.0
        self._follow(self._index_end())

    def extend(self, tokens: Sequence[int]) -> None:
        """A guess is judged whether or not it was drafted, so evidence costs nothing."""
        for token in tokens:
            source = self._source
            hit = source is not None and self.tokens[source] == token
            if source is not None:
                self._hits = self._hits * _MEMORY + hit
                self._guesses = self._guesses * _MEMORY + 1
            self.tokens.append(token)
            earlier = self._index_end()
            if hit and source is not None:
                self._source, self._streak = source + 1, self._streak + 1
            else:
                self._follow(earlier)

    def guess(self, longest: int, break_even: float) -> list[int]:
        """As many tokens as are each likely enough to pay for their place in the batch."""
        if self._source is None:
            return []
        rate, n = max(self._hits / (self._guesses + 1), self._streak / (self._streak + 2)), 0
        while n < longest and rate ** (n + 1) > break_even:
            n += 1
        return self.following(n)

    def following(self, n: int) -> list[int]:
        return [] if self._source is None else self.tokens[self._source : self._source + n]

    def _follow(self, source: int | None) -> None:
        self._source, self._streak = source, 0
        if source is not None:
            before = range(_NGRAM + 1, min(source, _LOOK_BACK) + 1)
            matching = takewhile(lambda n: self.tokens[source - n] == self.tokens[-n], before)
            self._streak = len(list(matching))

    def _index_end(self) -> int | None:
        """Returns what followed the same last tokens before."""
        ngram = tuple(self.tokens[-_NGRAM:])
        earlier, self._followers[ngram] = self._followers.get(ngram), len(self.tokens)
        return earlier


class LookupDrafter:
    """Its costs are fixed, not timed, so that a request alone is batched the same each time."""

    def __init__(self) -> None:
        self._lookups: dict[int, tuple[object, Lookup]] = {}

    def draft(self, wishes: Sequence[Wish]) -> list[list[int]]:
        break_even = len(wishes) / (len(wishes) + _STEP_OVERHEAD)
        drafts = []
        for slot, params, longest in wishes:
            lookup = self._lookup(slot)
            draft = lookup.guess(longest, break_even)
            if len(draft) < 2:  # on a CPU, a batch of two takes twice as long as one token
                draft = []
            elif len(wishes) == 1:
                draft = lookup.following(_odd(len(draft), params.speculative_n_min, longest))
            drafts.append(draft)
        return drafts

    def _lookup(self, slot: Slot) -> Lookup:
        owner, lookup = self._lookups.get(slot.id, (None, None))
        if lookup is None or owner is not slot.cached:  # a new task, or a shifted context
            lookup = Lookup((slot.cached.tokens + slot.pending).tolist())
            self._lookups[slot.id] = slot.cached, lookup
        n = len(lookup.tokens)
        lookup.extend(slot.cached.tokens[n:] + slot.pending[max(n - slot.position, 0) :])
        return lookup


def _odd(n: int, least: int, most: int) -> int:
    """With its own token a lone stream then has an even batch. An odd one would take as long."""
    if n | 1 <= most:
        return n | 1
    return n - 1 if n > max(least, 2) else n


class ModelDrafter:
    """A small model follows each stream in a cache of its own, and runs ahead greedily."""

    def __init__(self, engine: Engine, n_slots: int) -> None:
        self._engine = engine
        self._cached = [token_array() for _ in range(n_slots)]

    def draft(self, wishes: Sequence[Wish]) -> list[list[int]]:
        drafts: dict[int, list[int]] = {wish.slot.id: [] for wish in wishes}
        by_slot = {wish.slot.id: wish for wish in wishes}
        chunks = self._catch_up([wish.slot for wish in wishes if wish.longest])
        while chunks:
            following = []
            for chunk, rows in self._run(chunks):
                wish, draft = by_slot[chunk.sequence], drafts[chunk.sequence]
                if chunk.n_outputs and _confidence(rows[0]) >= wish.params.speculative_p_min:
                    draft.append(int(rows[0].argmax()))
                    if len(draft) < wish.longest:
                        position = chunk.position + len(chunk.tokens)
                        following.append(Chunk(chunk.sequence, position, draft[-1:], 1))
            chunks = following
        return list(drafts.values())

    def _catch_up(self, slots: Sequence[Slot]) -> list[Chunk]:
        """One batch a step towards each stream's context. A stream not reached gets no draft."""
        chunks, room = [], self._engine.n_ubatch
        for slot in slots:
            context, cached = slot.cached.tokens + slot.pending, self._cached[slot.id]
            n = common_prefix(cached.tobytes(), context[:-1].tobytes())
            self._engine.cache.truncate(slot.id, n)
            del cached[n:]
            tokens = context[n : n + room].tolist()
            if tokens and max(tokens) < self._engine.vocabulary.size:
                chunks.append(Chunk(slot.id, n, tokens, int(n + len(tokens) == len(context))))
                room -= len(tokens)
        return chunks

    def _run(self, chunks: list[Chunk]) -> list[tuple[Chunk, np.ndarray]]:
        try:
            outputs = self._engine.run(Plan(chunks, ()))
        except CacheFull:
            for sequence, cached in enumerate(self._cached):
                self._engine.cache.clear(sequence)
                del cached[:]
            return []
        for chunk in chunks:
            self._cached[chunk.sequence].extend(chunk.tokens)
        return list(zip(chunks, outputs, strict=True))


def _confidence(logits: np.ndarray) -> float:
    return float(1 / np.exp(logits - logits.max()).sum())
