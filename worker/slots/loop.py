"""The slot loop of a worker that generates text."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from protocol.costs import Costs
from worker.drafting.drafter import Drafter
from worker.engine.interface import Decoder, HostRows, Outputs
from worker.kv.files import SlotFolder
from worker.kv.manager import KvManager
from worker.link import IDLE_SECONDS, GatewayLink
from worker.sampling.draws import SampleRequest
from worker.scheduling.prices import Prices
from worker.scheduling.scheduler import SchedulerOutput, StepStats, prompt_pass, schedule
from worker.scheduling.sequence import Phase
from worker.scheduling.streams import WIDEST, wider_would_pay
from worker.slots.background import Background
from worker.slots.batch import RunningBatch
from worker.slots.clock import StepClock
from worker.slots.media import MediaEncoder
from worker.slots.outbox import Outbox
from worker.slots.request_state import ModelResources, RequestState
from worker.slots.request_table import RequestTable

_SLOW_DRAWS = 0.1  # of a step: how long quick draws wait for slow ones, which else sit one out
_QUIET_SECONDS = 0.05  # with no task, after which a loop counts as idle
_DRAFTS_PAY = 0.5  # accepted tokens a stream and step; above it, each step waits for its drafts
_TRANSFER_SECONDS = 0.001  # between looks at the threads that read and write the tiers
_NO_OUTPUTS: Outputs = HostRows([])


class SlotLoop:
    def __init__(
        self,
        link: GatewayLink,
        engine: Decoder,
        costs: Costs,
        kv: KvManager,
        folder: SlotFolder,
        resources: ModelResources,
        drafter: Drafter,
        *,
        shares_cores: bool = False,
        encoder: MediaEncoder | None = None,
    ) -> None:
        """`shares_cores` is for a decode whose threads all stall if one loses its core."""
        self._link, self._engine, self._costs, self._kv = link, engine, costs, kv
        self._capabilities, self._drafter, settings = (
            engine.capabilities,
            drafter,
            resources.settings,
        )
        self._ending, self._shifts = resources.vocabulary.ending, settings.context_shift
        interval = settings.stream_interval / 1000
        self._outbox = Outbox(link, kv, interval * shares_cores, interval)
        self._background = Background(2 * self._capabilities.n_slots + 2)
        self._table = RequestTable(
            kv, folder, resources, self._outbox, self._background, drafter, encoder
        )
        self._stats = StepStats(settings.worker_timeout / 4, costs.step(1))
        self._turn = encoder.turns.for_loop if encoder else nullcontext
        self._sampled: list[RequestState] = []
        # One that was launched before the last step's tokens were processed.
        self._next_batch: RunningBatch | None = None
        self._launches_ahead, self._busy_at = self._capabilities.asynchronous, 0.0
        self._clock = StepClock()
        self._accepted = 0.0  # drafted tokens, for each stream in recent steps

    def step(self) -> None:
        if not self._capabilities.asynchronous:
            self._detokenize()  # there will be no time while the engine works
        batch, self._next_batch = self._next_batch or self._launch(self._schedule()), None
        launched = time.monotonic()
        self._detokenize()
        self._outbox.send_if_due(batch.scheduled.prefill_seconds if batch else 0.0)
        idle_seconds = self._idle_seconds(batch)
        if batch and self._must_settle(batch):
            self._sample(batch, launched)
            batch = None
        self._table.admit(self._link.receive(idle_seconds, self._background.bell))
        self._busy_at = launched if self._table.requests else self._busy_at
        if self._kv.is_busy:
            self._table.transfer(idle=launched > self._busy_at + _QUIET_SECONDS)
        if batch:
            self._sample(batch, launched)

    def hand_over(self, meanwhile: Callable[[], None]) -> None:
        """Leave all that it holds to the other workers. Running tasks stop, and are not ended."""
        self._launches_ahead = False
        if self._next_batch:
            self.step()  # a state that cannot be rewound must end before the last token
        self._detokenize()
        self._outbox.send_before(math.inf)
        for request in self._table.requests.values():
            self._kv.release(request.sequence)
        self._kv.flush(meanwhile)

    def _schedule(self) -> SchedulerOutput:
        """A plan whose cells are free."""
        requests = self._table.requests
        self._kv.pack()
        streams = [
            request for request in requests.values() if request.sequence.phase is Phase.DECODE
        ]
        for request in streams if self._shifts else ():
            if span := request.shift():
                self._kv.shift(request.sequence, *span)
        self._draft(streams)
        while True:
            sequences = [request.sequence for request in requests.values()]
            scheduled = schedule(
                sequences, self._stats, self._costs, self._capabilities, self._kv.n_free
            )
            if self._kv.reserve(scheduled.plan.n_tokens):
                return scheduled
            if self._sampled:
                self._detokenize()  # some may have ended
            else:
                self._table.preempt_youngest()

    def _draft(self, streams: list[RequestState]) -> None:
        """A stream that has sat a step out keeps its draft."""
        capabilities, due = self._capabilities, []
        most = min(capabilities.n_outputs_each, capabilities.widest_guess, WIDEST) - 1
        for request in streams:
            # GBNF is judged beside later steps, by when only a plain cache can still go back.
            request.sequence.may_guess = capabilities.rewinds or not request.sampler.judge
            if (drafts := request.drafts).drafted_at != request.n_generated:
                drafts.drafted_at = request.n_generated
                drafts.limit(most * request.sequence.may_guess, request.room)
                due.append(drafts)
        if due:
            n_cells = sum([request.sequence.n_computed for request in streams])
            self._drafter.draft(due, Prices.of(len(streams), self._costs, n_cells))

    def _launch(self, scheduled: SchedulerOutput) -> RunningBatch | None:
        if not scheduled.plan.chunks:
            self._clock.reset()
            return None
        if not self._capabilities.asynchronous:
            self._outbox.send_before(scheduled.prefill_seconds or self._stats.stream_seconds)
        if self._capabilities.pipelined and scheduled.has_streams:
            self._engine.cache.wait()  # or a prompt's last passes would count as their time
        by_id = {request.sequence.id: request for request in self._table.requests.values()}
        with self._turn():
            batch = RunningBatch(
                scheduled, [by_id[chunk.sequence] for chunk in scheduled.plan.chunks]
            )
            self._engine.launch(scheduled.plan)
        return self._commit(batch)

    def _commit(self, batch: RunningBatch) -> RunningBatch:
        for request, chunk in zip(batch.members, batch.scheduled.plan.chunks, strict=True):
            request.sequence.last_step = self._stats.step + 1
            self._kv.commit(request.sequence, chunk)
            if batch.scheduled.plan.media:
                self._table.supply(request)
        return batch

    def _detokenize(self) -> None:
        sampled, self._sampled = self._sampled, []
        for request in sampled:
            if request.sequence.phase is not Phase.CACHED:
                request.detokenize()
                (self._table.end if request.ended else self._outbox.gather)(request)

    def _must_settle(self, batch: RunningBatch) -> bool:
        """A window or a recurrent state can drop its guesses only before anything else uses it."""
        return not self._capabilities.rewinds and any(
            request.sequence.has_guessed for request in batch.members
        )

    def _idle_seconds(self, batch: RunningBatch | None) -> float:
        if batch or self._table.has_backlog:
            return 0.0
        if self._kv.is_busy:
            return _TRANSFER_SECONDS
        return IDLE_SECONDS if (due_in := self._outbox.due_in) is None else due_in

    def _sample(self, batch: RunningBatch, launched: float) -> None:
        """The device idles from `collect` until the next launch, so little is left for then."""
        beside = self._capabilities.asynchronous and not self._must_settle(batch)
        batch.prepare(self._ending, asynchronous=beside)
        self._drafter.study()
        if self._runs_unattended(batch):
            next_batch, outputs = None, _NO_OUTPUTS
            seconds, slowdown = self._clock.expect(batch, self._stats.slowdown), None
        else:
            next_batch, outputs = self._await(batch)
            ended = batch.landed if self._capabilities.asynchronous else launched
            seconds, slowdown = self._clock.measure(batch, launched, ended)
        self._stats = self._stats.after(batch.scheduled, seconds)
        if slowdown is not None:
            self._stats = self._stats._replace(slowdown=slowdown)
        self._outbox.decoded(batch.scheduled.plan.n_tokens, seconds)
        self._advance(batch, outputs)
        if self._drafter.uses_device:
            self._drafter.follow(
                batch.scheduled.plan, [request.sequence for request in batch.members]
            )
        if next_batch:
            self._next_batch = self._commit(next_batch)
        elif batch.slow:
            seconds = self._stats.stream_seconds * (_SLOW_DRAWS if batch.quick else 1)
            self._background.wait([request.task.id for request in batch.slow], seconds)
            self._table.finish_background()

    def _runs_unattended(self, batch: RunningBatch) -> bool:
        """Whether it is a chunk with no outputs, which the next step can be launched behind.

        llama.cpp then builds that step's graph and masks while the device works.
        """
        plan = batch.scheduled.plan
        if not self._launches_ahead or self._drafter.uses_device or plan.media:
            return False
        return not (batch.scheduled.has_streams or any(chunk.n_outputs for chunk in plan.chunks))

    def _await(self, batch: RunningBatch) -> tuple[RunningBatch | None, Outputs]:
        """Wait for a step, and launch the next behind it if that is known already.

        Returns that next step, or else the outputs.
        """
        if next_batch := self._streams_after(batch):
            self._engine.launch_behind(
                next_batch.scheduled.plan, partial(batch.tokens_for, next_batch)
            )
        elif next_batch := self._prompt_after(batch):
            self._engine.launch_prompt_behind(
                next_batch.scheduled.plan, partial(batch.pick, next_batch)
            )
        else:
            batch.take_outputs(outputs := self._engine.collect())
            return None, outputs
        return next_batch, _NO_OUTPUTS

    def _prompt_after(self, batch: RunningBatch) -> RunningBatch | None:
        """Return a prompt's pass that follows the streams' step. Its masks take long to fill."""
        if not (self._launches_ahead and self._engine.decodes_ahead and batch.needs_only_picks):
            return None
        if self._drafter.uses_device or self._must_settle(batch):
            return None
        running = self._table.requests.values()
        recent = self._stats.after(batch.scheduled, self._stats.stream_seconds)
        scheduled = prompt_pass(
            [request.sequence for request in running], recent, self._costs, self._capabilities
        )
        if not (scheduled and self._kv.reserve(scheduled.plan.n_tokens)):
            return None
        [chunk] = scheduled.plan.chunks
        return RunningBatch(
            scheduled, [request for request in running if request.sequence.id == chunk.sequence]
        )

    def _streams_after(self, batch: RunningBatch) -> RunningBatch | None:
        """The next step, if the scheduler would agree. A stream that ends wastes a token."""
        if not self._launches_ahead or self._drafter.uses_device or self._accepted > _DRAFTS_PAY:
            return None
        if self._table.requests.keys() != {request.task.id for request in batch.members}:
            return None
        if not (next_batch := batch.next_batch(self._capabilities)):
            return None
        self._draft(next_batch.members)
        streams = [request.sequence for request in next_batch.members]
        if wider_would_pay(streams, self._costs, self._capabilities, self._kv.n_free):
            return None
        for sequence in streams:
            if sequence.phase is Phase.SAMPLING:
                self._kv.trim(sequence)  # its last filler
        return next_batch if self._kv.reserve(len(streams)) else None

    def _advance(self, batch: RunningBatch, outputs: Outputs) -> None:
        for request, rows in batch.prompts:
            request.prefilled([outputs.row(row).copy() for row in rows])
            self._sampled.append(request)
        batch.draws.finish(outputs)
        for request, draw in batch.quick.items():
            self._take(request, draw)
        if batch.quick:
            accepted = sum([draw.n_accepted for draw in batch.quick.values()]) / len(batch.quick)
            self._accepted += (accepted - self._accepted) / 4
        for request, draw in batch.slow.items():
            request.sequence.phase = Phase.SAMPLING
            self._background.start(
                request.task.id, batch.slow_work(request), partial(self._take, request, draw)
            )

    def _take(self, request: RequestState, draw: SampleRequest, _: None = None) -> None:
        request.sequence.phase = Phase.DECODE
        request.take(draw)
        self._kv.trim(request.sequence)
        self._sampled.append(request)
