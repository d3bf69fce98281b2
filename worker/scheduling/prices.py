"""The price of a draft token, which decides whether drafting pays."""

from typing import NamedTuple

from protocol.costs import Costs

_AVERAGED_TOKENS = 16  # the price of one draft token is the mean over this many


class Prices(NamedTuple):
    """The time of one step of the running streams, and what each draft token adds to it."""

    n_streams: int
    step_seconds: float
    token_seconds: float

    @classmethod
    def of(cls, n_streams: int, costs: Costs, n_cells: int = 0) -> "Prices":
        """Return the prices for streams whose contexts have `n_cells` tokens in all."""
        plain = costs.step(n_streams, n_cells, n_cells)
        n_tokens = n_streams + _AVERAGED_TOKENS
        drafted = costs.step(n_tokens, n_cells * n_tokens // n_streams, n_cells)
        return cls(n_streams, plain, (drafted - plain) / _AVERAGED_TOKENS)

    @property
    def min_chance(self) -> float:
        """The chance of acceptance above which a draft token pays.

        It equals the tokens that plain steps make in that token's time: about 0 on an idle
        device, and 1 on a full one.
        """
        return self.token_seconds * self.n_streams / self.step_seconds
