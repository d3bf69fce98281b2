"""Tokens that a task's rules forbid at the next place: all but a few, ends, or a word's last."""

from collections import defaultdict, deque
from itertools import islice

import numpy as np

from protocol.tasks import TokenRules
from protocol.tokens import unpack
from worker.engine.interface import Logits
from worker.engine.vocabulary import Vocabulary


class Bans:
    """Raises ValueError for a token that the vocabulary lacks."""

    def __init__(self, rules: TokenRules, vocabulary: Vocabulary) -> None:
        allowed, stops = unpack(rules.allowed), unpack(rules.stop_tokens)
        words = [unpack(word) for word in rules.banned_words if word]
        for tokens in (allowed, stops, *words):
            vocabulary.check(tokens)

        self._is_banned = None
        if allowed:
            self._is_banned = np.ones(vocabulary.size, np.bool_)
            self._is_banned[allowed] = False
        self._endings = [*vocabulary.ending, *stops]
        self._n_to_go = rules.min_tokens
        self._last_tokens: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        """Of the banned words, by the tokens before them."""
        for *beginning, last in words:
            self._last_tokens[tuple(beginning)].append(last)
        self._lengths = {len(beginning) for beginning in self._last_tokens}
        self._recent: deque[int] = deque(maxlen=max(self._lengths, default=0))

    def accept(self, token: int) -> None:
        self._n_to_go -= 1
        self._recent.append(token)

    def apply_to_row(self, row: Logits) -> None:
        if self._is_banned is not None:
            np.putmask(row, self._is_banned, -np.inf)
        if self._n_to_go > 0:
            row[self._endings] = -np.inf
        n_recent = len(self._recent)
        for length in self._lengths:
            beginning = tuple(islice(self._recent, max(n_recent - length, 0), None))
            if last_tokens := self._last_tokens.get(beginning):
                row[last_tokens] = -np.inf
