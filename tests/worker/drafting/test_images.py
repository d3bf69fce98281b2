"""Drafts for prompts with images, in the real loop. An image's ids are no tokens."""

from dataclasses import replace
from itertools import product

import pytest

from protocol.costs import Costs
from protocol.drafts import PastReply
from protocol.launch.values import SpecType
from protocol.params import Params
from protocol.results import Final
from protocol.tasks import LearnReplies
from tests.projectors import KINDS, seeing_model
from tests.worker.slots.test_media import LARGE, SMALL, WIDE, Rig, reply_in
from worker.scheduling.sequence import Phase

FLAT = Costs(((1, 1.0), (512, 1.0)), copy_byte=1e-12)  # so every draft is checked
PARAMS = Params(
    temperature=0, n_predict=40, ignore_eos=True, speculative_n_max=3, speculative_p_min=0
)
AHEAD = replace(PARAMS, speculative_n_min=2)
PROMPTS = [
    ("A picture: ", LARGE, " What is it?"),
    (WIDE, "and", SMALL),
    ("A picture: ", LARGE, " Where is it?" * 4, SMALL, "x"),
]


def tasks_of(rig, params=PARAMS):
    return [rig.task(*parts, params=params, slot=slot) for slot, parts in enumerate(PROMPTS)]


def undrafted(rig):
    plain = replace(PARAMS, speculative_n_max=0, cache_prompt=False)
    results = rig.bench(FLAT).run(*(tasks := tasks_of(rig, plain)), until=Final)
    return [reply_in(results, task) for task in tasks]


def assert_drafted(bench, tasks, expected, source):
    """Returns how many drafted tokens were right, and how many wrong."""
    results = bench.run(*tasks, until=Final)
    assert [reply_in(results, task) for task in tasks] == expected
    finals = [result for result in results if isinstance(result, Final)]
    assert all(source in {each.source for each in final.draft_counts} for final in finals)
    n_right = sum(final.n_accepted for final in finals)
    return n_right, sum(final.n_drafted for final in finals) - n_right


@pytest.mark.parametrize(("kind", "gpu"), [*product(KINDS, [False]), ("hybrid m-rope", True)])
def test_a_reply_is_drafted_from_an_earlier_one_that_differs_here_and_there(tmp_path, kind, gpu):
    rig = Rig(tmp_path, kind, gpu=gpu, speculation=(SpecType.NGRAM,))
    expected, bench, tasks = undrafted(rig), rig.bench(FLAT), tasks_of(rig)
    edited = [reply[:60] + bytes(4) + reply[64:120] + bytes(4) + reply[124:] for reply in expected]
    past = (PastReply("", "", t.tokens[-128:] + own) for t, own in zip(tasks, edited, strict=True))
    bench.orders.append(LearnReplies(tuple(past)))
    n_right, n_wrong = assert_drafted(bench, tasks, expected, "replies")
    assert n_right > 40 and n_wrong


def test_what_follows_the_same_words_in_the_prompt_is_not_drafted_if_it_is_an_image(tmp_path):
    rig = Rig(tmp_path, "m-rope", speculation=(SpecType.NGRAM_SIMPLE,))
    forced = replace(PARAMS, ignore_eos=False, grammar='root ::= "ABCDEFGH"')
    task = rig.task("ABCD", SMALL, "ABCD", WIDE, "?", params=forced)
    results = rig.bench(FLAT).run(task, until=Final)
    assert reply_in(results, task)[:32:4] == b"ABCDEFGH" and results[-1].n_accepted


@pytest.mark.parametrize("kind", ["tiles", "m-rope"])
def test_a_draft_model_reads_the_text_around_images(tmp_path, kind):
    (folder := tmp_path / "draft").mkdir()
    draft = str(seeing_model(folder, kind)[0])
    rig = Rig(tmp_path, kind, draft_model=draft, speculation=(SpecType.DRAFT_SIMPLE,))
    expected = undrafted(rig)
    assert all(assert_drafted(rig.bench(FLAT), tasks_of(rig, AHEAD), expected, "model"))


@pytest.mark.parametrize("gpu", [False, True], ids=["CPU", "simulated GPU"])
def test_the_head_passes_over_images_while_it_reads_other_prompts(tmp_path, gpu):
    rig = Rig(tmp_path, "hybrid m-rope", 4, gpu=gpu, speculation=(SpecType.DRAFT_MTP,))
    expected, bench = undrafted(rig), rig.bench(FLAT)
    for _ in range(2):  # the second time, from the cache
        bench.orders.append(rig.task("Only text. " * 150, params=AHEAD, slot=3))
        n_right, n_wrong = assert_drafted(bench, tasks_of(rig, AHEAD), expected, "mtp")
        assert n_right > 20 and n_wrong
        while bench.kv.slots[3].phase is not Phase.CACHED:
            bench.step()
