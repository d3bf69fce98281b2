"""What to decode in the next step: pure functions of the slots."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from protocol.tasks import Scales
from worker.engine.plan import Chunk, Plan
from worker.slots.pace import TILE
from worker.slots.slot import Phase, Slot

TURN_STEPS = 16  # switching adapters reserves the graph again, so a set keeps the engine a while


class Budget(NamedTuple):
    tokens: int
    prefill: int  # of those, how many may be prompt tokens
    outputs: int
    streams: bool = True  # these two are false in a step that leaves one kind of work out
    prompts: bool = True
    oldest_first: bool = False  # now and then, so that short prompts cannot starve a long one
    enough: float = math.inf  # a prompt that ends past so many tokens does not wait for another


class Turn(NamedTuple):
    """Which adapter set has the engine, and for how many steps it has had it."""

    scales: Scales = ()
    steps: int = 0


def next_turn(slots: Sequence[Slot], turn: Turn) -> Turn:
    wanted = {slot.key.scales for slot in slots if slot.running}
    if not wanted or (turn.scales in wanted and turn.steps < TURN_STEPS):
        return Turn(turn.scales, turn.steps + 1)
    return Turn(min((scales for scales in wanted if scales > turn.scales), default=min(wanted)), 1)


def taking_turns(budget: Budget, n_pending: int, n_spent: int) -> Budget:
    """For a CPU, where prompt tokens that share a batch with streams lose the fast attention.

    Prompts get steps of their own, until the tokens spent since the streams' last step use up the
    prefill budget. Less than a tile rides along with the streams.
    """
    left = budget.prefill - n_spent
    if n_spent and left < min(n_pending, TILE):
        return budget._replace(prompts=False)
    return budget._replace(prefill=left, streams=False) if n_pending >= TILE else budget


def schedule(slots: Sequence[Slot], scales: Scales, budget: Budget) -> Plan:
    """Every stream advances, then prompts share what is left, then drafts do."""
    running = [slot for slot in slots if slot.key.scales == scales]
    streams = [slot for slot in running if slot.phase is Phase.DECODE and budget.streams]
    prompts = [slot for slot in running if slot.phase is Phase.PREFILL and budget.prompts]
    tokens, outputs = budget.tokens - len(streams), budget.outputs - len(streams)
    chunks = []
    for slot, share in _shares(prompts, min(tokens, budget.prefill), budget):
        n = min(share, outputs) if slot.scores_prompt else share
        if n > 0 and outputs > 0:
            n_outputs = n if slot.scores_prompt else int(n == len(slot.pending))
            chunks.append(Chunk(slot.sequence, slot.position, slot.pending[:n].tolist(), n_outputs))
            tokens, outputs = tokens - n, outputs - n_outputs
    for slot in streams:
        # There are several when a schema forced them, or when a shifted context is computed again.
        own = slot.pending[: 1 + min(tokens, budget.prefill)].tolist()
        tokens -= len(own) - 1
        whole = len(own) == len(slot.pending)
        draft = slot.draft[: min(tokens, outputs)] if whole else []
        tokens, outputs = tokens - len(draft), outputs - len(draft)
        n_outputs = 1 + len(draft) if whole else 0
        chunks.append(Chunk(slot.sequence, slot.position, own + draft, n_outputs))
    return Plan(sorted(chunks), scales)


def _shares(prompts: list[Slot], tokens: int, budget: Budget) -> list[tuple[Slot, int]]:
    """Shortest first. A sliver of the next prompt would be computed slowly, so that one waits."""
    shares: list[tuple[Slot, int]] = []
    n_given = 0
    for slot in sorted(
        prompts, key=lambda s: (0 if budget.oldest_first else len(s.pending), s.task)
    ):
        share = min(tokens - n_given, _ahead(slot))
        if share >= TILE or share == _ahead(slot) or not shares:
            shares.append((slot, share))
            n_given += share
            if share == len(slot.pending) and n_given >= budget.enough:
                break
    return shares


def _ahead(slot: Slot) -> int:
    """How far a prompt may go in one chunk: to its end, or to its next checkpoint."""
    return min([len(slot.pending), *(mark - slot.position for mark in slot.marks)])
