from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.costs import Costs
from protocol.drafts import DraftSource
from tests.engines import CPU_COSTS, GPU_COSTS
from worker.engine.interface import Capabilities
from worker.scheduling.scheduler import StepStats, schedule
from worker.scheduling.sequence import CacheKey, Draft, Phase, Sequence, token_array
from worker.scheduling.streams import wider_would_pay

GPU = Capabilities(64, 32768, 2**20, n_batch=2048, n_outputs=128, asynchronous=True)
CPU = replace(GPU, asynchronous=False, tile=64)


def sequence(id, n_computed, n_pending=1, phase=Phase.DECODE, **fields):
    tokens = token_array(bytes(4 * (n_computed + n_pending)))
    return Sequence(id + 1, id, tokens, phase=phase, id=id, n_computed=n_computed, **fields)


def draft(n, rate, **fields):
    return Draft([1] * n, [rate**k for k in range(1, n + 1)], DraftSource.CONTEXT, **fields)


def prompt(id, n, **fields):
    return sequence(id, 0, n, Phase.PREFILL, **fields)


def steps(sequences, n, costs=GPU_COSTS, capabilities=GPU, longest=10.0, n_free=10**6):
    """Each step's widths by id, on a device that takes what the costs say."""
    recent, by_id, widths = StepStats(longest, costs.step(1)), {s.id: s for s in sequences}, []
    for _ in range(n):
        decision = schedule(sequences, recent, costs, capabilities, n_free)
        recent = recent.after(decision, decision.prefill_seconds or costs.step(1))
        widths.append({chunk.sequence: chunk.width for chunk in decision.plan.chunks})
        for chunk in decision.plan.chunks:
            own = by_id[chunk.sequence]
            own.n_computed = min(own.n_computed + len(chunk.tokens), len(own.tokens))
            own.last_step, own.checkpoints_due = recent.step, own.checkpoints_due - {own.n_computed}
            if not own.n_pending:
                own.phase, own.draft = Phase.DECODE, None
                own.tokens.append(0)
    return widths


def test_a_short_prompt_joins_short_streams_and_not_long_ones():
    assert steps([sequence(0, 20), sequence(1, 20), prompt(2, 8)], 1) == [{0: 1, 1: 1, 2: 8}]
    long = [sequence(id, 2000) for id in range(32)]
    first, second = steps([*long, prompt(32, 448)], 2)
    assert (first, second) == ({32: 448}, dict.fromkeys(range(33), 1))


@pytest.mark.parametrize(
    ("costs", "capabilities"), [(GPU_COSTS, GPU), (CPU_COSTS, CPU)], ids=["GPU", "CPU"]
)
def test_a_long_prompt_gets_most_of_the_time_and_streams_keep_their_turns(costs, capabilities):
    widths = steps([sequence(0, 20_000), prompt(1, 30_000)], 20, costs, capabilities)
    turns = "".join("s" if 0 in step else "p" for step in widths)
    assert "ss" not in turns
    assert "pppp" not in turns
    assert all(step.get(1, 0) % capabilities.tile == 0 for step in widths)
    assert sum(step.get(1, 0) for step in widths) * costs.prompt_token > 4 * turns.count(
        "s"
    ) * costs.step(1)


def test_the_same_draft_is_taken_far_on_a_gpu_and_not_at_all_on_a_full_cpu():
    def width(n_streams, costs, capabilities):
        streams = [sequence(id, 100, draft=draft(15, 0.7)) for id in range(n_streams)]
        return steps(streams, 1, costs, capabilities)[0][0]

    assert width(1, GPU_COSTS, GPU) > width(1, CPU_COSTS, CPU) > width(32, CPU_COSTS, CPU) == 1


def test_a_cpu_drafts_less_where_its_slow_attention_takes_most_of_a_step():
    def width(n_cached, untiled_slowdown):
        stream = sequence(0, n_cached, draft=draft(15, 0.9))
        return steps([stream], 1, CPU_COSTS, replace(CPU, untiled_slowdown=untiled_slowdown))[0][0]

    assert width(10, 6) == width(10, 1) >= width(2000, 1) > width(2000, 6)


def test_a_draft_of_the_token_being_drawn_is_no_reason_to_wait_for_that_draw():
    def pays(n_pending, n_drafted):
        stream = sequence(0, 100, n_pending, draft=draft(n_drafted, 0.9))
        return wider_would_pay([stream], GPU_COSTS, GPU, 10**6)

    assert (pays(1, 1), pays(0, 1), pays(0, 2)) == (True, False, True)


def test_a_modest_draft_pays_only_in_the_shape_of_the_step_before():
    def width(n_last):
        streams, recent = (
            [sequence(0, 100, draft=draft(3, 0.15))],
            StepStats(10, 1, n_tokens=n_last),
        )
        return schedule(streams, recent, GPU_COSTS, GPU, 10**6).plan.n_tokens

    assert (width(1), width(4), width(8)) == (1, 4, 1)


def test_drafts_beside_long_contexts_are_padded_to_one_width():
    streams = [sequence(0, 30_000, draft=draft(7, 0.99)), sequence(1, 30_000)]
    streams += [sequence(id, 30_000, draft=draft(7, 0.99)) for id in range(2, 8)]
    assert steps(streams, 1) == [dict.fromkeys(range(8), 8)]


