import json
from dataclasses import asdict
from xml.etree import ElementTree

import pytest

from bench import plot, row
from bench.report import OURS, PEER, Metric, Result, Series, Target, as_text, judge, spread

RATE = Metric("rate")
WAIT = Metric("wait", lower_is_better=True)
SERIES = [
    Series(OURS, "", {"rate": [90, 10, 96], "wait": [1, 2, 9]}),
    Series(PEER, "-kvu", {"rate": [80, 500, 70], "wait": [5, 5, 5]}),
    Series(PEER, "-no-kvu", {"rate": [100, 99, 101], "wait": [8, 8, 1]}),
]


def result_for(*targets):
    return Result("name", "a <title>", 1.0, SERIES, [judge(target, SERIES) for target in targets])


def test_a_figure_is_the_median_with_the_lowest_and_highest_run():
    assert spread([1200.4, 2.5, 30]) == "30 (2.5–1,200)"
    assert spread([7, 7]) == "7"


def test_the_peer_counts_at_the_layout_with_the_better_median_for_each_metric():
    rate, wait = (judge(Target(metric, 1, PEER), SERIES) for metric in (RATE, WAIT))
    assert (rate.value, rate.label) == (0.9, "rate, against llama-server -no-kvu")
    assert (wait.value, wait.label) == (2.5, "wait, against llama-server -kvu")


@pytest.mark.parametrize(
    ("target", "outcome"),
    [
        (Target(RATE, 0.9, PEER), "met"),
        (Target(RATE, 0.95, PEER), "MISSED"),
        (Target(WAIT, 2.5, PEER), "met"),
        (Target(WAIT, 2.6, PEER), "MISSED"),
        (Target(WAIT, 3), "met"),
        (Target(WAIT, 1.5), "MISSED"),
        (Target(WAIT, 3, subject=PEER), "MISSED"),
        (Target(RATE, None, PEER), ""),
    ],
)
def test_a_ratio_must_reach_its_target_and_a_figure_stay_within_its_limit(target, outcome):
    assert judge(target, SERIES).outcome == outcome


def test_a_ratio_compares_the_runs_of_one_round_so_that_a_slow_spell_cancels_out():
    drifting = [
        Series(OURS, "", {"rate": [100, 50, 45]}),
        Series(PEER, "", {"rate": [100, 90, 45]}),
    ]
    verdict = judge(Target(RATE, 1, PEER), drifting)
    assert (verdict.value, verdict.spread) == (1, "(0.56–1.00)")


def test_contenders_take_turns_and_get_the_same_fresh_numbers_in_each_run():
    order = []

    def contender(name):
        def measure(rng):
            order.append(name)
            return {RATE: rng.random()}

        return row.Contender(name, "", measure)

    first, second, _ = row.run("name", row.Row("", [*map(contender, "abc")], []), 3).series
    assert "".join(order) == "abcbcacab"
    assert first.values == second.values
    assert len(set(first.values["rate"])) == 3


def test_a_saved_result_reads_as_it_did():
    result = result_for(Target(RATE, 0.95, PEER), Target(WAIT, None))
    loaded = Result.from_json(json.loads(json.dumps(asdict(result))))
    assert loaded == result
    assert "0.90×   (0.10–0.95)   at least 0.95×   MISSED" in as_text(loaded)


def test_the_plot_puts_a_miss_left_of_the_target_and_a_success_right_of_it():
    result = result_for(Target(RATE, 1.8, PEER), Target(WAIT, 4), Target(WAIT, None))
    svg = ElementTree.fromstring(plot.draw("R&D", [result]))
    missed, met = ((float(bar.get("x")), float(bar.get("width"))) for bar in svg.findall("{*}rect"))
    assert (sum(missed), missed[1]) == met


def test_only_a_variant_far_behind_on_every_target_is_dropped_after_its_first_run():
    def contender(family, variant, rate, wait):
        return row.Contender(family, variant, lambda _: {RATE: rate, WAIT: wait})

    peers = [
        contender(PEER, *own) for own in [("a", 100, 5), ("b", 80, 6), ("c", 9, 1), ("d", 9, 9)]
    ]
    targets = [Target(RATE, 1, PEER), Target(WAIT, 1, PEER)]
    result = row.run("", row.Row("", [contender(OURS, "", 1, 1), *peers], targets), 3)
    assert [len(own.values["rate"]) for own in result.series] == [3, 3, 3, 3, 1]
