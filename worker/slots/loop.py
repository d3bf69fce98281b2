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
    """Runs a worker's requests, one batch a step: schedule, decode, sample, and send the text."""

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
        settings = resources.settings
        self._link = link
        self._engine = engine
        self._costs = costs
        self._kv = kv
        self._drafter = drafter
        self._capabilities = engine.capabilities
        self._ending = resources.vocabulary.ending
        self._shifts = settings.context_shift

        interval = settings.stream_interval / 1000
        self._outbox = Outbox(link, kv, interval if shares_cores else 0.0, interval)
        self._background = Background(2 * self._capabilities.n_slots + 2)
        self._table = RequestTable(
            kv, folder, resources, self._outbox, self._background, drafter, encoder
        )
        self._stats = StepStats(settings.worker_timeout / 4, costs.step(1))
        self._clock = StepClock()
        self._turn = encoder.turns.for_loop if encoder else nullcontext

        self._sampled: list[RequestState] = []  # whose new tokens are not yet text
        self._next_batch: RunningBatch | None = None  # launched ahead, by the last step
        self._launches_ahead = self._capabilities.asynchronous
        self._busy_at = 0.0  # when a step last began with a request
        self._accepted = 0.0  # drafted tokens, for each stream in recent steps

    def step(self) -> None:
        if self._capabilities.asynchronous:
            self._step_overlapped()
        else:
            self._step_sync()

    def _step_sync(self) -> None:
        """Run a step on a CPU, where a launch returns only once its batch is decoded."""
        self._detokenize()
        batch = self._launch(self._schedule())
        self._admit_and_sample(batch, time.monotonic(), self._sample_sync)

    def _step_overlapped(self) -> None:
        """Run a step on a GPU. The last step's tokens become text while the device works."""
        batch = self._next_batch or self._launch(self._schedule())
        self._next_batch = None
        launched = time.monotonic()
        self._detokenize()
        self._admit_and_sample(batch, launched, self._sample_overlapped)

    def _admit_and_sample(
        self,
        batch: RunningBatch | None,
        launched: float,
        sample: Callable[[RunningBatch, float], None],
    ) -> None:
        """Send the output that is due, take in new tasks, and sample the batch's tokens."""
        self._outbox.send_if_due(batch.scheduled.prefill_seconds if batch else 0.0)
        if batch is None:
            self._admit(launched, wait_seconds=self._idle_seconds())
        elif self._must_sample_first(batch):
            sample(batch, launched)
            self._admit(launched)
        else:
            self._admit(launched)
            sample(batch, launched)

    def _admit(self, now: float, wait_seconds: float = 0.0) -> None:
        """Take in the gateway's new tasks, and move caches between the tiers."""
        self._table.admit(self._link.receive(wait_seconds, self._background.bell))
        if self._table.requests:
            self._busy_at = now
        if self._kv.is_busy:
            self._table.transfer(idle=now > self._busy_at + _QUIET_SECONDS)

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
        """Choose the next batch, and reserve its cells. If they lack, preempt a request."""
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
        """Draft tokens for the streams. One that has sat a step out keeps its draft."""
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
        """Turn the sampled tokens into text, and finish the requests that have ended."""
        sampled = self._sampled
        self._sampled = []
        for request in sampled:
            if request.sequence.phase is Phase.CACHED:  # it was cancelled or preempted meanwhile
                continue
            request.detokenize()
            if request.ended:
                self._table.end(request)
            else:
                self._outbox.gather(request)

    def _must_sample_first(self, batch: RunningBatch) -> bool:
        """Whether the batch has drafts in a cache that cannot rewind.

        A sliding window or a recurrent state can drop them only before anything else uses it.
        """
        if self._capabilities.rewinds:
            return False
        return any(request.sequence.has_guessed for request in batch.members)

    def _idle_seconds(self) -> float:
        """Return how long a step with no batch may wait for the gateway."""
        if self._table.has_backlog:
            return 0.0
        if self._kv.is_busy:
            return _TRANSFER_SECONDS
        due_in = self._outbox.due_in
        return IDLE_SECONDS if due_in is None else due_in

    def _sample_sync(self, batch: RunningBatch, decoded: float) -> None:
        batch.prepare(self._ending, asynchronous=False)
        self._drafter.study()
        outputs = self._engine.collect()
        batch.take_outputs(outputs)
        seconds, slowdown = self._clock.measure(batch, decoded, decoded)
        self._process(batch, outputs, seconds, slowdown)
        self._wait_for_slow_samples(batch)

    def _sample_overlapped(self, batch: RunningBatch, launched: float) -> None:
        """Sample a batch, and launch the next one behind it if that is known already.

        The device idles from `collect` until the next launch, so all else is done before or after.
        """
        batch.prepare(self._ending, asynchronous=not self._must_sample_first(batch))
        self._drafter.study()
        if self._runs_unattended(batch):
            self._process(batch, _NO_OUTPUTS, self._clock.expect(batch, self._stats.slowdown), None)
            return
        next_batch, outputs = self._await(batch)
        seconds, slowdown = self._clock.measure(batch, launched, batch.landed)
        self._process(batch, outputs, seconds, slowdown)
        if next_batch:
            self._next_batch = self._commit(next_batch)
        else:
            self._wait_for_slow_samples(batch)

    def _process(
        self, batch: RunningBatch, outputs: Outputs, seconds: float, slowdown: float | None
    ) -> None:
        """Record a batch's time, and give each request its tokens."""
        plan = batch.scheduled.plan
        self._stats = self._stats.after(batch.scheduled, seconds)
        if slowdown is not None:
            self._stats = self._stats._replace(slowdown=slowdown)
        self._outbox.decoded(plan.n_tokens, seconds)
        self._advance(batch, outputs)
        if self._drafter.uses_device:
            self._drafter.follow(plan, [request.sequence for request in batch.members])

    def _wait_for_slow_samples(self, batch: RunningBatch) -> None:
        """Wait a short while for the samples that threads take. A late one sits out a step."""
        if not batch.slow:
            return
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
                next_batch.scheduled.plan, partial(batch.sample_inputs, next_batch)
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
        if self._drafter.uses_device or self._must_sample_first(batch):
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
        """Return the streams' next batch, if the scheduler would choose the same.

        It is planned before their tokens are known, so a stream that ends wastes one.
        """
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
