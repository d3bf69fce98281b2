"""The slot loop of a worker that generates text."""

import time

from protocol.model import ModelInfo
from protocol.results import (
    Cancelled,
    Failure,
    Preempted,
    Progress,
    PromptScores,
    Result,
    SlotErased,
)
from protocol.tasks import Cancel, Completion, SlotErase, SlotRestore, SlotSave, Task
from worker.engine.candidates import Logits
from worker.engine.engine import Engine
from worker.engine.plan import CacheFull, Chunk, Plan
from worker.link import Link
from worker.settings.spec import Spec
from worker.slots.drafting import Drafter
from worker.slots.extend import extend
from worker.slots.generation import Generation
from worker.slots.outbox import Outbox
from worker.slots.planner import Planner
from worker.slots.reuse import Reuse
from worker.slots.shelf import Shelf
from worker.slots.slot import CacheKey, Phase, Slot, token_array
from worker.slots.store import SlotStore


class SlotLoop:
    def __init__(
        self,
        link: Link,
        engine: Engine,
        info: ModelInfo,
        spec: Spec,
        store: SlotStore,
        drafter: Drafter | None,
    ) -> None:
        self._link, self._engine, self._info, self._settings = link, engine, info, spec.settings
        self._store = store
        self._slots = [Slot(id, sequence=id) for id in range(info.n_slots)]
        self._generations: dict[Slot, Generation] = {}  # oldest first
        self._reuse = Reuse(
            self._slots,
            engine.cache,
            Shelf(spec.shelf_bytes),
            spec.settings.n_checkpoints,
            not spec.placement.devices,
        )
        self._planner = Planner(self._slots, engine, spec, drafter)
        decodes_on_cores = spec.placement.threads > 1 and not spec.placement.devices
        interval = spec.settings.stream_interval / 1000 if decodes_on_cores else 0.0
        self._outbox = Outbox(link, self._slots, self._reuse.held, interval)

    def step(self) -> None:
        for task in self._link.receive(wait=not self._generations):
            self._admit(task)
        self._place()
        plan = self._planner.plan(self._generations)
        seconds = self._run(plan) if plan.chunks else 0.0
        self._outbox.end_step(seconds)

    def _admit(self, task: Task) -> None:
        self._outbox.caches_changed = True
        try:
            match task:
                case Completion():
                    self._start(task)
                case Cancel():
                    for slot in [slot for slot in self._generations if task.ends(slot.task)]:
                        self._release(slot)
                    self._outbox.add(Cancelled(task.id))
                case SlotSave():
                    self._outbox.add(self._store.save(task, self._slots[task.slot]))
                case SlotRestore():
                    self._outbox.add(self._store.restore(task, self._slots[task.slot]))
                case SlotErase():
                    self._outbox.add(SlotErased(task.id, self._slots[task.slot].position))
                    self._reuse.erase(self._slots[task.slot])
                case _:
                    raise ValueError(f"a worker that generates takes no {type(task).__name__} task")
        except (ValueError, OSError) as error:
            self._outbox.add(Failure(task.id, str(error), isinstance(error, ValueError)))

    def _start(self, task: Completion) -> None:
        generation = Generation(task, self._engine, self._info, self._settings)
        slot = self._slots[task.slot]
        self._generations[slot] = generation
        slot.phase, slot.task, slot.key = Phase.WAITING, task.id, CacheKey(task.scales, task.salt)
        slot.pending.extend(generation.opening)
        slot.scores_prompt = task.score_prompt

    def _place(self) -> None:
        waiting = [
            (slot, generation.task.params.cache_prompt and not slot.scores_prompt)
            for slot, generation in self._generations.items()
            if slot.phase is Phase.WAITING
        ]
        for slot in self._reuse.place(waiting) if waiting else ():
            self._generations[slot].n_cached = slot.position
            self._outbox.caches_changed = True

    def _run(self, plan: Plan) -> float:
        started = time.monotonic()
        try:
            outputs = self._engine.run(plan)
        except CacheFull:
            self._make_room()
            return 0.0
        seconds = time.monotonic() - started
        self._outbox.decoded(plan.n_tokens, seconds)
        self._planner.record(seconds)
        by_sequence = {slot.sequence: slot for slot in self._generations}
        for chunk, rows in zip(plan.chunks, outputs, strict=True):
            self._advance(by_sequence[chunk.sequence], chunk, rows)
        return seconds

    def _advance(self, slot: Slot, chunk: Chunk, rows: Logits) -> None:
        generation = self._generations[slot]
        draft = chunk.tokens[len(slot.pending) :]
        slot.consume(len(chunk.tokens) - len(draft))
        if slot.phase is Phase.PREFILL:
            self._prefilled(slot, generation, chunk, rows)
        if slot.pending:
            return
        try:
            extend(slot, generation, self._engine.cache, draft, rows[-1 - len(draft) :])
        except ValueError as error:
            self._reuse.erase(slot)
            self._release(slot, Failure(slot.task, str(error), bad_input=True))
            return
        self._outbox.gather(generation)
        if generation.ended:
            self._release(slot)

    def _prefilled(self, slot: Slot, generation: Generation, chunk: Chunk, rows: Logits) -> None:
        now = time.monotonic()
        self._reuse.checkpoint(slot)
        if slot.scores_prompt:
            generation.score_prompt(chunk.position, rows)
        self._outbox.add(
            Progress(slot.task, generation.n_cached, slot.position, now - generation.since)
        )
        if not slot.pending:
            slot.phase, generation.since = Phase.DECODE, now
            if slot.scores_prompt:
                self._outbox.add(PromptScores(slot.task, tuple(generation.prompt_scores)))

    def _make_room(self) -> None:
        """The shared cache is full. Free what no task is using, or else preempt the youngest."""
        self._outbox.caches_changed = True
        if self._reuse.make_room():
            return
        *others, youngest = (slot for slot in self._generations if slot.running)
        self._reuse.evict(youngest)
        full = Failure(youngest.task, "the KV cache cannot hold this task alone", bad_input=False)
        self._release(youngest, Preempted(youngest.task) if others else full)

    def _release(self, slot: Slot, *results: Result) -> None:
        self._outbox.collect(self._generations.pop(slot))
        self._outbox.add(*results)
        slot.phase, slot.pending, slot.draft, slot.marks = Phase.IDLE, token_array(), [], set()
