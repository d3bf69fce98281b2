"""All that goes into a step's plan: whose turn it is, drafts, and how much may be prefilled."""

from collections.abc import Mapping, Sequence

from worker.engine.engine import Engine
from worker.engine.plan import Plan
from worker.settings.spec import Spec
from worker.slots.drafting import Drafter, Wish
from worker.slots.extend import shift_if_full
from worker.slots.generation import Generation
from worker.slots.pace import TILE, Pace
from worker.slots.packing import Packer
from worker.slots.scheduler import Budget, Turn, next_turn, schedule
from worker.slots.slot import Phase, Slot

_OLDEST_EVERY = 4  # prefill steps


class Planner:
    def __init__(
        self, slots: Sequence[Slot], engine: Engine, spec: Spec, drafter: Drafter | None
    ) -> None:
        self._engine, self._drafter = engine, drafter
        self._packer = None if spec.sizes.unified else Packer(slots, engine.cache)
        # On a CPU, prompt tokens that share a batch with streams lose the fast attention, or pay
        # for the streams' contexts too. Two steps are then much quicker than one.
        self._alternates = not spec.placement.devices
        self._most_tokens = engine.n_batch
        if spec.sizes.unified and engine.cache.window:
            # Planning a second physical batch purges cells that the first one still needs.
            self._most_tokens = max(engine.n_ubatch, spec.sizes.n_slots)
        seconds = engine.warm_up()
        self._pace = Pace(engine.n_ubatch, spec.settings.worker_timeout / 4, seconds, seconds / 2)
        self._turn = Turn()
        self._shifts = spec.settings.context_shift
        self._prefill_budget = self._n_prefilled = self._n_prefills = 0

    def plan(self, generations: Mapping[Slot, Generation]) -> Plan:
        if self._packer:
            self._packer.pack()
        slots = list(generations)
        self._turn = next_turn(slots, self._turn)
        streams = [slot for slot in slots if slot.phase is Phase.DECODE]
        for slot in streams if self._shifts else ():
            shift_if_full(slot, generations[slot], self._engine.cache)
        if len(streams) < len(slots):
            self._prefill_budget = self._pace.prefill_budget(streaming=bool(streams))
        oldest_first = self._n_prefills % _OLDEST_EVERY == _OLDEST_EVERY - 1
        budget = Budget(
            self._most_tokens,
            self._prefill_budget,
            self._engine.n_outputs,
            oldest_first=oldest_first,
        )
        prompts = [
            s for s in slots if s.phase is Phase.PREFILL and s.key.scales == self._turn.scales
        ]
        if self._alternates and streams and sum(len(slot.pending) for slot in prompts) >= TILE:
            just_prefilled = self._n_prefilled > 0
            budget = budget._replace(streams=just_prefilled, prompts=not just_prefilled)
        if self._drafter and streams and budget.streams:
            _draft(
                self._drafter,
                {slot: generations[slot] for slot in streams},
                budget.outputs - len(streams),
            )
        plan = schedule(slots, self._turn.scales, budget)
        prefilling = {slot.sequence for slot in prompts}
        self._n_prefilled = sum(len(c.tokens) for c in plan.chunks if c.sequence in prefilling)
        self._n_prefills += self._n_prefilled > 0
        return plan

    def record(self, seconds: float) -> None:
        """How long the last plan took."""
        self._pace.record(seconds, self._n_prefilled, self._prefill_budget)


def _draft(drafter: Drafter, streams: Mapping[Slot, Generation], most: int) -> None:
    wishes = [
        Wish(slot, own.task.params, min(own.task.params.speculative_n_max, own.room - 1, most))
        for slot, own in streams.items()
    ]
    for (slot, params, _), draft in zip(wishes, drafter.draft(wishes), strict=True):
        slot.draft = draft if len(draft) >= params.speculative_n_min else []
