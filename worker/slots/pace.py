"""How many prompt tokens a step may take, from how long steps have taken."""

from dataclasses import dataclass

_PAUSE_STEPS = 12  # a stream may be held up by this many plain steps' time, so prefill loses 1/12
_SHORTEST_PAUSE = 0.05
_QUIET_SECONDS = 1.0  # with no stream running: how long a new or cancelled task may go unseen
TILE = 64  # llama.cpp's fast attention on a CPU works on this many tokens at a time


@dataclass(slots=True)
class Pace:
    n_ubatch: int
    longest: float  # a step must stay well within the time after which a worker counts as hung
    step_seconds: float  # of a step that only decodes
    token_seconds: float  # of one prompt token

    def prefill_budget(self, streaming: bool) -> int:
        if streaming:
            pause = max(_PAUSE_STEPS * self.step_seconds, _SHORTEST_PAUSE)
            wanted = max(self._tokens_in(pause) // TILE, 1) * TILE
        else:
            wanted = max(self._tokens_in(_QUIET_SECONDS) // self.n_ubatch, 1) * self.n_ubatch
        return max(min(wanted, self._tokens_in(self.longest)), 1)

    def record(self, seconds: float, n_prefilled: int, budget: int) -> None:
        if not n_prefilled:
            self.step_seconds += (seconds - self.step_seconds) / 8
        elif n_prefilled >= min(budget, TILE // 2):
            self.token_seconds = max(seconds, 1e-6) / n_prefilled

    def _tokens_in(self, seconds: float) -> int:
        return int(seconds / self.token_seconds)
