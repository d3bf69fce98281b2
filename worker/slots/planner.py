"""All that goes into a step's plan: whose turn it is, drafts, and how much may be prefilled."""

import math
from collections.abc import Collection, Mapping, Sequence

from worker.engine.engine import Engine
from worker.engine.plan import Plan
from worker.settings.spec import Spec
from worker.slots.drafting import Drafter, Wish
from worker.slots.extend import shift_if_full
from worker.slots.generation import Generation
from worker.slots.pace import TILE, Pace
from worker.slots.packing import Packer
from worker.slots.scheduler import Budget, Turn, next_turn, schedule, taking_turns
from worker.slots.slot import Phase, Slot

_OLDEST_EVERY = 4  # prefill steps


class Planner:
    def __init__(
        self, slots: Sequence[Slot], engine: Engine, spec: Spec, drafter: Drafter | None
    ) -> None:
        self._engine, self._drafter = engine, drafter
        self._packer = None if spec.sizes.unified else Packer(slots, engine.cache)
        self._on_cpu = not spec.placement.devices
        most_tokens = engine.n_batch
        if spec.sizes.unified and engine.cache.window:
            # Planning a second physical batch purges cells that the first one still needs.
            most_tokens = max(engine.n_ubatch, spec.sizes.n_slots)
        # A CPU gains little from a batch of more than a tile for each thread.
        enough = TILE * spec.placement.threads if self._on_cpu else math.inf
        self._limits = Budget(most_tokens, most_tokens, engine.n_outputs, enough=enough)
        seconds = engine.warm_up()
        self._pace = Pace(engine.n_ubatch, spec.settings.worker_timeout / 4, seconds, seconds / 2)
        self._turn = Turn()
        self._shifts = spec.settings.context_shift
        self._last_budget = self._limits
        self._n_prefilled = 0  # tokens, in the last plan
        self._n_spent = 0  # the same, in all the plans that the streams have sat out
        self._n_prefills = 0  # plans

    def plan(self, generations: Mapping[Slot, Generation]) -> Plan:
        if self._packer:
            self._packer.pack()
        slots = list(generations)
        self._turn = next_turn(slots, self._turn)
        scales = self._turn.scales
        streams = {slot: own for slot, own in generations.items() if slot.phase is Phase.DECODE}
        prompts = [s for s in slots if s.phase is Phase.PREFILL and s.key.scales == scales]
        for slot, generation in streams.items() if self._shifts else ():
            shift_if_full(slot, generation, self._engine.cache)
        budget = self._last_budget = self._budget(prompts, streams)
        if self._drafter and streams and budget.streams:
            _draft(self._drafter, streams, budget.outputs - len(streams))
        plan = schedule(slots, scales, budget)
        self._n_prefilled = _n_tokens_of(prompts, plan) if prompts else 0
        return plan

    def record(self, seconds: float) -> None:
        """The last plan has run, and took so long."""
        self._pace.record(seconds, self._n_prefilled, self._last_budget.prefill)
        self._n_spent = 0 if self._last_budget.streams else self._n_spent + self._n_prefilled
        self._n_prefills += self._n_prefilled > 0

    def _budget(self, prompts: Sequence[Slot], streams: Collection[Slot]) -> Budget:
        if not prompts and all(len(slot.pending) == 1 for slot in streams):
            return self._limits
        budget = self._limits._replace(
            prefill=self._pace.prefill_budget(streaming=bool(streams)),
            oldest_first=self._n_prefills % _OLDEST_EVERY == _OLDEST_EVERY - 1,
        )
        if not (self._on_cpu and streams):
            return budget
        return taking_turns(budget, sum(len(slot.pending) for slot in prompts), self._n_spent)


def _n_tokens_of(slots: Sequence[Slot], plan: Plan) -> int:
    sequences = {slot.sequence for slot in slots}
    return sum(len(chunk.tokens) for chunk in plan.chunks if chunk.sequence in sequences)


def _draft(drafter: Drafter, streams: Mapping[Slot, Generation], most: int) -> None:
    wishes = [
        Wish(slot, own.task.params, min(own.task.params.speculative_n_max, own.room - 1, most))
        for slot, own in streams.items()
    ]
    for (slot, params, _), draft in zip(wishes, drafter.draft(wishes), strict=True):
        slot.draft = draft if len(draft) >= params.speculative_n_min else []
