"""When the loop does what: frames, slow work beside it, and the order around a launch."""

import math
import threading
from dataclasses import replace

import pytest

from protocol.model import NO_TOKEN
from protocol.params import Params
from protocol.results import Cancelled, Failure, Final, Partial, PromptScores, SlotSaved
from protocol.tasks import Cancel, Completion, SlotSave
from protocol.tokens import count, pack
from tests.engines import GPU_COSTS, Bench, engine_of, spec_of
from tests.tiny import tiny_model
from worker.engine.grammars import GrammarMatcher
from worker.engine.top_k import DeviceTopK
from worker.kv import slotfile
from worker.sampling.batched import BatchedStages
from worker.sampling.chain import SamplerChain
from worker.slots import request_table
from worker.slots.background import Background
from worker.slots.request_state import RequestState
from worker.slots.text import OutputText


@pytest.fixture(autouse=True)
def _place_tasks_together(monkeypatch):
    """Place tasks that are sent together in one step, however slow the machine is."""
    monkeypatch.setattr(request_table, "_COPY_SECONDS", math.inf)


@pytest.fixture
def engine_and_spec(tiny_path, tmp_path):
    spec = spec_of(tiny_path, 4, 4096, gpu=True, slot_save_path=str(tmp_path), stream_interval=1000)
    return engine_of(spec), spec


@pytest.fixture
def bench(engine_and_spec):
    return Bench(*engine_and_spec, GPU_COSTS)


def task(id, n_predict=20, guide="", **params):
    params = Params(n_predict=n_predict, seed=id, speculative_n_max=0, **params)
    scores = params.n_probs > 0
    return Completion(
        id=id, slot=id % 4, tokens=pack([id]), params=params, guide=guide, score_output=scores
    )


def spy(monkeypatch, owner, name, before):
    original = getattr(owner, name)

    def spied(*arguments, **options):
        before(*arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, spied)


def test_text_frames_and_masks_are_made_while_the_device_works(engine_and_spec, monkeypatch):
    engine, spec = engine_and_spec
    bench, busy, idle_work = Bench(engine, spec, GPU_COSTS), [False], []
    for name, value in {"launch": True, "launch_ahead": True, "collect": False}.items():
        spy(monkeypatch, engine, name, lambda *_, value=value: busy.append(value))
    spy(monkeypatch, OutputText, "feed", lambda *_: busy[-1] or idle_work.append("text"))
    spy(monkeypatch, bench, "send", lambda *_: busy[-1] or idle_work.append("frame"))
    bench.orders.append(task(1, n_predict=4000))
    bench.run(task(2), task(3, guide="start: /[a-z]+/", ignore_eos=True), until=Final)
    assert idle_work == []


def test_a_stream_gets_each_token_at_once_until_the_gateway_asks_it_to_gather(bench):
    def sizes(id):
        return [count(r.tokens) for r in bench.run(task(id), until=Final) if isinstance(r, Partial)]

    assert sizes(1) == [1] * 20
    bench.gather_seconds = 60
    first, *rest = sizes(2)
    assert (first, sum(rest)) == (1, 19)
    assert len(rest) < 19
    assert sum(frame.n_steps for frame in bench.frames) == 40


def test_only_the_row_that_needs_it_comes_down_whole(bench, monkeypatch):
    rows = []
    spy(monkeypatch, DeviceTopK, "row", lambda _, index: rows.append(index))
    bench.run(
        task(1, presence_penalty=1.5, repeat_penalty=1.2), task(2, ignore_eos=True), until=Final
    )
    assert rows == []
    bench.run(task(4), task(5, n_probs=2), task(6), until=Final)
    assert rows == [1] * 20


def stall(monkeypatch, owner, name):
    """Calls of it wait until the event that this returns is set."""
    go = threading.Event()
    spy(monkeypatch, owner, name, lambda *_: go.wait(60))
    return go


@pytest.mark.parametrize(
    ("owner", "name", "slow", "end"),
    [
        (slotfile, "write", SlotSave(id=2, slot=2, filename="a"), SlotSaved),
        (GrammarMatcher, "compiled", task(2, guide="start: /[a-z]+/"), Final),
        (SamplerChain, "draw", task(2, top_k=0), Final),
    ],
    ids=["a slot file", "a grammar", "a whole row"],
)
def test_slow_work_holds_no_other_stream_up(bench, monkeypatch, owner, name, slow, end):
    go = stall(monkeypatch, owner, name)
    bench.orders.append(slow)
    results = bench.run(task(1), until=Final)
    assert not any(isinstance(result, end) and result.id == 2 for result in results)
    go.set()
    while not any(isinstance(result, end) and result.id == 2 for result in results):
        results = bench.step()


def test_a_task_cancelled_while_it_is_prepared_never_starts(bench, monkeypatch):
    go = stall(monkeypatch, GrammarMatcher, "compiled")
    assert bench.run(task(2, guide="start: /[a-z]+/"), Cancel(2), until=Cancelled) == [Cancelled(2)]
    go.set()
    assert {r.id for r in bench.run(task(6, guide="start: /[a-z]+/"), until=Final)} == {6}