def test_no_draft_evicts_a_cache_or_is_shorter_than_asked():
    assert steps([sequence(0, 9, draft=draft(7, 0.99))], 1, n_free=4) == [{0: 4}]
    assert steps([sequence(0, 9, draft=draft(7, 0.99, min_tokens=5))], 1, n_free=4) == [{0: 1}]


def test_short_prompts_go_first_and_cannot_starve_a_long_one():
    widths = steps([prompt(0, 9000), *(prompt(id, 1000) for id in range(1, 9))], 12, CPU_COSTS, CPU)
    assert 0 not in widths[0]
    assert any(0 in step for step in widths)


def test_a_step_stays_within_the_time_after_which_a_worker_counts_as_hung():
    [step] = steps([prompt(0, 9000)], 1, CPU_COSTS, CPU, longest=0.1)
    assert 0 < step[0] * CPU_COSTS.prompt_token <= 0.1


def test_a_stream_that_waits_for_its_draw_is_still_spared_a_long_prefill():
    [beside] = steps([sequence(0, 9, 0, Phase.SAMPLING), prompt(1, 9000)], 1)
    [alone] = steps([prompt(1, 9000)], 1)
    assert beside[1] < alone[1]


def test_a_prompt_stops_at_its_checkpoints():
    assert steps([prompt(0, 100, checkpoints_due={30, 92})], 3) == [{0: 30}, {0: 62}, {0: 8}]


def test_adapter_sets_take_turns_and_never_share_a_step():
    widths = steps([sequence(id, 5, key=CacheKey((float(id),))) for id in range(3)], 100)
    assert {tuple(step) for step in widths} == {(0,), (1,), (2,)}


WORK = st.tuples(st.integers(0, 3000), st.integers(1, 700), st.integers(0, 20), st.booleans())


@given(
    st.dictionaries(st.integers(0, 11), WORK, min_size=1),
    st.sampled_from(
        [
            {},
            {"unified": False},
            {"recurrent": True},
            {"recurrent": True, "n_rollback": 3},
            {"n_ubatch": 8, "n_outputs": 8},
        ]
    ),
    st.sampled_from([(GPU_COSTS, GPU), (CPU_COSTS, CPU)]),
)
def test_every_plan_is_one_pass_within_the_limits_and_nobody_starves(work, traits, device):
    costs, capabilities = device[0], replace(device[1], **traits)
    sequences = [
        prompt(id, n)
        if is_prompt
        else sequence(id, at, 1 + n % 3, draft=draft(drafted, 0.9) if drafted else None)
        for id, (at, n, drafted, is_prompt) in work.items()
    ]
    plan = schedule(sequences, StepStats(10, costs.step(1)), costs, capabilities, 10**6).plan
    assert all(
        c.width <= capabilities.max_draft_width
        for c in plan.chunks
        if c.n_padding or c.n_outputs > 1
    )
    assert sum(chunk.n_outputs for chunk in plan.chunks) <= capabilities.n_outputs
    widths = steps(sequences, 300, costs, capabilities)
    for step in widths:
        assert (
            0
            < sum(step.values())
            <= (capabilities.n_ubatch if len(step) > 1 else capabilities.n_batch)
        )
        assert capabilities.mixes_widths or len({*step.values()}) == 1
        assert capabilities.unified or max(step) - min(step) == len(step) - 1
    assert {id for step in widths for id in step} == work.keys()


READING = replace(GPU_COSTS, cell_read=1e-7)
UPLOADING = Costs(((1, 0.033), (16, 0.33), (31, 0.5), (32, 2.4), (4096, 4.0)), cell=1e-9)
EXPERTS = replace(GPU, asynchronous=False, uploads_weights=True, n_ubatch=4096, n_batch=4096)


def test_one_long_stream_among_many_short_ones_gets_passes_of_its_own():
    streams = [sequence(0, 30_000), *(sequence(id, 500) for id in range(1, 32))]
    assert [len(step) for step in steps(streams, 4, READING)] == [1, 31, 1, 31]
    alike = [sequence(id, 10_000 + 500 * id) for id in range(32)]
    assert [len(step) for step in steps(alike, 2, READING)] == [32, 32]


def test_long_streams_draft_because_their_tokens_share_one_read_of_the_cells():
    def widths(costs):
        streams = [sequence(id, 32_000, draft=draft(3, 0.25)) for id in range(16)]
        return set(steps(streams, 1, costs)[0].values())

    assert (widths(GPU_COSTS), widths(READING)) == ({1}, {4})


def test_with_experts_on_the_cpu_a_long_prompt_gets_whole_passes_and_streams_a_share():
    widths = steps([sequence(0, 100), prompt(1, 20_000)], 100, UPLOADING, EXPERTS)
    passes = [place for place, step in enumerate(widths) if 1 in step]
    assert {widths[place][1] for place in passes} <= {4096, 4095}
    between = (passes[1] - passes[0] - 1) * UPLOADING.step(1)
    assert between == pytest.approx(UPLOADING.step(4096) / 4, rel=0.1)


def test_with_experts_on_the_cpu_a_short_prompt_uploads_nothing():
    widths = steps([sequence(0, 100), prompt(1, 60)], 8, UPLOADING, EXPERTS)
    assert 1 < max(step.get(1, 0) for step in widths) < 32
