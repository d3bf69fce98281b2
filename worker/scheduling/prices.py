"""What a guess must gain to be worth its place in a step."""

from typing import NamedTuple

from protocol.costs import Costs

_GUESSES = 16  # over which the price of one is taken


class Prices(NamedTuple):
    n_streams: int
    step: float  # seconds, with no draft
    token: float  # seconds for each token more

    @classmethod
    def of(cls, n_streams: int, costs: Costs, n_cells: int = 0) -> "Prices":
        """`n_cells` is the sum of the streams' contexts."""
        step = costs.step(n_streams, n_cells, n_cells)
        n_tokens = n_streams + _GUESSES
        wider = costs.step(n_tokens, n_cells * n_tokens // n_streams, n_cells)
        return cls(n_streams, step, (wider - step) / _GUESSES)

    @property
    def least_chance(self) -> float:
        """The tokens that plain steps make in a guess's time: 0 on an idle device, 1 on a full."""
        return self.token * self.n_streams / self.step
