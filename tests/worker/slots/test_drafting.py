from random import Random

from worker.slots.drafting import Lookup
from worker.slots.shelf import Shelf
from worker.slots.slot import Cached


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
