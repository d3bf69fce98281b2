"""Chooses the worker and the slot for a task. Sets of workers are integers, as in prefixes.py."""

from collections.abc import Sequence
from operator import attrgetter

from gateway.pool.prefixes import Match
from gateway.pool.worker import Slot
from protocol.costs import Costs
from protocol.tokens import TOKEN_BYTES, common_prefix, count

_REPLY_STEPS = 128  # for which a new task is expected to share its worker's steps
_FEW_STREAMS = 8
# Moving a conversation adds work, and waiting behind a prompt only delays it. So a token that a
# worker has yet to compute counts for this share of one that it would have to compute again.
_BACKLOG_WEIGHT = 1 / 8
_TAIL_TOKENS = 32  # a prompt continues a slot's last one if it lacks fewer of that one's tokens


def slot_cost_in_tokens(costs: Costs) -> int:
    """Return how many tokens of prefill cost as much as one more busy slot on a worker."""
    stream_seconds = (costs.step(_FEW_STREAMS) - costs.step(1)) / (_FEW_STREAMS - 1)
    return round(_REPLY_STEPS * min(max(stream_seconds / costs.prompt_token, 1), 4))


class FreeWorkers:
    """The workers that can take a task now, grouped by their load in busy slots."""

    def __init__(self) -> None:
        self.all = 0
        self.slot_cost = _REPLY_STEPS  # in tokens; a worker's measured costs replace it
        self._by_load: dict[int, int] = {}
        self._loads: dict[int, int] = {}  # by worker
        self._last_chosen = 0

    def set_load(self, worker: int, n_running: int, n_to_prefill: int) -> None:
        """Add a worker, or update it. Its unfinished prompts count as further busy slots."""
        self.discard(worker)
        load = n_running + int(_BACKLOG_WEIGHT * n_to_prefill / self.slot_cost)
        self.all |= worker
        self._loads[worker] = load
        self._by_load[load] = self._by_load.get(load, 0) | worker

    def discard(self, worker: int) -> None:
        load = self._loads.pop(worker, None)
        if load is None:
            return
        self.all &= ~worker
        self._by_load[load] &= ~worker
        if not self._by_load[load]:
            del self._by_load[load]

    def choose(self, matches: Sequence[Match]) -> int:
        """Return the index of the worker with the least to do: its load, less what it has cached.

        Equal workers take turns.
        """
        loads = sorted(self._by_load)
        costs = []
        for n_cached, holders in matches:
            load = next(load for load in loads if self._by_load[load] & holders)
            costs.append((load * self.slot_cost - n_cached, self._by_load[load] & holders))
        _, best = min(costs)
        up_to_last_chosen = (2 << self._last_chosen) - 1
        later = best & ~up_to_last_chosen
        self._last_chosen = _lowest_index(later or best)
        return self._last_chosen


def choose_slot(free: Sequence[Slot], prompt: bytes) -> Slot:
    """Return the slot whose conversation this prompt continues, or else the one idle longest.

    Any choice finds the same cache, because a worker copies between slots. This one saves copies.
    """
    best = None
    n_common = count(prompt) // 10
    for slot in free:
        # It must match all but the last few tokens of its own prompt, and beat the best so far.
        n_bytes = max(n_common + 1, count(slot.prompt) - _TAIL_TOKENS + 1) * TOKEN_BYTES
        if n_bytes <= len(prompt) and slot.prompt.startswith(prompt[:n_bytes]):
            best = slot
            n_common = common_prefix(slot.prompt, prompt)
    return best or min(free, key=attrgetter("last_task_id"))


def _lowest_index(workers: int) -> int:
    lowest_bit = workers & -workers
    return lowest_bit.bit_length() - 1
