"""What the next step decodes: streams, prompts, or both where that is cheaper than taking turns."""

from typing import NamedTuple

from protocol.costs import Costs
from protocol.tasks import Scales
from worker.engine.interface import UPLOAD_TOKENS, Capabilities
from worker.engine.plan import Chunk, Plan
from worker.scheduling.pacing import STREAMS_SHARE, longest_pause
from worker.scheduling.prompts import (
    ahead,
    awaits_encoding,
    in_whole_units,
    prompt_chunks,
    span_plan,
    tokens_within,
)
from worker.scheduling.sequence import Phase, Sequence
from worker.scheduling.shapes import BatchShape
from worker.scheduling.streams import WIDEST, stream_chunks

TURN_STEPS = 16  # switching adapters reserves the graph again, so a set keeps the engine a while
_QUIET_SECONDS = 1.0  # with no stream running: how long a new or cancelled task may go unseen
_OLDEST_EVERY = 4  # prefill steps, so that short prompts cannot starve a long one


class SchedulerOutput(NamedTuple):
    plan: Plan
    has_streams: bool = False
    prefill_seconds: float = 0.0  # by the cost model; 0 if it has no prompt


class StepStats(NamedTuple):
    """What the scheduler needs to know of the steps so far."""

    longest: float  # a step must stay well within the time after which a worker counts as hung
    stream_seconds: float  # of a step with only streams
    slowdown: float = 1.0  # of prefill, against the cost model
    step: int = 0
    scales: Scales = ()
    turn_steps: int = 0  # for which those adapters have had the engine
    n_prefills: int = 0
    last_prefill: int = 0  # the step
    paused: float = 0.0  # seconds of prefill since streams last ran
    n_tokens: int = 0  # of the last step
    owed: float = 0.0  # seconds that streams get after a prefill that outlasted their pause

    def after(self, decision: SchedulerOutput, seconds: float) -> "StepStats":
        step, scales = self.step + 1, decision.plan.scales
        turn_steps = self.turn_steps + 1 if scales == self.scales else 1
        stream_seconds, slowdown, paused = self.stream_seconds, self.slowdown, 0.0
        if not decision.prefill_seconds:
            stream_seconds += (seconds - stream_seconds) / 8
        elif not decision.has_streams:
            slowdown, paused = seconds / decision.prefill_seconds, self.paused + seconds
        owed = max(self.owed - seconds, 0.0)
        if decision.prefill_seconds and seconds > longest_pause(self.stream_seconds):
            owed = STREAMS_SHARE * seconds
        prefills = (self.n_prefills, self.last_prefill)
        prefills = (self.n_prefills + 1, step) if decision.prefill_seconds else prefills
        return StepStats(
            self.longest,
            stream_seconds,
            slowdown,
            step,
            scales,
            turn_steps,
            *prefills,
            paused,
            decision.plan.n_tokens,
            owed,
        )


def schedule(
    sequences: list[Sequence],
    recent: StepStats,
    costs: Costs,
    capabilities: Capabilities,
    n_free: int,
) -> SchedulerOutput:
    """Every plan is one pass, but for a lone prompt's. `n_free` counts the cache's free cells."""
    running = [s for s in sequences if s.phase is Phase.DECODE or s.phase is Phase.PREFILL]
    running = [s for s in running if not (s.spans and awaits_encoding(s))]
    scales = _whose_turn({s.key.scales for s in running}, recent)
    streams: list[Sequence] = []
    prompts: list[Sequence] = []
    for s in running:
        if s.key.scales == scales:
            # A long run of forced tokens, or a shifted context, is computed as a prompt is.
            streaming = s.phase is Phase.DECODE and len(s.tokens) - s.n_computed <= WIDEST
            (streams if streaming else prompts).append(s)
    flowing = (
        stream_chunks(streams, costs, capabilities, n_free, recent.n_tokens) if streams else []
    )
    _put_in_order(prompts, recent)
    if not prompts or not (
        budget := _prefill_budget(prompts[0], sequences, streams, recent, costs, capabilities)
    ):
        return SchedulerOutput(Plan(flowing, scales), has_streams=bool(flowing))
    if span := prompts[0].span_due:
        plan = span_plan(prompts[0], span, budget, capabilities)
        return SchedulerOutput(
            plan, False, BatchShape().with_chunks(plan.chunks).seconds(costs, capabilities)
        )
    prefill = prompt_chunks(prompts, budget, costs, capabilities)
    seconds = BatchShape().with_chunks(prefill).seconds(costs, capabilities)
    mixes = 0 < len(flowing) == len(streams) and _cheaper_together(
        flowing, prefill, costs, capabilities
    )
    return SchedulerOutput(Plan(sorted(prefill + flowing * mixes), scales), mixes, seconds)


