"""Measured acceptance: how one source's guesses have fared in one stream."""

import math
from array import array

_LEARNING = 0.2  # how far one wholly unexpected outcome moves the logarithm of the trust
_MOST_TRUST = 30.0
_MEMORY = 0.9  # how much of the hit rate each new outcome leaves standing
_PATIENCE = 0.98  # and how much of its shortfall a step without a guess does


class AcceptanceStats:
    """A guess is judged whether or not it was drafted, so evidence costs nothing."""

    def __init__(self) -> None:
        self.hit_rate = 1.0
        self._trust = 1.0  # by which the odds that the source claims are multiplied
        self._position = 0
        self._guesses: list[tuple[int, float]] = []  # tokens from that position on, and chances

    def begin(self, context: "array[int]") -> None:
        """Judge the last guesses by what has come since. New ones follow this context."""
        came = context[self._position : self._position + len(self._guesses)]
        for (guess, chance), token in zip(self._guesses, came, strict=False):
            hit = guess == token
            trust = self._trust * math.exp(_LEARNING * (hit - chance))
            self._trust = min(max(trust, 1 / _MOST_TRUST), _MOST_TRUST)
            self.hit_rate += (hit - self.hit_rate) * (1 - _MEMORY)
            if not hit:
                break
        if not self._guesses:  # so that a source which was given up on is tried again
            self.hit_rate = 1 - (1 - self.hit_rate) * _PATIENCE
        self._position, self._guesses = len(context), []

    def guess(self, token: int, odds: float) -> float:
        """Returns the chance that it is right, if the guesses before it are."""
        odds *= self._trust
        self._guesses.append((token, chance := odds / (1 + odds)))
        return chance
