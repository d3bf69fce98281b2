"""Choose what the next step decodes: streams, prompts, or both if that beats taking turns."""

from typing import NamedTuple

from protocol.costs import Costs
from protocol.tasks import Scales
from worker.engine.interface import UPLOAD_TOKENS, Capabilities
from worker.engine.plan import Chunk, Plan
from worker.scheduling.pacing import STREAMS_SHARE, longest_pause
from worker.scheduling.prompts import max_chunk_tokens, prompt_chunks, span_plan
from worker.scheduling.sequence import Phase, Sequence
from worker.scheduling.shapes import batch_seconds
from worker.scheduling.streams import MAX_WIDTH, stream_chunks

_ADAPTER_STEPS = 16  # a set of adapters runs this long, as a switch reserves the graph again
_PREFILL_SECONDS = 1.0  # with no stream running, a new or cancelled task may go unseen this long
_OLDEST_EVERY = 4  # one prefill step in this many is the oldest prompt's, so that it cannot starve


class SchedulerOutput(NamedTuple):
    """The plan for one step, with what the loop must know about it."""

    plan: Plan
    has_streams: bool = False
    prefill_seconds: float = 0.0  # the time of its prompts by the cost model; 0 if it has none


class StepStats(NamedTuple):
    """What the scheduler needs to know of the steps so far."""

    max_seconds: float  # the limit for a step, well within the time after which a worker is hung
    stream_seconds: float  # the mean time of a step with only streams
    slowdown: float = 1.0  # prefill's measured time, divided by the cost model's
    step: int = 0  # the number of the last step
    scales: Scales = ()  # the adapters of the last step
    adapter_steps: int = 0  # how many steps in a row those adapters have had
    n_prefills: int = 0
    last_prefill: int = 0  # the number of the last step with a prompt
    paused: float = 0.0  # seconds of prefill since streams last ran
    n_tokens: int = 0  # in the last step
    owed: float = 0.0  # seconds that streams get after a prefill that outlasted their pause

    def after(self, scheduled: SchedulerOutput, seconds: float) -> "StepStats":
        """Return the stats after one more step, which took `seconds`."""
        plan = scheduled.plan
        is_prefill = scheduled.prefill_seconds > 0
        stream_seconds = self.stream_seconds
        slowdown = self.slowdown
        paused = 0.0
        if not is_prefill:
            stream_seconds += (seconds - stream_seconds) / 8
        elif not scheduled.has_streams:
            slowdown = seconds / scheduled.prefill_seconds
            paused = self.paused + seconds
        owed = max(self.owed - seconds, 0.0)
        if is_prefill and seconds > longest_pause(self.stream_seconds):
            owed = STREAMS_SHARE * seconds
        return StepStats(
            max_seconds=self.max_seconds,
            stream_seconds=stream_seconds,
            slowdown=slowdown,
            step=self.step + 1,
            scales=plan.scales,
            adapter_steps=self.adapter_steps + 1 if plan.scales == self.scales else 1,
            n_prefills=self.n_prefills + 1 if is_prefill else self.n_prefills,
            last_prefill=self.step + 1 if is_prefill else self.last_prefill,
            paused=paused,
            n_tokens=plan.n_tokens,
            owed=owed,
        )


def schedule(
    sequences: list[Sequence],
    stats: StepStats,
    costs: Costs,
    capabilities: Capabilities,
    n_free: int,
) -> SchedulerOutput:
    """Choose the next batch. It is one pass, unless it holds a single prompt and nothing else.

    `n_free` counts the cache's free cells.
    """
    running = [s for s in sequences if s.phase is Phase.DECODE or s.phase is Phase.PREFILL]
    running = [s for s in running if not (s.spans and s.awaits_encoding)]
    scales = _choose_adapters({s.key.scales for s in running}, stats)
    streams: list[Sequence] = []
    prompts: list[Sequence] = []
    for s in running:
        if s.key.scales != scales:
            continue
        # A long run of forced tokens, or a shifted context, is computed as a prompt is.
        if s.phase is Phase.DECODE and len(s.tokens) - s.n_computed <= MAX_WIDTH:
            streams.append(s)
        else:
            prompts.append(s)

    decode = stream_chunks(streams, costs, capabilities, n_free, stats.n_tokens) if streams else []
    budget = 0
    if prompts:
        _sort_prompts(prompts, stats)
        budget = _prefill_budget(prompts[0], sequences, streams, stats, costs, capabilities)
    if not budget:
        return SchedulerOutput(Plan(decode, scales), has_streams=bool(decode))
    if span := prompts[0].current_span:
        plan = span_plan(prompts[0], span, budget, capabilities)
        seconds = batch_seconds(plan.chunks, costs, capabilities)
        return SchedulerOutput(plan, prefill_seconds=seconds)

    prefill = prompt_chunks(prompts, budget, costs, capabilities)
    seconds = batch_seconds(prefill, costs, capabilities)
    has_all_streams = 0 < len(decode) == len(streams)
    is_mixed = has_all_streams and _cheaper_together(decode, prefill, costs, capabilities)
    chunks = prefill + decode if is_mixed else prefill
    return SchedulerOutput(Plan(sorted(chunks), scales), is_mixed, seconds)


