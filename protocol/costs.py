"""What work costs on one worker, in seconds, as it measured when it loaded."""

from bisect import bisect_left
from dataclasses import dataclass

HOST_SECONDS = 2e-4  # about what the loop spends on a step, however small


@dataclass(frozen=True, slots=True)
class Costs:
    batches: tuple[tuple[int, float], ...]  # tokens and seconds, with no context; smallest first
    cell: float = 0.0  # for one token to attend to one cell
    reshape: float = 0.0  # for a batch of another shape than the last
    copy: float = 0.0  # for any copy of a state to or from the host,
    copy_byte: float = 0.0  # and for each of its bytes
    token_bytes: int = 0  # of a saved state, without a recurrent state or a window
    cell_read: float = 0.0  # for a sequence to read one cell, which all its tokens in a step share

    @property
    def prompt_token(self) -> float:
        n, seconds = self.batches[-1]
        return seconds / n

    def step(self, n_tokens: int, n_checks: int = 0, n_read: int = 0) -> float:
        """Return a step's time. A check is one token's look at one of the `n_read` cells."""
        at = bisect_left(self.batches, (n_tokens,))
        if at == len(self.batches):
            seconds = n_tokens * self.prompt_token
        else:
            (low, least), (high, most) = self.batches[at - 1] if at else (0, 0.0), self.batches[at]
            seconds = least + (most - least) * (n_tokens - low) / (high - low)
        return HOST_SECONDS + seconds + max(n_checks * self.cell, n_read * self.cell_read)

    def computing(self, start: int, end: int) -> float:
        """The tokens of a prompt between these positions."""
        return (end - start) * (self.prompt_token + self.cell * (start + end) / 2)

    def copying(self, n_bytes: int, n_copies: int = 1) -> float:
        return n_copies * self.copy + n_bytes * self.copy_byte

    def worth_copying(self, n_bytes: int, n_copies: int, start: int, end: int) -> bool:
        """Rather than computing these positions, which takes a step at the least."""
        return self.copying(n_bytes, n_copies) < HOST_SECONDS + self.computing(start, end)
