"""Measure how often one source's draft tokens are right in one stream."""

import math
from array import array

_LEARNING_RATE = 0.2  # how far one wholly unexpected outcome moves the logarithm of the trust
_MAX_TRUST = 30.0
_HIT_RATE_DECAY = 0.9  # how much of the hit rate each new outcome leaves standing
_MISS_RATE_DECAY = 0.98  # how much of the miss rate a step without a proposal leaves standing


class AcceptanceStats:
    """Corrects the chances that a source claims for its tokens, by how its earlier ones fared.

    A proposed token is compared with the output even if no step verified it, so evidence is free.
    """

    def __init__(self) -> None:
        self.hit_rate = 1.0
        self._trust = 1.0  # the factor for the odds that the source claims
        self._position = 0  # of the first proposed token
        self._proposed: list[tuple[int, float]] = []  # tokens and their chances

    def begin_draft(self, context: "array[int]") -> None:
        """Compare the last draft with the tokens that came, and begin one after this context."""
        actual = context[self._position : self._position + len(self._proposed)]
        for (proposed, chance), token in zip(self._proposed, actual, strict=False):
            outcome = 1.0 if proposed == token else 0.0
            trust = self._trust * math.exp(_LEARNING_RATE * (outcome - chance))
            self._trust = min(max(trust, 1 / _MAX_TRUST), _MAX_TRUST)
            self.hit_rate += (outcome - self.hit_rate) * (1 - _HIT_RATE_DECAY)
            if proposed != token:
                break
        if not self._proposed:  # a source that was given up on must be tried again some time
            self.hit_rate = 1 - (1 - self.hit_rate) * _MISS_RATE_DECAY
        self._position = len(context)
        self._proposed = []

    def add_token(self, token: int, odds: float) -> float:
        """Record a proposed token, and return its chance of being right if those before it are."""
        odds *= self._trust
        chance = odds / (1 + odds)
        self._proposed.append((token, chance))
        return chance