def schedule_prefill_ahead(
    sequences: list[Sequence], stats: StepStats, costs: Costs, capabilities: Capabilities
) -> SchedulerOutput | None:
    """Return the next batch if it is sure to be one prompt's, whatever the streams now sample.

    That is one whole pass from the middle of a prompt, just after all streams have had their turn.
    """
    prompts = [s for s in sequences if s.phase is Phase.PREFILL]
    if not prompts or any(s.key.scales != stats.scales or s.spans for s in sequences):
        return None
    _sort_prompts(prompts, stats)
    first = prompts[0]
    if first.scores_prompt or first.n_pending <= capabilities.n_ubatch:
        return None
    streams = [s for s in sequences if s.phase is Phase.DECODE]
    budget = _prefill_budget(first, sequences, streams, stats, costs, capabilities)
    if min(budget, max_chunk_tokens(first, capabilities)) < capabilities.n_ubatch:
        return None
    chunks = prompt_chunks([first], capabilities.n_ubatch, costs, capabilities)
    seconds = batch_seconds(chunks, costs, capabilities)
    return SchedulerOutput(Plan(chunks, stats.scales), prefill_seconds=seconds)


def _sort_prompts(prompts: list[Sequence], stats: StepStats) -> None:
    """Put the shortest prompt first, or now and then the oldest."""
    if stats.n_prefills % _OLDEST_EVERY == _OLDEST_EVERY - 1:
        prompts.sort(key=lambda s: s.task)
    else:
        prompts.sort(key=lambda s: (s.n_pending, s.task))


def _choose_adapters(wanted: set[Scales], stats: StepStats) -> Scales:
    """Return the set of LoRA adapters that runs next. The sets take turns."""
    if not wanted or (stats.scales in wanted and stats.adapter_steps < _ADAPTER_STEPS):
        return stats.scales
    return min((scales for scales in wanted if scales > stats.scales), default=min(wanted))


def _prefill_budget(
    first: Sequence,
    sequences: list[Sequence],
    streams: list[Sequence],
    stats: StepStats,
    costs: Costs,
    capabilities: Capabilities,
) -> int:
    """Return how many prompt tokens this step may take: 0 when it is the streams' turn."""
    token_seconds = costs.prefill_seconds(first.n_computed, first.n_computed + 1)

    def tokens_within(seconds: float) -> int:
        return int(seconds / stats.slowdown / token_seconds)

    limit = max(tokens_within(stats.max_seconds), 1)
    pause = longest_pause(stats.stream_seconds)
    if not streams:
        if any(s.phase is Phase.SAMPLING for s in sequences):
            n = tokens_within(pause)
        else:
            n = max(tokens_within(_PREFILL_SECONDS), capabilities.n_ubatch)
        return min(_round_budget(n, capabilities), limit)
    if not stats.paused and any(s.last_step < stats.last_prefill for s in streams):
        return 0  # the streams take several passes, and not all have had theirs
    if capabilities.uploads_weights:
        if stats.paused or stats.owed:
            return 0
        return min(_budget_with_uploads(first, pause, costs, capabilities), limit)
    n = tokens_within(pause - stats.paused)
    if stats.paused:
        n_worth_a_pass = max(tokens_within(pause / 2), capabilities.tile)
        if n < min(max_chunk_tokens(first, capabilities), n_worth_a_pass):
            return 0
    return min(_round_budget(n, capabilities), limit)


def _round_budget(n: int, capabilities: Capabilities) -> int:
    """Round a number of tokens down to whole passes or tiles, but to no less than one tile."""
    unit = capabilities.n_ubatch if n >= capabilities.n_ubatch else capabilities.tile
    return max(n // unit, 1) * unit


def _budget_with_uploads(
    first: Sequence, pause: float, costs: Costs, capabilities: Capabilities
) -> int:
    """Return the tokens that the CPU computes within a pause, or a whole pass if that is quicker.

    A pass that uploads weights takes much the same time for any number of tokens.
    """
    small = max((n for n in range(1, UPLOAD_TOKENS) if costs.step(n) <= pause), default=1)
    n_tokens = min(max_chunk_tokens(first, capabilities), capabilities.n_ubatch)
    in_small_chunks = n_tokens / small * costs.step(small)
    return small if in_small_chunks <= costs.step(n_tokens) else capabilities.n_ubatch


def _cheaper_together(
    decode: list[Chunk], prefill: list[Chunk], costs: Costs, capabilities: Capabilities
) -> bool:
    """Return whether both fit in one pass, and that is quicker than a pass for each."""
    both = decode + prefill
    if not capabilities.unified or sum(chunk.width for chunk in both) > capabilities.n_ubatch:
        return False
    if sum(chunk.n_outputs for chunk in both) > capabilities.n_outputs:
        return False
    apart = batch_seconds(decode, costs, capabilities) + batch_seconds(prefill, costs, capabilities)
    return batch_seconds(both, costs, capabilities) < apart
