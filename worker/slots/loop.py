"""The main loop of a worker that generates text."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from protocol.costs import Costs
from worker.drafting.drafter import Drafter
from worker.engine.interface import Decoder, HostRows, Outputs
from worker.kv.manager import KvManager
from worker.kv.slot_folder import SlotFolder
from worker.link import IDLE_SECONDS, GatewayLink
from worker.sampling.draws import SampleRequest
from worker.scheduling.prices import Prices
from worker.scheduling.scheduler import SchedulerOutput, StepStats, schedule, schedule_prefill_ahead
from worker.scheduling.sequence import Phase
from worker.scheduling.streams import MAX_WIDTH, wider_would_pay
from worker.slots.background import Background
from worker.slots.batch import RunningBatch
from worker.slots.clock import StepClock
from worker.slots.media import MediaEncoder
from worker.slots.outbox import Outbox
from worker.slots.request_state import ModelResources, RequestState
from worker.slots.request_table import RequestTable

_SLOW_SAMPLE_WAIT = 0.1  # the share of a step for which other streams wait for slow samples
_QUIET_SECONDS = 0.05  # a loop counts as idle after this long with no request
_DRAFTS_PAY = 0.5  # above this many accepted tokens a stream and step, nothing is launched ahead
_TRANSFER_SECONDS = 0.001  # between polls of the threads that read and write the tiers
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
        shares_cores: bool,
        encoder: MediaEncoder | None,
    ) -> None:
        """`shares_cores` is for a decode on the CPU, whose threads all stall if one is held up."""
        settings = resources.settings
        self._link = link
        self._engine = engine
        self._costs = costs
        self._kv = kv
        self._drafter = drafter
        self._capabilities = engine.capabilities
        self._end_tokens = resources.vocabulary.ending
        self._shifts_context = settings.context_shift

        interval = settings.stream_interval / 1000
        self._outbox = Outbox(link, kv, interval if shares_cores else 0.0, interval)
        self._background = Background(2 * self._capabilities.n_slots + 2)
        self._table = RequestTable(
            kv, folder, resources, self._outbox, self._background, drafter, encoder
        )
        self._stats = StepStats(settings.worker_timeout / 4, costs.step(1))
        self._clock = StepClock()
        self._hold_cores = encoder.turns.for_loop if encoder else nullcontext

        self._sampled: list[RequestState] = []  # those whose new tokens are not yet text
        self._next_batch: RunningBatch | None = None  # launched ahead, by the last step
        # A draft model or an MTP head needs the device, and the outputs, between steps.
        self._launches_ahead = self._capabilities.asynchronous and not drafter.uses_device
        self._busy_at = 0.0  # when a step last began with a request
        self._mean_accepted = 0.0  # draft tokens, for each stream in recent steps

    def step(self) -> None:
        """Run one batch, or wait a moment for tasks if there is none to run."""
        if self._capabilities.asynchronous:
            self._step_overlapped()
        else:
            self._step_sync()

    def _step_sync(self) -> None:
        """Run a step on a CPU, where a launch returns only once its batch is decoded."""
        self._detokenize()
        scheduled = self._schedule()
        if not scheduled.plan.chunks:
            self._wait_for_tasks()
            return
        self._outbox.send_before_blocking(scheduled.prefill_seconds or self._stats.stream_seconds)
        batch = self._launch(scheduled)
        decoded_at = time.monotonic()
        self._outbox.send_if_due(scheduled.prefill_seconds)
        if self._must_sample_first(batch):
            self._sample_sync(batch, decoded_at)
            self._admit(decoded_at)
        else:
            self._admit(decoded_at)
            self._sample_sync(batch, decoded_at)

    def _step_overlapped(self) -> None:
        """Run a step on a GPU. The last step's tokens become text while the device works."""
        batch = self._next_batch
        self._next_batch = None
        if batch is None:
            scheduled = self._schedule()
            if not scheduled.plan.chunks:
                self._wait_for_tasks()
                return
            batch = self._launch(scheduled)
        launched_at = time.monotonic()
        self._detokenize()
        self._outbox.send_if_due(batch.scheduled.prefill_seconds)
        if self._must_sample_first(batch):
            self._sample_overlapped(batch, launched_at)
            self._admit(launched_at)
        else:
            self._admit(launched_at)
            self._sample_overlapped(batch, launched_at)

    def hand_over(self, meanwhile: Callable[[], None]) -> None:
        """Write all caches to the shared tiers, for other workers, calling `meanwhile` as it waits.

        Running tasks stop, and get no final result.
        """
        self._launches_ahead = False
        if self._next_batch:
            self.step()  # a state that cannot be rewound must end before the last token
        self._detokenize()
        self._outbox.send_before_blocking(math.inf)
        for request in self._table.requests.values():
            self._kv.release(request.sequence)
        self._kv.flush(meanwhile)

    def _wait_for_tasks(self) -> None:
        """Run a step that has no batch: send what is due, and wait for something to do."""
        now = time.monotonic()
        self._clock.reset()
        self._detokenize()
        self._outbox.send_if_due(0.0)
        due_in = self._outbox.due_in
        if self._table.has_backlog:
            self._admit(now)
        elif self._kv.is_busy:
            self._admit(now, _TRANSFER_SECONDS)
        else:
            self._admit(now, IDLE_SECONDS if due_in is None else due_in)

    def _admit(self, now: float, wait_seconds: float = 0.0) -> None:
        """Take in the gateway's new tasks, and move caches between the tiers."""
        self._table.admit(self._link.receive(wait_seconds, self._background.wakeup_fd))
        if self._table.requests:
            self._busy_at = now
        if self._kv.is_busy:
            self._table.transfer_caches(idle=now > self._busy_at + _QUIET_SECONDS)

    def _schedule(self) -> SchedulerOutput:
        """Choose the next batch and reserve its cells, preempting requests if too few are free."""
        requests = self._table.requests.values()
        self._kv.pack()
        streams = [request for request in requests if request.sequence.phase is Phase.DECODE]
        if self._shifts_context:
            for request in streams:
                if cut := request.plan_context_shift():
                    self._kv.shift(request.sequence, *cut)
        self._draft(streams)
        while True:
            sequences = [request.sequence for request in requests]
            scheduled = schedule(
                sequences, self._stats, self._costs, self._capabilities, self._kv.n_free
            )
            if self._kv.reserve(scheduled.plan.n_tokens):
                return scheduled
            if self._sampled:
                self._detokenize()  # some may have finished, which frees their cells
            else:
                self._table.preempt_youngest()

    def _draft(self, streams: list[RequestState]) -> None:
        """Draft tokens for the streams. One that has sat a step out keeps its draft."""
        capabilities = self._capabilities
        n_verifiable = min(capabilities.n_outputs_each, capabilities.max_draft_width, MAX_WIDTH) - 1
        due = []
        for request in streams:
            # GBNF is checked beside later steps, and by then only a plain cache can still rewind.
            may_draft = capabilities.rewinds or not request.sampler.gbnf_checker
            request.sequence.may_draft = may_draft
            drafts = request.drafts
            if drafts.n_generated != request.n_generated:
                drafts.n_generated = request.n_generated
                drafts.set_limits(n_verifiable if may_draft else 0, request.n_tokens_left)
                due.append(drafts)
        if due:
            n_cells = sum([request.sequence.n_computed for request in streams])
            self._drafter.draft(due, Prices.of(len(streams), self._costs, n_cells))

    def _launch(self, scheduled: SchedulerOutput) -> RunningBatch:
        if self._capabilities.pipelined and scheduled.has_streams:
            self._engine.cache.wait()  # or a prompt's last passes would count as the streams' time
        with self._hold_cores():
            batch = self._build_batch(scheduled)
            self._engine.launch(scheduled.plan)
        self._commit(batch)
        return batch

    def _build_batch(self, scheduled: SchedulerOutput) -> RunningBatch:
        by_id = {request.sequence.id: request for request in self._table.requests.values()}
        return RunningBatch(scheduled, [by_id[chunk.sequence] for chunk in scheduled.plan.chunks])

    def _commit(self, batch: RunningBatch) -> None:
        """Record in each sequence and in the KV manager that the batch has been launched."""
        for request, chunk in zip(batch.requests, batch.scheduled.plan.chunks, strict=True):
            request.sequence.last_step = self._stats.step + 1
            self._kv.commit(request.sequence, chunk)
            if batch.scheduled.plan.media:
                self._table.encode_next_media(request)

    def _detokenize(self) -> None:
        """Turn the sampled tokens into text, and finish the requests that have ended."""
        sampled = self._sampled
        self._sampled = []
        for request in sampled:
            if request.sequence.phase is Phase.CACHED:  # it was cancelled or preempted meanwhile
                continue
            request.detokenize()
            if request.finished:
                self._table.finish(request)
            else:
                self._outbox.add_output(request)

    def _must_sample_first(self, batch: RunningBatch) -> bool:
        """Return whether the batch has drafts in a cache that cannot rewind.

        A sliding window or a recurrent state can drop them only before anything else uses it.
        """
        if self._capabilities.rewinds:
            return False
        return any(request.sequence.has_draft_cells for request in batch.requests)

    def _sample_sync(self, batch: RunningBatch, decoded_at: float) -> None:
        batch.prepare_samples(self._end_tokens, overlaps=False)
        self._drafter.index_replies()
        outputs = self._engine.collect()
        batch.take_outputs(outputs)
        seconds, slowdown = self._clock.measure(batch, decoded_at, decoded_at)
        self._process_outputs(batch, outputs, seconds, slowdown)
        self._wait_for_slow_samples(batch)

    def _sample_overlapped(self, batch: RunningBatch, launched_at: float) -> None:
        """Sample a batch, and launch the next one behind it if that is known already.

        The device idles from `collect` until the next launch, so all else is done before or after.
        """
        batch.prepare_samples(self._end_tokens, overlaps=not self._must_sample_first(batch))
        self._drafter.index_replies()
        if self._launches_ahead and batch.is_partial_prefill:
            # Nothing waits for it, so llama.cpp builds the next graph and masks while it runs.
            seconds = self._clock.estimate(batch, self._stats.slowdown)
            self._process_outputs(batch, _NO_OUTPUTS, seconds, None)
            return
        next_batch = self._launch_ahead(batch)
        if next_batch:
            outputs = _NO_OUTPUTS  # that launch has sampled them, and then overwritten them
        else:
            outputs = self._engine.collect()
            batch.take_outputs(outputs)
        seconds, slowdown = self._clock.measure(batch, launched_at, batch.ended_at)
        self._process_outputs(batch, outputs, seconds, slowdown)
        if next_batch:
            self._commit(next_batch)
            self._next_batch = next_batch
        else:
            self._wait_for_slow_samples(batch)

    def _launch_ahead(self, batch: RunningBatch) -> RunningBatch | None:
        """Launch and return the next batch, if it can be planned before this one is sampled."""
        if not self._launches_ahead:
            return None
        if next_batch := self._plan_decode_ahead(batch):
            sample = partial(batch.sample_inputs, next_batch)
            self._engine.launch_ahead(next_batch.scheduled.plan, sample)
        elif next_batch := self._plan_prefill_ahead(batch):
            sample = partial(batch.sample_before, next_batch)
            self._engine.launch_prompt_ahead(next_batch.scheduled.plan, sample)
        return next_batch

    def _plan_decode_ahead(self, batch: RunningBatch) -> RunningBatch | None:
        """Return the streams' next batch, if the scheduler would choose the same.

        It is planned before their tokens are known, so a stream that ends wastes one.
        """
        if self._mean_accepted > _DRAFTS_PAY:
            return None
        if self._table.requests.keys() != {request.task.id for request in batch.requests}:
            return None
        next_batch = batch.plan_next_decode(self._capabilities)
        if next_batch is None:
            return None
        self._draft(next_batch.requests)
        streams = [request.sequence for request in next_batch.requests]
        if wider_would_pay(streams, self._costs, self._capabilities, self._kv.n_free):
            return None
        for sequence in streams:
            if sequence.phase is Phase.SAMPLING:
                self._kv.trim(sequence)  # drop its last padding token
        return next_batch if self._kv.reserve(len(streams)) else None

    def _plan_prefill_ahead(self, batch: RunningBatch) -> RunningBatch | None:
        """Return a prompt's pass that follows the streams' step. Its masks take long to fill."""
        if not (self._engine.decodes_ahead and batch.is_plain_decode):
            return None
        if self._must_sample_first(batch):
            return None
        sequences = [request.sequence for request in self._table.requests.values()]
        stats = self._stats.after(batch.scheduled, self._stats.stream_seconds)
        scheduled = schedule_prefill_ahead(sequences, stats, self._costs, self._capabilities)
        if scheduled is None or not self._kv.reserve(scheduled.plan.n_tokens):
            return None
        return self._build_batch(scheduled)

    def _process_outputs(
        self, batch: RunningBatch, outputs: Outputs, seconds: float, slowdown: float | None
    ) -> None:
        """Record a batch's time, and give each request its tokens."""
        plan = batch.scheduled.plan
        self._stats = self._stats.after(batch.scheduled, seconds)
        if slowdown is not None:
            self._stats = self._stats._replace(slowdown=slowdown)
        self._outbox.record_step(plan.n_tokens, seconds)

        for request, rows in batch.prompts:
            request.record_prefill([outputs.row(row).copy() for row in rows])
            self._sampled.append(request)
        batch.draws.finish(outputs)
        for request, sample in batch.samples.items():
            self._apply_sample(request, sample)
        if batch.samples:
            n_accepted = sum([sample.n_accepted for sample in batch.samples.values()])
            self._mean_accepted += (n_accepted / len(batch.samples) - self._mean_accepted) / 4
        for request, sample in batch.slow_samples.items():
            request.sequence.phase = Phase.SAMPLING
            apply = partial(self._apply_sample, request)
            self._background.start(request.task.id, partial(batch.sample_slowly, sample), apply)
        if self._drafter.uses_device:
            self._drafter.observe_step(plan, [request.sequence for request in batch.requests])

    def _apply_sample(self, request: RequestState, sample: SampleRequest) -> None:
        request.sequence.phase = Phase.DECODE
        request.append_sample(sample)
        self._kv.trim(request.sequence)
        self._sampled.append(request)

    def _wait_for_slow_samples(self, batch: RunningBatch) -> None:
        """Wait a short while for the samples that threads take. A late one sits out a step."""
        if not batch.slow_samples:
            return
        seconds = self._stats.stream_seconds
        if batch.samples:
            seconds *= _SLOW_SAMPLE_WAIT
        self._background.wait([request.task.id for request in batch.slow_samples], seconds)
        self._table.finish_background()
