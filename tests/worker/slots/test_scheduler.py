import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.slots.pace import TILE, Pace
from worker.slots.packing import gap_to_close
from worker.slots.scheduler import TURN_STEPS, Budget, Turn, next_turn, schedule, taking_turns
from worker.slots.slot import CacheKey, Phase, Slot


def slot(id, phase, n_pending=1, **fields):
    made = Slot(id, id, phase=phase, task=id + 1, **fields)
    made.pending.extend(range(n_pending))
    return made


def sizes(plan):
    return {chunk.sequence: len(chunk.tokens) for chunk in plan.chunks}


def test_streams_advance_while_a_prompt_is_prefilled_in_chunks():
    plan = schedule([slot(0, Phase.PREFILL, 1000), slot(1, Phase.DECODE)], (), Budget(512, 64, 8))
    assert sizes(plan) == {0: 64, 1: 1}
    assert [chunk.n_outputs for chunk in plan.chunks] == [0, 1]


def test_a_short_prompt_does_not_wait_behind_a_long_one():
    plan = schedule(
        [slot(0, Phase.PREFILL, 1000), slot(1, Phase.PREFILL, 20)], (), Budget(512, 128, 8)
    )
    assert sizes(plan) == {0: 108, 1: 20}


def test_the_oldest_prompt_is_not_starved_by_short_ones():
    slots = [slot(0, Phase.PREFILL, 1000), *(slot(id, Phase.PREFILL, 40) for id in (1, 2, 3))]
    assert sizes(schedule(slots, (), Budget(512, 100, 8))) == {1: 40, 2: 40}
    assert sizes(schedule(slots, (), Budget(512, 100, 8, oldest_first=True))) == {0: 100}


def test_a_prompt_that_fills_the_cores_does_not_wait_for_the_next():
    slots = [slot(id, Phase.PREFILL, n) for id, n in enumerate((30, 70, 80))]
    assert sizes(schedule(slots, (), Budget(512, 512, 8))) == {0: 30, 1: 70, 2: 80}
    assert sizes(schedule(slots, (), Budget(512, 512, 8, enough=64))) == {0: 30, 1: 70}


@pytest.mark.parametrize(
    ("n_pending", "n_spent", "turn"),
    [
        (20, 0, {0: 20, 1: 1}),
        (500, 0, {0: 128}),
        (500, 64, {0: 64}),
        (500, 70, {1: 1}),
        (20, 70, {0: 20, 1: 1}),
        (20, 128, {1: 1}),
    ],
)
def test_prompts_on_a_cpu_hold_up_streams_for_one_budget_at_most(n_pending, n_spent, turn):
    slots = [slot(0, Phase.PREFILL, n_pending), slot(1, Phase.DECODE)]
    assert sizes(schedule(slots, (), taking_turns(Budget(512, 128, 8), n_pending, n_spent))) == turn


def test_a_chunk_ends_where_a_checkpoint_is_wanted():
    assert sizes(
        schedule([slot(0, Phase.PREFILL, 100, marks={30, 92})], (), Budget(512, 512, 8))
    ) == {0: 30}


@given(
    st.lists(
        st.tuples(st.sampled_from(Phase), st.integers(1, 40), st.integers(0, 5), st.booleans()),
        max_size=8,
    ),
    st.integers(8, 64),
    st.integers(1, 64),
    st.integers(8, 16),
)
def test_a_plan_keeps_its_budget_and_advances_every_stream(states, tokens, prefill, outputs):
    slots = [
        slot(id, phase, n, draft=[7] * drafted, scores_prompt=scores)
        for id, (phase, n, drafted, scores) in enumerate(states)
    ]
    plan = schedule(slots, (), Budget(tokens, prefill, outputs))
    assert plan.n_tokens <= tokens
    assert sum(chunk.n_outputs for chunk in plan.chunks) <= outputs
    assert sum(n for id, n in sizes(plan).items() if slots[id].phase is Phase.PREFILL) <= prefill
    assert (
        {s.id for s in slots if s.phase is Phase.DECODE}
        <= sizes(plan).keys()
        <= {s.id for s in slots if s.running}
    )
    assert bool(plan.chunks) == any(s.running for s in slots)
    assert all(
        c.tokens[: len(slots[c.sequence].pending)]
        == list(range(len(c.tokens)))[: len(slots[c.sequence].pending)]
        for c in plan.chunks
    )


def test_adapter_sets_take_equal_turns_and_never_share_a_batch():
    slots = [
        slot(id, Phase.DECODE, key=CacheKey((scale,))) for id, scale in enumerate((0.0, 0.5, 1.0))
    ]
    turn, served = Turn(), []
    for _ in range(6 * TURN_STEPS):
        turn = next_turn(slots, turn)
        [chunk] = schedule(slots, turn.scales, Budget(8, 8, 8)).chunks
        served.append(chunk.sequence)
    assert served == [id for id in (0, 1, 2, 0, 1, 2) for _ in range(TURN_STEPS)]


def test_prefill_is_sized_by_time_while_a_stream_runs_and_whole_otherwise():
    pace = Pace(n_ubatch=512, longest=7.5, step_seconds=0.02, token_seconds=1.0)
    pace.record(0.5, n_prefilled=500, budget=512)
    assert (pace.prefill_budget(streaming=True), pace.prefill_budget(streaming=False)) == (
        3 * TILE,
        512,
    )


def test_a_slow_model_takes_steps_too_short_to_be_taken_for_a_hang():
    assert (
        Pace(512, longest=7.5, step_seconds=2, token_seconds=0.5).prefill_budget(streaming=False)
        == 15
    )


@given(st.lists(st.booleans(), max_size=12))
def test_closing_gaps_ends_with_the_running_slots_side_by_side(running):
    slots = [slot(id, Phase.DECODE if busy else Phase.IDLE) for id, busy in enumerate(running)]
    for _ in range(sum(running)):
        if pair := gap_to_close(slots):
            pair[0].sequence, pair[1].sequence = pair[1].sequence, pair[0].sequence
    used = sorted(s.sequence for s in slots if s.running)
    assert not used or used == list(range(used[0], used[-1] + 1))
