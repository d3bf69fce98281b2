from random import Random

from worker.sampling.drafts import Lookup


def confidence(lookup):
    return draft.confidence if (draft := lookup.guess(16)) else 0


def test_confidence_grows_while_a_text_is_copied():
    lookup, confidences = Lookup(list(range(100))), []
    for token in range(40):
        lookup.extend([token])
        if draft := lookup.guess(16):
            assert draft.tokens == list(range(token + 1, token + 17))
        confidences.append(confidence(lookup))
    assert confidences == sorted(confidences)
    assert confidences[2] == 0
    assert confidences[-1] > 0.9


def test_a_long_match_is_trusted_at_once_and_a_short_one_is_not():
    text = list(range(100))
    long, short = (Lookup([*text, 999, *text[start:50]]) for start in (10, 46))
    assert long.guess(16).tokens == text[50:66]
    assert confidence(long) > 0.9 > 0.5 > confidence(short)


def test_lookup_backs_off_where_its_guesses_fail():
    lookup, random, n_trusted = Lookup([0]), Random(0), 0
    for _ in range(500):
        lookup.extend([random.randrange(6)])
        n_trusted += confidence(lookup) > 0.4
    assert n_trusted < 15