def test_choices_compile_their_schema_once_and_share_its_failure(bench, monkeypatch):
    texts = []
    spy(monkeypatch, GrammarMatcher, "compiled", lambda text, _: texts.append(text))
    choices = [replace(task(id, guide="start: /[a-z]{5}/"), choice=id) for id in range(1, 5)]
    bench.run(*choices, until=Final)
    failures = bench.run(*(task(id, guide="start: nothing") for id in range(5, 9)), until=Failure)
    assert len(texts) == 2
    assert all(f.bad_input and "cannot be enforced" in f.message for f in failures)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_stream_that_is_left_no_token_in_a_repeated_step_fails_alone(
    tmp_path, monkeypatch, architecture
):
    spec = spec_of(tiny_model(tmp_path / "m.gguf", architecture=architecture), 4, 256, gpu=True)
    bench, draw, steps = (
        Bench(engine_of(spec), spec, GPU_COSTS),
        BatchedStages.draw,
        iter(range(99)),
    )
    monkeypatch.setattr(
        BatchedStages,
        "draw",
        lambda *own: [draw(*own)[0], NO_TOKEN] if next(steps) == 5 else draw(*own),
    )
    results = bench.run(task(1), task(2), until=Final | Failure)
    assert [(type(r), r.id) for r in results if isinstance(r, Final | Failure)] == [
        (Failure, 2),
        (Final, 1),
    ]


def test_scoring_a_prompt_that_fills_a_shifting_context_changes_no_token(tmp_path):
    spec = spec_of(
        tiny_model(tmp_path / "m.gguf", architecture="lfm2"), 1, 100, 256, context_shift=True
    )
    bench, plain = Bench(engine_of(spec), spec, GPU_COSTS), task(4, temperature=0)
    plain = replace(plain, tokens=pack(range(99)))
    runs = [bench.run(own, until=Final) for own in (plain, replace(plain, id=8, score_prompt=True))]
    first, second = (b"".join(r.tokens for r in own if isinstance(r, Partial)) for own in runs)
    assert first == second
    assert [len(r.scores + r.encoded) for r in runs[1] if isinstance(r, PromptScores)] == [99]


def test_a_new_gateway_may_use_the_ids_of_tasks_whose_caches_are_kept(bench):
    for slot in (0, 1):
        assert bench.run(replace(task(1), slot=slot), until=Final)[-1].id == 1


def keep_streams_together(monkeypatch):
    """Make the loop wait for grammars and slow samples, so that a busy machine delays all alike.

    A step that is launched ahead still waits for nothing.
    """
    start, wait = Background.start, Background.wait

    def wait_until_done(background, task_ids, _seconds=None):
        wait(background, task_ids, 60)

    def start_and_wait_for_grammar(background, task_id, work, on_result):
        start(background, task_id, work, on_result)
        if work.func is RequestState:
            wait_until_done(background, [task_id])

    monkeypatch.setattr(Background, "wait", wait_until_done)
    monkeypatch.setattr(Background, "start", start_and_wait_for_grammar)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_streams_of_another_kind_ride_in_repeated_steps_and_are_as_they_are_alone(
    tmp_path, monkeypatch, architecture
):
    spec = spec_of(tiny_model(tmp_path / "m.gguf", architecture=architecture), 8, 256, gpu=True)
    engine, repeats = engine_of(spec), []
    spy(monkeypatch, engine, "launch_ahead", lambda plan, _: repeats.append(len(plan.chunks)))
    odd = [
        task(1, 40, top_k=0, min_p=0.3),
        task(2, 40, guide='start: ("fixed" /[0-9]{4}/)+', top_k=3),
    ]
    odd += [task(3, 40, grammar="root ::= [a-f]+", top_k=3, ignore_eos=True)]
    plain = [replace(task(id, 200, top_k=3), slot=id % 8) for id in range(4, 9)]
    bench = Bench(engine, spec, GPU_COSTS)

    def tokens(*tasks):
        results = bench.run(*tasks, until=Final)
        return [
            b"".join(r.tokens for r in results if isinstance(r, Partial) and r.id == t.id)
            for t in tasks
        ]

    keep_streams_together(monkeypatch)
    together = tokens(*odd, *plain)
    assert max(repeats) > len(plain)
    assert together == [tokens(replace(own, id=own.id + 10))[0] for own in odd + plain]


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_step_is_launched_ahead_without_the_streams_that_end_before_it(
    tmp_path, monkeypatch, architecture
):
    spec = spec_of(tiny_model(tmp_path / "m.gguf", architecture=architecture), 4, 256, gpu=True)
    engine, widths = engine_of(spec), []
    spy(monkeypatch, engine, "launch_ahead", lambda plan, _: widths.append(len(plan.chunks)))
    bench = Bench(engine, spec, GPU_COSTS)
    tasks = [task(id, n, top_k=3, ignore_eos=True) for id, n in ((1, 10), (2, 5), (3, 15))]

    def tokens(*tasks):
        partials = [r for r in bench.run(*tasks, until=Final) if isinstance(r, Partial)]
        return [b"".join(r.tokens for r in partials if r.id == each.id) for each in tasks]

    together = tokens(*tasks)
    assert (widths.count(2), widths.count(1)) == (5, 5)
    assert together == [tokens(replace(each, id=each.id + 10))[0] for each in tasks]


def test_a_draft_is_checked_on_through_the_tokens_that_a_schema_forces(bench):
    guide = 'start: ("the fixed part" /[0-9]/){9}'
    plain = bench.run(task(1, n_predict=90, guide=guide), until=Final)
    tokens = b"".join(r.tokens for r in plain if isinstance(r, Partial))
    again = replace(task(1, n_predict=90, guide=guide), id=2, prediction=tokens)
    again = replace(again, params=replace(again.params, speculative_n_max=31))
    *results, end = bench.run(again, until=Final)
    assert b"".join(r.tokens for r in results if isinstance(r, Partial)) == tokens
    assert end.n_accepted == end.n_drafted > 30
