from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.tasks import ReasoningMarkers
from worker.slots.text import OutputText, StopMatcher

LETTERS = "ab🦩"
STOPS = st.lists(st.text(LETTERS, max_size=3), max_size=3)


def every_split(whole):
    for n in range(len(whole) + 1):
        for cuts in combinations(range(1, len(whole)), n):
            yield [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]


def expected(text, stops):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            word = max(found, key=len)
            return text[: end - len(word)], word
    return text, ""


def written(pieces, stops, n_indent=0):
    output, text = OutputText(stops, n_indent), ""
    for piece in pieces:
        text += output.feed(piece)
        if output.stops.matched or output.indent.tripped:
            break
    return text + output.flush(), output.stops.matched


@given(st.text(LETTERS, max_size=7), STOPS)
def test_every_split_of_a_text_stops_at_the_same_place(text, stops):
    for pieces in every_split(text):
        assert written(map(str.encode, pieces), stops) == expected(text, stops)


@given(
    st.lists(st.sampled_from([*"a🦩é".encode(), 0xFF]), max_size=8).map(bytes),
    st.lists(st.text("a🦩\ufffd", max_size=2), max_size=2),
)
def test_every_split_of_any_bytes_gives_whole_characters(data, stops):
    for pieces in every_split(data):
        assert written(pieces, stops) == expected(data.decode(errors="replace"), stops)


def test_only_text_that_may_begin_a_stop_is_held_back():
    matcher = StopMatcher(["green tea"])
    assert [matcher.feed(text) for text in ("red gr", "een ", "salad, gre")] == [
        "red ",
        "",
        "green salad, ",
    ]
    assert matcher.flush() == "gre"


@pytest.mark.parametrize(
    ("text", "kept"), [("a\n  b\n c", "a\n  b\n "), ("a\n\t\tb", "a\n\t\tb"), ("a\nb", "a\n")]
)
def test_a_line_that_is_indented_too_little_ends_the_text(text, kept):
    assert {written(pieces, [], 2)[0] for pieces in every_split(text.encode())} == {kept}


THINK = ReasoningMarkers("<t>", ("</t>", "<call>"), is_open=False, stops=("END",))
CHANNELS = ReasoningMarkers("<a>", ("<e>",), is_open=False, before_answer="<final>")


@pytest.mark.parametrize(
    ("thought", "text", "stops", "kept"),
    [
        (THINK, " <t>a.b</t>\n\nc.d", [".", "\n", "t", " "], " <t>a.b</t>\n\nc"),
        (THINK, "<t>a.<call>b.c", ["."], "<t>a.<call>b"),
        (THINK, "<t>a</t>b", ["</t>"], "<t>a"),
        (THINK, "<t>aENDb", ["END"], "<t>a"),
        (THINK, "<t>a</t>b", ["a</", ">b"], "<t>a</t>b"),
        (THINK, " \nab", ["\n"], " "),
        (THINK, "<x.", ["<x"], ""),
        (THINK, "<t", ["."], "<t"),
        (THINK, "a<t>b.c", ["."], "a<t>b"),
        (ReasoningMarkers("<t>", ("</t>",), is_open=True), "a.b</t>c.d", ["."], "a.b</t>c"),
        (CHANNELS, "<a>fi<e><a>fi<e><final>a fig", ["fi"], "<a>fi<e><a>fi<e><final>a "),
        (CHANNELS, "<final>a fig", ["fi"], "<final>a "),
    ],
)
def test_stops_act_only_outside_a_thought(thought, text, stops, kept):
    for pieces in (text, *([text[:cut], text[cut:]] for cut in range(len(text)))):
        output, got = OutputText(stops, markers=thought), ""
        for piece in pieces:
            got += "" if output.stops.matched else output.feed(piece.encode())
        assert got + output.flush() == kept
        assert bool(output.stops.matched) == (kept != text)
