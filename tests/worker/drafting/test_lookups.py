"""The sources that copy, played against a reply that is known beforehand."""

from random import Random
from weakref import WeakSet

import pytest

from protocol.drafts import DraftSource, PastReply
from protocol.params import Params
from protocol.tasks import Completion
from protocol.tokens import pack
from tests.engines import CPU_COSTS, GPU_COSTS
from worker.drafting.drafter import Drafter
from worker.drafting.lookups import ContextLookup, PredictionLookup, ReplyLookup
from worker.drafting.proposer import DraftedStream
from worker.drafting.suffix_index import SuffixIndex
from worker.scheduling.prices import Prices
from worker.scheduling.sequence import Sequence, token_array

IDLE = Prices.of(1, GPU_COSTS)


def text(seed, n=200, n_vocab=50_000):
    return Random(seed).choices(range(n_vocab), k=n)


def stream_of(prompt, **fields):
    task = Completion(tokens=pack(prompt), params=Params(), **fields)
    stream = DraftedStream(task, Sequence(1, 0, token_array(task.tokens)))
    stream.set_limits(16, 10**6)
    return stream


@pytest.fixture
def drafter():
    return Drafter([PredictionLookup(), ContextLookup(), ReplyLookup(50_000)])


def offer(drafter, stream, prices=IDLE):
    drafter.draft([stream], prices)
    return stream.sequence.draft


def teach(drafter, *replies, owner="", salt=""):
    drafter.queue_replies(PastReply(owner, salt, pack(reply)) for reply in replies)
    drafter.index_replies()


def play(drafter, prompt, reply, prices=IDLE, **fields):
    """With every draft taken whole."""
    stream = stream_of(prompt, **fields)
    tokens = stream.sequence.tokens
    tokens.append(reply[0])
    while left := reply[len(tokens) - len(prompt) :]:
        n = 0
        if draft := offer(drafter, stream, prices):
            while draft.tokens[n : n + 1] == left[n : n + 1] != []:
                n += 1
            stream.record_result(len(draft.tokens), n)
        tokens.extend(left[: n + 1])
    return stream


def test_a_long_match_is_trusted_at_once_and_a_short_one_is_not(drafter):
    own = text(0)
    long, short = (offer(drafter, stream_of([*own, 7, *own[start:50]])) for start in (10, 48))
    assert long.tokens == own[50:66]
    assert long.chances == sorted(long.chances, reverse=True)
    assert long.chances[0] > 0.9 > 0.5 > short.chances[0]


def test_a_source_backs_off_where_its_drafts_fail(drafter):
    stream = play(drafter, [0], text(0, 500, n_vocab=6), Prices.of(1, CPU_COSTS))
    assert stream.n_drafted.total() < 60


def test_drafts_are_long_on_an_idle_device_and_absent_on_a_full_one(drafter):
    own = text(0)
    drafts = [
        offer(drafter, stream_of(own + own[:6]), Prices.of(n, GPU_COSTS)) for n in (1, 32, 1024)
    ]
    assert len(drafts[0].tokens) > len(drafts[1].tokens) > 0
    assert drafts[2] is None


def test_among_many_streams_one_with_nothing_to_copy_looks_now_and_then(drafter):
    own, stream, offered = text(0), stream_of(text(0)), []
    for stream.n_generated, token in enumerate(text(1, 21) + own[:60], 1):
        stream.sequence.tokens.append(token)
        offered.append(bool(offer(drafter, stream, Prices.of(64, GPU_COSTS))))
    assert 26 < offered.index(True) < 40
    assert all(offered[offered.index(True) :])


def test_the_commoner_way_on_wins_over_the_latest(drafter):
    start = text(0, 8)
    teach(drafter, *(text(n, 5) + start + [1, 2] for n in (1, 2, 3)), text(4, 5) + start + [3, 4])
    assert offer(drafter, stream_of(start)).tokens == [1, 2]


@pytest.mark.parametrize("other", [{"owner": "bob"}, {"salt": "t"}, {"owner": "s", "salt": "ann"}])
def test_a_reply_drafts_only_for_its_own_key_and_salt(drafter, other):
    own = {"owner": "ann", "salt": "s"}
    teach(drafter, text(0, 32) + text(1), **own)
    assert play(drafter, text(0, 32), text(1), **own).n_accepted[DraftSource.REPLIES] > 180
    assert not play(drafter, text(0, 32), text(1), **own | other).n_drafted[DraftSource.REPLIES]