def prompt_pass(
    sequences: list[Sequence], recent: StepStats, costs: Costs, capabilities: Capabilities
) -> SchedulerOutput | None:
    """Return the next step if it is sure to be one prompt's, whatever the streams now draw.

    That is one whole pass from the middle of a prompt, just after all streams have had their turn.
    """
    prompts = [s for s in sequences if s.phase is Phase.PREFILL]
    if not prompts or any(s.key.scales != recent.scales or s.spans for s in sequences):
        return None
    _put_in_order(prompts, recent)
    first, streams = prompts[0], [s for s in sequences if s.phase is Phase.DECODE]
    budget = _prefill_budget(first, sequences, streams, recent, costs, capabilities)
    if first.scores_prompt or first.n_pending <= capabilities.n_ubatch:
        return None
    if min(budget, ahead(first, capabilities)) < capabilities.n_ubatch:
        return None
    chunks = prompt_chunks([first], capabilities.n_ubatch, costs, capabilities)
    seconds = BatchShape().with_chunks(chunks).seconds(costs, capabilities)
    return SchedulerOutput(Plan(chunks, recent.scales), False, seconds)


def _put_in_order(prompts: list[Sequence], recent: StepStats) -> None:
    if recent.n_prefills % _OLDEST_EVERY == _OLDEST_EVERY - 1:
        prompts.sort(key=lambda s: s.task)
    else:
        prompts.sort(key=lambda s: (s.n_pending, s.task))


def _whose_turn(wanted: set[Scales], recent: StepStats) -> Scales:
    if not wanted or (recent.scales in wanted and recent.turn_steps < TURN_STEPS):
        return recent.scales
    return min((scales for scales in wanted if scales > recent.scales), default=min(wanted))


def _prefill_budget(
    first: Sequence,
    everyone: list[Sequence],
    streams: list[Sequence],
    recent: StepStats,
    costs: Costs,
    capabilities: Capabilities,
) -> int:
    """Prompt tokens for this step; none when it is the streams' turn."""

    def within(seconds: float) -> int:
        return tokens_within(seconds / recent.slowdown, first, costs)

    most = max(within(recent.longest), 1)
    pause = longest_pause(recent.stream_seconds)
    if not streams and any(s.phase is Phase.SAMPLING for s in everyone):
        return min(in_whole_units(within(pause), capabilities), most)
    if not streams:
        return min(
            in_whole_units(max(within(_QUIET_SECONDS), capabilities.n_ubatch), capabilities), most
        )
    if not recent.paused and any(s.last_step < recent.last_prefill for s in streams):
        return 0  # they take several passes, and not all have had theirs
    if capabilities.uploads_weights:
        is_streams_turn = recent.paused or recent.owed
        return (
            0 if is_streams_turn else min(_small_or_whole(first, pause, costs, capabilities), most)
        )
    left = within(pause - recent.paused)
    if recent.paused and left < min(
        ahead(first, capabilities), max(within(pause / 2), capabilities.tile)
    ):
        return 0  # a sliver would waste a pass
    return min(in_whole_units(left, capabilities), most)


def _small_or_whole(first: Sequence, pause: float, costs: Costs, capabilities: Capabilities) -> int:
    """Return the tokens that the CPU computes within a pause, or a whole pass if that is quicker.

    A pass that uploads weights takes much the same time for any number of tokens.
    """
    small = max((n for n in range(1, UPLOAD_TOKENS) if costs.step(n) <= pause), default=1)
    n_tokens = min(ahead(first, capabilities), capabilities.n_ubatch)
    in_small_chunks = n_tokens / small * costs.step(small)
    return small if in_small_chunks <= costs.step(n_tokens) else capabilities.n_ubatch


def _cheaper_together(
    first: list[Chunk], second: list[Chunk], costs: Costs, capabilities: Capabilities
) -> bool:
    one, other = BatchShape().with_chunks(first), BatchShape().with_chunks(second)
    both, n_outputs = one.with_chunks(second), sum(chunk.n_outputs for chunk in first + second)
    fits = (
        capabilities.unified
        and both.n_tokens <= capabilities.n_ubatch
        and n_outputs <= capabilities.n_outputs
    )
    return fits and both.seconds(costs, capabilities) < one.seconds(
        costs, capabilities
    ) + other.seconds(costs, capabilities)
