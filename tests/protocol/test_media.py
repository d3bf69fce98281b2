"""Spans of media among a prompt's tokens."""

from gateway.generation.truncation import cut
from protocol.media import prefix_of_whole_spans, span_ids, spans_in
from protocol.tokens import count, pack, unpack

TILE, OTHER = span_ids("p", b"file", 0, 4), span_ids("p", b"file", 1, 1)
PROMPT = pack([5]) + TILE + OTHER + TILE + pack([6, 7])


def test_the_ids_are_those_that_stored_states_are_named_by():
    assert unpack(TILE) == [-1375036342, -1156193916, -1348920746, -749496937]
    assert TILE not in (span_ids("q", b"file", 0, 4), span_ids("p", b"other", 0, 4))


def test_spans_are_found_even_side_by_side():
    assert [*spans_in(PROMPT)] == [(1, 5), (5, 6), (6, 10)]
    assert not [*spans_in(b""), *spans_in(pack([1, 2]))]


def test_no_prefix_and_no_cut_ends_inside_a_span():
    limits, whole = range(count(PROMPT) + 1), [0, 1, 1, 1, 1, 5, 6, 6, 6, 6, 10, 11, 12]
    assert [prefix_of_whole_spans(unpack(PROMPT), n) for n in limits] == whole
    assert [count(cut(PROMPT, n, "right")) for n in limits] == whole
    assert [count(cut(PROMPT, n, "left")) for n in limits] == [
        0,
        1,
        2,
        2,
        2,
        2,
        6,
        7,
        7,
        7,
        7,
        11,
        12,
    ]
