"""Masks for `allowed_token_ids`, `min_tokens` and `bad_words`."""

from collections import defaultdict, deque
from itertools import islice

import numpy as np

from protocol.tasks import TokenRules
from protocol.tokens import unpack
from worker.engine.interface import Logits
from worker.engine.vocabulary import Vocabulary


class Bans:
    """The tokens that a task's rules forbid next. An unknown token in them raises ValueError."""

    def __init__(self, rules: TokenRules, vocabulary: Vocabulary) -> None:
        allowed = unpack(rules.allowed)
        stops = unpack(rules.stop_tokens)
        words = [unpack(word) for word in rules.banned_words if word]
        for tokens in (allowed, stops, *words):
            vocabulary.check(tokens)

        self._is_banned = None
        if allowed:
            self._is_banned = np.ones(vocabulary.size, np.bool_)
            self._is_banned[allowed] = False
        self._end_tokens = [*vocabulary.ending, *stops]
        self._n_before_end = rules.min_tokens
        # The last token of a banned word is banned after the word's other tokens.
        self._banned_after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *prefix, last in words:
            self._banned_after[tuple(prefix)].append(last)
        self._prefix_lengths = {len(prefix) for prefix in self._banned_after}
        self._recent: deque[int] = deque(maxlen=max(self._prefix_lengths, default=0))

    def accept(self, token: int) -> None:
        self._n_before_end -= 1
        self._recent.append(token)

    def apply_to_row(self, row: Logits) -> None:
        if self._is_banned is not None:
            np.putmask(row, self._is_banned, -np.inf)
        if self._n_before_end > 0:
            row[self._end_tokens] = -np.inf
        n_recent = len(self._recent)
        for length in self._prefix_lengths:
            prefix = tuple(islice(self._recent, max(n_recent - length, 0), None))
            if banned := self._banned_after.get(prefix):
                row[banned] = -np.inf