def test_what_is_forgotten_is_lost_to_a_running_stream_too(drafter):
    teach(drafter, text(0))
    stream = stream_of(text(0)[:50])
    assert offer(drafter, stream)
    drafter.queue_replies([PastReply("", "", pack(text(0)))])
    drafter.clear()
    drafter.index_replies()
    stream.sequence.tokens.append(text(0)[50])
    assert offer(drafter, stream) is None


def test_the_index_keeps_the_latest_texts_and_never_mixes_scopes():
    index, texts = SuffixIndex(capacity=2000), [token_array(pack(text(n, 140))) for n in range(50)]
    for n, each in enumerate(texts):
        index.add(n % 2, each)
    found = [[*index.find_matches(n % 2, each[:40])] for n, each in enumerate(texts)]
    assert not any(found[:35])
    for each, matches in zip(texts[36:], found[36:], strict=True):
        assert {(match.text[match.at], match.length) for match in matches} == {(each[40], 32)}
    assert not any(any(index.find_matches(1 - n % 2, each[:40])) for n, each in enumerate(texts))
    index.add(0, token_array(pack(long := text(99, 3000))))
    assert any(index.find_matches(0, token_array(pack(long[:-5]))))


def test_the_index_holds_far_fewer_scopes_than_tokens_however_short_the_texts():
    class Scope:
        """It may be a kilobyte of salt."""

    index, held = SuffixIndex(capacity=4096), WeakSet()
    for n in range(1000):
        held.add(scope := Scope())
        index.add(scope, token_array(pack(text(n, 5))))
    assert 0 < len(held) < 50


def test_no_draft_holds_part_of_an_image_or_a_token_of_another_vocabulary(drafter):
    own = [*text(0, 20), -5, -6, *text(1, 20)]
    teach(drafter, own, [*text(2, 20), 50_000])
    assert offer(drafter, stream_of(own[:17])).tokens[:5] == own[17:20] + own[22:24]
    assert offer(drafter, stream_of(own + own[:20], salt="s")) is None
    assert offer(drafter, stream_of(text(2, 20))) is None


@pytest.mark.parametrize(
    ("n_out", "n_in"), [(1, 1), (0, 9), (9, 0), (20, 25), (100, 3), (3, 100)], ids=str
)
def test_a_prediction_finds_its_place_again_after_an_edit(drafter, n_out, n_in):
    old = text(0, 300)
    new = old[:80] + text(1, n_in) + old[80 + n_out :]
    stream = play(drafter, [1], new, prediction=pack(old))
    n_unchanged = 300 - n_out
    assert stream.n_accepted[DraftSource.PREDICTION] > n_unchanged * 16 / 17 - 6


def test_a_copy_goes_on_at_once_after_a_changed_name(drafter):
    own = text(0)
    stream = stream_of(own + own[:30])
    offer(drafter, stream)
    stream.sequence.tokens.extend([own[30], 7])
    assert offer(drafter, stream).tokens[:4] == own[32:36]


def test_after_an_edit_the_nearest_of_like_lines_is_taken(drafter):
    lines = [[*text(n, 10), 1, 2, 3] for n in range(12)]
    old = [token for line in lines for token in line]
    stream = stream_of([9], prediction=pack(old))
    for token in [*old[:35], 7, 1, 2, 3]:
        stream.sequence.tokens.append(token)
        draft = offer(drafter, stream)
    assert draft.tokens[:3] == lines[3][:3]


def test_an_exact_prediction_is_followed_through_lines_that_are_alike(drafter):
    own = [token for n in text(0, 20, n_vocab=3) for token in (*text(1, 40), n)]
    stream, source = play(drafter, [9], own, prediction=pack(own)), DraftSource.PREDICTION
    assert stream.n_accepted[source] == stream.n_drafted[source] > 0.9 * len(own)


def test_a_wrong_prediction_is_hardly_drafted_from(drafter):
    assert play(drafter, [1], text(1), prediction=pack(text(0))).n_drafted.total() < 200 / 8
