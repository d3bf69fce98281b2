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
from worker.sampling.draws import Draw
from worker.scheduling.prices import Prices
from worker.scheduling.scheduler import Decision, Recent, prompt_pass, schedule
from worker.scheduling.sequence import Phase
from worker.scheduling.streams import WIDEST, wider_would_pay
from worker.slots.background import Background
from worker.slots.clock import StepClock
from worker.slots.continuation import Continuation, Language
from worker.slots.flight import Flight
from worker.slots.media import MediaEncoder
from worker.slots.outbox import Outbox
from worker.slots.roster import Roster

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
        language: Language,
        drafter: Drafter,
        *,
        shares_cores: bool = False,
        encoder: MediaEncoder | None = None,
    ) -> None:
        """`shares_cores` is for a decode whose threads all stall if one loses its core."""
        self._link, self._engine, self._costs, self._kv = link, engine, costs, kv
        self._can, self._drafter, settings = engine.capabilities, drafter, language.settings
        self._ending, self._shifts = language.vocabulary.ending, settings.context_shift
        interval = settings.stream_interval / 1000
        self._outbox = Outbox(link, kv, interval * shares_cores, interval)
        self._background = Background(2 * self._can.n_slots + 2)
        self._roster = Roster(
            kv, folder, language, self._outbox, self._background, drafter, encoder
        )
        self._recent = Recent(settings.worker_timeout / 4, costs.step(1))
        self._turn = encoder.turns.for_loop if encoder else nullcontext
        self._unspelled: list[Continuation] = []
        self._sequel: Flight | None = None  # launched before the last step's tokens were booked
        self._launches_ahead, self._busy_at = self._can.asynchronous, 0.0
        self._clock = StepClock()
        self._accepted = 0.0  # drafted tokens, for each stream in recent steps

    def step(self) -> None:
        if not self._can.asynchronous:
            self._spell()  # there will be no time while the engine works
        flight, self._sequel = self._sequel or self._launch(self._decide()), None
        launched = time.monotonic()
        self._spell()
        self._outbox.send_if_due(flight.decision.prefill_seconds if flight else 0.0)
        idle_seconds = self._idle_seconds(flight)
        if flight and self._must_settle(flight):
            self._land(flight, launched)
            flight = None
        self._roster.admit(self._link.receive(idle_seconds, self._background.bell))
        self._busy_at = launched if self._roster.continuations else self._busy_at
        if self._kv.is_busy:
            self._roster.transfer(idle=launched > self._busy_at + _QUIET_SECONDS)
        if flight:
            self._land(flight, launched)

    def hand_over(self, meanwhile: Callable[[], None]) -> None:
        """Leave all that it holds to the other workers. Running tasks stop, and are not ended."""
        self._launches_ahead = False
        if self._sequel:
            self.step()  # a state that cannot be rewound must end before the last token
        self._spell()
        self._outbox.send_before(math.inf)
        for own in self._roster.continuations.values():
            self._kv.release(own.sequence)
        self._kv.flush(meanwhile)

    def _decide(self) -> Decision:
        """A plan whose cells are free."""
        continuations = self._roster.continuations
        self._kv.pack()
        streams = [own for own in continuations.values() if own.sequence.phase is Phase.DECODE]
        for own in streams if self._shifts else ():
            if span := own.shift():
                self._kv.shift(own.sequence, *span)
        self._draft(streams)
        while True:
            sequences = [own.sequence for own in continuations.values()]
            decision = schedule(sequences, self._recent, self._costs, self._can, self._kv.n_free)
            if self._kv.reserve(decision.plan.n_tokens):
                return decision
            if self._unspelled:
                self._spell()  # some may have ended
            else:
                self._roster.preempt_youngest()

    def _draft(self, streams: list[Continuation]) -> None:
        """A stream that has sat a step out keeps its draft."""
        can, due = self._can, []
        most = min(can.n_outputs_each, can.widest_guess, WIDEST) - 1
        for own in streams:
            # GBNF is judged beside later steps, by when only a plain cache can still go back.
            own.sequence.may_guess = can.rewinds or not own.sampler.judge
            if (drafts := own.drafts).drafted_at != own.n_generated:
                drafts.drafted_at = own.n_generated
                drafts.limit(most * own.sequence.may_guess, own.room)
                due.append(drafts)
        if due:
            n_cells = sum([own.sequence.n_computed for own in streams])
            self._drafter.draft(due, Prices.of(len(streams), self._costs, n_cells))

    def _launch(self, decision: Decision) -> Flight | None:
        if not decision.plan.chunks:
            self._clock.reset()
            return None
        if not self._can.asynchronous:
            self._outbox.send_before(decision.prefill_seconds or self._recent.stream_seconds)
        if self._can.pipelined and decision.has_streams:
            self._engine.cache.wait()  # or a prompt's last passes would count as their time
        by_id = {own.sequence.id: own for own in self._roster.continuations.values()}
        with self._turn():
            flight = Flight(decision, [by_id[chunk.sequence] for chunk in decision.plan.chunks])
            self._engine.launch(decision.plan)
        return self._commit(flight)

    def _commit(self, flight: Flight) -> Flight:
        for own, chunk in zip(flight.members, flight.decision.plan.chunks, strict=True):
            own.sequence.last_step = self._recent.step + 1
            self._kv.commit(own.sequence, chunk)
            if flight.decision.plan.media:
                self._roster.supply(own)
        return flight

    def _spell(self) -> None:
        unspelled, self._unspelled = self._unspelled, []
        for own in unspelled:
            if own.sequence.phase is not Phase.CACHED:
                own.spell()
                (self._roster.end if own.ended else self._outbox.gather)(own)

    def _must_settle(self, flight: Flight) -> bool:
        """A window or a recurrent state can drop its guesses only before anything else uses it."""
        return not self._can.rewinds and any(own.sequence.has_guessed for own in flight.members)

    def _idle_seconds(self, flight: Flight | None) -> float:
        if flight or self._roster.has_backlog:
            return 0.0
        if self._kv.is_busy:
            return _TRANSFER_SECONDS
        return IDLE_SECONDS if (due_in := self._outbox.due_in) is None else due_in

    def _land(self, flight: Flight, launched: float) -> None:
        """The device idles from `collect` until the next launch, so little is left for then."""
        beside = self._can.asynchronous and not self._must_settle(flight)
        flight.prepare(self._ending, asynchronous=beside)
        self._drafter.study()
        if self._runs_unattended(flight):
            sequel, outputs = None, _NO_OUTPUTS
            seconds, slowdown = self._clock.expect(flight, self._recent.slowdown), None
        else:
            sequel, outputs = self._await(flight)
            ended = flight.landed if self._can.asynchronous else launched
            seconds, slowdown = self._clock.measure(flight, launched, ended)
        self._recent = self._recent.after(flight.decision, seconds)
        if slowdown is not None:
            self._recent = self._recent._replace(slowdown=slowdown)
        self._outbox.decoded(flight.decision.plan.n_tokens, seconds)
        self._advance(flight, outputs)
        if self._drafter.uses_device:
            self._drafter.follow(flight.decision.plan, [own.sequence for own in flight.members])
        if sequel:
            self._sequel = self._commit(sequel)
        elif flight.slow:
            seconds = self._recent.stream_seconds * (_SLOW_DRAWS if flight.quick else 1)
            self._background.wait([own.task.id for own in flight.slow], seconds)
            self._roster.finish_background()

    def _runs_unattended(self, flight: Flight) -> bool:
        """Whether it is a chunk with no outputs, which the next step can be launched behind.

        llama.cpp then builds that step's graph and masks while the device works.
        """
        plan = flight.decision.plan
        if not self._launches_ahead or self._drafter.uses_device or plan.media:
            return False
        return not (flight.decision.has_streams or any(chunk.n_outputs for chunk in plan.chunks))

    def _await(self, flight: Flight) -> tuple[Flight | None, Outputs]:
        """Wait for a step, and launch the next behind it if that is known already.

        Returns that next step, or else the outputs.
        """
        if sequel := self._sequel_of(flight):
            self._engine.launch_behind(sequel.decision.plan, partial(flight.tokens_for, sequel))
        elif sequel := self._prompt_after(flight):
            self._engine.launch_prompt_behind(sequel.decision.plan, partial(flight.pick, sequel))
        else:
            flight.take_outputs(outputs := self._engine.collect())
            return None, outputs
        return sequel, _NO_OUTPUTS

    def _prompt_after(self, flight: Flight) -> Flight | None:
        """Return a prompt's pass that follows the streams' step. Its masks take long to fill."""
        if not (self._launches_ahead and self._engine.decodes_ahead and flight.needs_only_picks):
            return None
        if self._drafter.uses_device or self._must_settle(flight):
            return None
        running = self._roster.continuations.values()
        recent = self._recent.after(flight.decision, self._recent.stream_seconds)
        decision = prompt_pass([own.sequence for own in running], recent, self._costs, self._can)
        if not (decision and self._kv.reserve(decision.plan.n_tokens)):
            return None
        [chunk] = decision.plan.chunks
        return Flight(decision, [own for own in running if own.sequence.id == chunk.sequence])

    def _sequel_of(self, flight: Flight) -> Flight | None:
        """The next step, if the scheduler would agree. A stream that ends wastes a token."""
        if not self._launches_ahead or self._drafter.uses_device or self._accepted > _DRAFTS_PAY:
            return None
        if self._roster.continuations.keys() != {own.task.id for own in flight.members}:
            return None
        if not (sequel := flight.sequel(self._can)):
            return None
        self._draft(sequel.members)
        streams = [own.sequence for own in sequel.members]
        if wider_would_pay(streams, self._costs, self._can, self._kv.n_free):
            return None
        for sequence in streams:
            if sequence.phase is Phase.SAMPLING:
                self._kv.trim(sequence)  # its last filler
        return sequel if self._kv.reserve(len(streams)) else None

    def _advance(self, flight: Flight, outputs: Outputs) -> None:
        for own, rows in flight.prompts:
            own.prefilled([outputs.row(row).copy() for row in rows])
            self._unspelled.append(own)
        flight.draws.finish(outputs)
        for own, draw in flight.quick.items():
            self._take(own, draw)
        if flight.quick:
            accepted = sum([draw.n_accepted for draw in flight.quick.values()]) / len(flight.quick)
            self._accepted += (accepted - self._accepted) / 4
        for own, draw in flight.slow.items():
            own.sequence.phase = Phase.SAMPLING
            self._background.start(
                own.task.id, flight.slow_work(own), partial(self._take, own, draw)
            )

    def _take(self, own: Continuation, draw: Draw, _: None = None) -> None:
        own.sequence.phase = Phase.DECODE
        own.take(draw)
        self._kv.trim(own.sequence)
        self._unspelled.append(own)
