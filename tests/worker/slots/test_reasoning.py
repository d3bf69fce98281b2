"""The loop ends a reply's reasoning on order, on every path of sampling."""

from dataclasses import replace

import pytest

from protocol.params import Params
from protocol.results import Final, Partial
from protocol.tasks import Completion, EndReasoning, ReasoningEnd, ReasoningMarkers
from protocol.tokens import count, pack
from tests.engines import GPU_COSTS, Bench, engine_of, spec_of

ORDER = ReasoningEnd(ReasoningMarkers("<think>", ("</think>",), True), "!", "</think>")
ONLY_A = Params(n_predict=120, seed=1, logit_bias=((ord("a"), 100.0),))


@pytest.fixture(scope="module", params=["CPU", "simulated GPU"])
def engine_and_spec(request, tiny_path):
    spec = spec_of(tiny_path, 4, 256, gpu=request.param != "CPU")
    return engine_of(spec), spec


@pytest.fixture
def bench(engine_and_spec):
    return Bench(*engine_and_spec, GPU_COSTS)


def task(id, guide="", **params):
    params = replace(ONLY_A, **params)
    scored = params.n_probs > 0
    return Completion(
        id=id, slot=id, tokens=pack([id]), params=params, guide=guide, score_output=scored
    )


def partials_of(bench, id):
    results = [result for frame in bench.frames for result in frame.results]
    return [result for result in results if isinstance(result, Partial) and result.id == id]


def text_of(bench, id):
    return "".join(partial.text for partial in partials_of(bench, id))


def finish(bench, n_tasks):
    while sum(isinstance(r, Final) for frame in bench.frames for r in frame.results) < n_tasks:
        bench.step()


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"speculative_n_max": 0},
        {"mirostat": 2},
        {"n_probs": 2},
        {"n_probs": 2, "post_sampling_probs": True},
        {"guide": 'start: /[a!]*/ "</think>" /a*/'},
    ],
    ids=str,
)
def test_one_stream_s_reasoning_ends_once_and_the_others_go_on(bench, fields):
    bench.orders += [task(1, **fields), task(2, speculative_n_max=0), task(3, speculative_n_max=0)]
    while not text_of(bench, 1):
        bench.step()
    bench.orders += [EndReasoning(1, ORDER)] * 2
    finish(bench, 3)
    reasoning, answer = text_of(bench, 1).split("!</think>")
    assert (set(reasoning), set(answer), text_of(bench, 2)) == ({"a"}, {"a"}, "a" * 120)
    if "n_probs" in fields:
        assert all(len(each.scores) == count(each.tokens) for each in partials_of(bench, 1))


def test_an_order_waits_for_a_task_whose_guide_is_being_compiled(bench):
    bench.orders += [task(1, guide="start: /.*/", n_predict=12), EndReasoning(1, ORDER)]
    finish(bench, 1)
    assert text_of(bench, 1).startswith("!</think>a")


def test_an_order_for_a_task_that_has_ended_has_no_result(bench):
    bench.orders.append(EndReasoning(1, ORDER))
    assert bench.step() + bench.step() == []
