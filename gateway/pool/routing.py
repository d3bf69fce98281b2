"""Which worker and slot a task gets. Sets of workers are integers, as in the prefix index."""

from collections.abc import Sequence
from operator import attrgetter

from gateway.pool.members import Slot
from protocol.costs import Costs
from protocol.tokens import TOKEN_BYTES, common_prefix, count

_REPLY_STEPS = 128  # for which a new task is expected to share its worker's steps
_FEW_STREAMS = 8
# Moving a conversation adds work, and waiting behind a prompt only delays it. So a token that a
# worker has yet to compute counts for this share of one that it would have to compute again.
_BACKLOG_WEIGHT = 1 / 8
_SPARE_TOKENS = 32  # a slot whose last prompt differs by less is this conversation's own


def load_in_tokens(costs: Costs) -> int:
    """One more busy slot on a worker is as bad as computing this much of a prompt."""
    a_stream = (costs.step(_FEW_STREAMS) - costs.step(1)) / (_FEW_STREAMS - 1)
    return round(_REPLY_STEPS * min(max(a_stream / costs.prompt_token, 1), 4))


class Vacancies:
    """The workers that can take a task now, by their load in busy slots."""

    def __init__(self) -> None:
        self.all = 0
        self.load_in_tokens = _REPLY_STEPS  # until a worker tells its costs
        self._by_load: dict[int, int] = {}
        self._loads: dict[int, int] = {}
        self._last = 0

    def load_of(self, n_running: int, n_to_prefill: int) -> int:
        """Count a worker's unfinished prompts as further busy slots."""
        return n_running + int(_BACKLOG_WEIGHT * n_to_prefill / self.load_in_tokens)

    def set(self, worker: int, load: int | None) -> None:
        """A load of None means that it takes nothing."""
        if (before := self._loads.pop(worker, None)) is not None:
            self.all &= ~worker
            if others := self._by_load.pop(before) & ~worker:
                self._by_load[before] = others
        if load is not None:
            self.all |= worker
            self._loads[worker] = load
            self._by_load[load] = self._by_load.get(load, 0) | worker

    def best(self, matches: Sequence[tuple[int, int]]) -> int:
        """The place of the worker with the least to do: its load, less what it has cached."""
        loads = sorted(self._by_load)
        costs = []
        for n_cached, holders in matches:
            load = next(load for load in loads if self._by_load[load] & holders)
            costs.append((load * self.load_in_tokens - n_cached, self._by_load[load] & holders))
        equals = min(costs)[1]
        in_turn = equals >> self._last + 1 << self._last + 1 or equals
        self._last = (in_turn & -in_turn).bit_length() - 1
        return self._last


def choose_slot(free: Sequence[Slot], prompt: bytes) -> Slot:
    """The slot whose conversation this prompt continues, or else the one idle longest.

    Any choice finds the same cache, because a worker copies between slots. This one saves copies.
    """
    own, most = None, count(prompt) // 10
    for slot in free:
        # It must hold all but the last few tokens of its own prompt, and beat the best so far.
        least = max(most + 1, count(slot.prompt) - _SPARE_TOKENS + 1) * TOKEN_BYTES
        if least <= len(prompt) and slot.prompt.startswith(prompt[:least]):
            own, most = slot, common_prefix(slot.prompt, prompt)
    return own or min(free, key=attrgetter("used"))
