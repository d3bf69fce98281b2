"""Guess the next tokens, so that one step can check several.

A guess is kept only if the sampler picks that very token, with the random numbers it would have
used anyway. So a draft changes how fast the output comes, and never what it is.
"""

from collections.abc import Iterable
from itertools import count, takewhile
from typing import NamedTuple, Protocol

import numpy as np

from protocol.params import Params
from protocol.tokens import common_prefix
from worker.engine.interface import Decoder, Logits
from worker.engine.plan import Chunk, Plan
from worker.scheduling.sequence import Draft, Sequence, token_array

_NGRAM = 3
_LOOK_BACK = 48  # tokens; a longer match is no better evidence
_MEMORY = 0.9  # how much of the record of hits and misses each new guess leaves standing
_HOPELESS = 0.1  # a guess that is less likely is not worth the scheduler's time


class Wish(NamedTuple):
    """A stream that could use a draft."""

    sequence: Sequence
    params: Params
    longest: int

    @property
    def least(self) -> int:
        return self.params.speculative_n_min


class Drafter(Protocol):
    @property
    def uses_device(self) -> bool: ...

    def read(self, sequence: Sequence) -> None:
        """There is time to study this prompt, while the device computes it."""

    def draft(self, wishes: list[Wish]) -> list[Draft | None]:
        """The scheduler takes as much of each as it expects to pay."""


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

    def extend(self, tokens: Iterable[int]) -> None:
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

    def guess(self, longest: int, least: int = 1) -> Draft | None:
        if (source := self._source) is None or longest < 1:
            return None
        rate = max(self._hits / (self._guesses + 1), self._streak / (self._streak + 2))
        if rate <= _HOPELESS:
            return None
        tokens = self.tokens[source : source + longest]
        if min(tokens, default=0) < 0:  # an image follows
            tokens = list(takewhile((0).__le__, tokens))
        return Draft(tokens, rate, least) if tokens else None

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
    uses_device = False

    def __init__(self) -> None:
        self._lookups: dict[int, tuple[Sequence, Lookup]] = {}  # by slot

    def read(self, sequence: Sequence) -> None:
        self._lookup(sequence)

    def draft(self, wishes: list[Wish]) -> list[Draft | None]:
        return [self._lookup(wish.sequence).guess(wish.longest, wish.least) for wish in wishes]

    def _lookup(self, sequence: Sequence) -> Lookup:
        owner, lookup = self._lookups.get(sequence.slot, (None, None))
        tokens = sequence.tokens
        # A new task, or a shifted context.
        if not lookup or owner is not sequence or len(lookup.tokens) > len(tokens):
            lookup = Lookup(tokens.tolist())
            self._lookups[sequence.slot] = sequence, lookup
        lookup.extend(tokens[len(lookup.tokens) :])
        return lookup


class ModelDrafter:
    """A small model follows each stream in a cache of its own, and runs ahead greedily."""

    uses_device = True

    def __init__(self, engine: Decoder, n_vocab: int) -> None:
        self._engine, self._n_vocab = engine, n_vocab
        self._cached = [token_array() for _ in range(engine.capabilities.n_slots)]

    def read(self, sequence: Sequence) -> None:
        """It would have to wait for the device."""

    def draft(self, wishes: list[Wish]) -> list[Draft | None]:
        drafts: dict[int, list[int]] = {wish.sequence.slot: [] for wish in wishes}
        by_slot = {wish.sequence.slot: wish for wish in wishes}
        chunks = self._catch_up([wish.sequence for wish in wishes if wish.longest > 0])
        while chunks:
            following = []
            for chunk, row in self._run(chunks):
                wish, draft = by_slot[chunk.sequence], drafts[chunk.sequence]
                if _confidence(row) >= wish.params.speculative_p_min:
                    draft.append(int(row.argmax()))
                    if len(draft) < wish.longest:
                        position = chunk.position + len(chunk.tokens)
                        following.append(Chunk(chunk.sequence, position, draft[-1:], 1))
            chunks = following
        # The user's threshold has chosen these, and their cost is paid.
        return [
            Draft(own, 1.0, by_slot[slot].least) if own else None for slot, own in drafts.items()
        ]

    def _catch_up(self, sequences: list[Sequence]) -> list[Chunk]:
        """One batch a step towards each stream's context. A stream not reached gets no draft."""
        chunks, room = [], self._engine.capabilities.n_ubatch
        for sequence in sequences:
            context, cached = sequence.tokens, self._cached[sequence.slot]
            n = common_prefix(cached.tobytes(), context[:-1].tobytes())
            self._engine.cache.truncate(sequence.slot, n)
            del cached[n:]
            tokens = context[n : n + room].tolist()
            if tokens and 0 <= min(tokens) <= max(tokens) < self._n_vocab:
                chunks.append(Chunk(sequence.slot, n, tokens, int(n + len(tokens) == len(context))))
                room -= len(tokens)
        return chunks

    def _run(self, chunks: list[Chunk]) -> list[tuple[Chunk, Logits]]:
        """Those that have an output, with it. This cache shares no prefix, so it may fill first."""
        plan = Plan(chunks, ())
        if sum(map(len, self._cached)) + plan.n_tokens > self._engine.capabilities.n_cells:
            for slot, cached in enumerate(self._cached):
                self._engine.cache.clear(slot)
                del cached[:]
            return []
        self._engine.launch(plan)
        outputs = self._engine.collect()
        for chunk in chunks:
            self._cached[chunk.sequence].extend(chunk.tokens)
        answered = [chunk for chunk in chunks if chunk.n_outputs]
        return [(chunk, outputs.row(row)) for row, chunk in enumerate(answered)]


def _confidence(logits: Logits) -> float:
    return float(1 / np.exp(logits - logits.max()).sum())
