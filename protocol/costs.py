"""A worker's cost model, which the scheduler, the KV manager and the gateway's routing use."""

from bisect import bisect_left
from dataclasses import dataclass

HOST_SECONDS = 2e-4  # about what the loop spends on a step, however small


@dataclass(frozen=True, slots=True)
class Costs:
    """The seconds that work takes on one worker, as it measured them when it loaded the model."""

    batches: tuple[tuple[int, float], ...]  # tokens and seconds, with no context; smallest first
    cell: float = 0.0  # for one token to attend to one cell
    reshape: float = 0.0  # for a batch of another shape than the last
    copy: float = 0.0  # for any copy of a state to or from the host
    copy_byte: float = 0.0  # for each byte of such a copy
    token_bytes: int = 0  # of a saved state, without a recurrent state or a window
    cell_read: float = 0.0  # for a sequence to read one cell, which all its tokens in a step share

    @property
    def prompt_token(self) -> float:
        """The seconds that one prompt token takes in the largest batch, with no context."""
        n, seconds = self.batches[-1]
        return seconds / n

    def step(self, n_tokens: int, n_checks: int = 0, n_read: int = 0) -> float:
        """Estimate a step's seconds. A check is one token attending to one of `n_read` cells."""
        index = bisect_left(self.batches, (n_tokens,))
        if index == len(self.batches):
            seconds = n_tokens * self.prompt_token
        else:  # interpolate between the two nearest batches that were measured
            n_low, low = self.batches[index - 1] if index else (0, 0.0)
            n_high, high = self.batches[index]
            seconds = low + (high - low) * (n_tokens - n_low) / (n_high - n_low)
        return HOST_SECONDS + seconds + max(n_checks * self.cell, n_read * self.cell_read)

    def prefill_seconds(self, start: int, end: int) -> float:
        """Estimate the seconds to prefill a prompt from position `start` to `end`."""
        return (end - start) * (self.prompt_token + self.cell * (start + end) / 2)

    def copy_seconds(self, n_bytes: int, n_copies: int = 1) -> float:
        """Estimate the seconds to copy states between the device and the host."""
        return n_copies * self.copy + n_bytes * self.copy_byte

    def worth_copying(self, n_bytes: int, n_copies: int, start: int, end: int) -> bool:
        """Return whether a copy beats prefilling `start` to `end`, which takes at least a step."""
        return self.copy_seconds(n_bytes, n_copies) < HOST_SECONDS + self.prefill_seconds(
            start, end
        )
