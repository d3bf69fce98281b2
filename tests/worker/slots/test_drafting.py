from random import Random

from protocol.params import Params
from worker.slots.drafting import Lookup, LookupDrafter, Wish
from worker.slots.shelf import Shelf
from worker.slots.slot import Cached, Slot


def test_drafts_grow_while_a_text_is_copied():
    lookup, lengths = Lookup(list(range(100))), []
    for token in range(40):
        lookup.extend([token])
        draft = lookup.guess(16, break_even=0.4)
        assert draft == list(range(token + 1, token + 1 + len(draft)))
        lengths.append(len(draft))
    assert lengths == sorted(lengths)
    assert lengths[3] == 0
    assert lengths[-1] >= 8


def test_a_long_match_is_trusted_at_once_and_a_short_one_is_not():
    text = list(range(100))
    assert Lookup([*text, 999, *text[10:50]]).guess(16, break_even=0.4) == text[50:66]
    assert Lookup([*text, 999, *text[46:50]]).guess(16, break_even=0.4) == []


def lone_draft(n_matching, n_max=16, n_min=0):
    slot = Slot(0, 0)
    slot.pending.extend([*range(100), *range(n_matching)])
    [draft] = LookupDrafter().draft([Wish(slot, Params(speculative_n_min=n_min), n_max)])
    return len(draft)


def test_a_lone_stream_and_its_draft_make_an_even_batch_where_the_limits_allow():
    assert {lone_draft(n) for n in range(3, 60)} == {0, *range(3, 16, 2)}
    assert [lone_draft(50, n_max) for n_max in range(6)] == [0, 0, 2, 3, 3, 5]
    assert lone_draft(50, n_max=4, n_min=4) == 4


def test_lookup_backs_off_where_its_guesses_fail():
    lookup, random, drafted = Lookup([0]), Random(0), 0
    for _ in range(500):
        lookup.extend([random.randrange(6)])
        drafted += len(lookup.guess(16, break_even=0.4))
    assert drafted < 15


def test_the_shelf_keeps_its_budget_by_dropping_the_oldest():
    shelf = Shelf(100)
    for task, size in enumerate((40, 40, 40, 101)):
        shelf.put(Cached(task), bytearray(size))
    assert ([cached.task for cached in shelf], shelf.used) == ([1, 2], 80)
