"""A template's own format, found by rendering sample turns and comparing them."""

import re
from dataclasses import replace
from typing import Any

from gateway.chat.formats.atoms import (
    BLANKS,
    MARKER,
    as_pattern,
    common_end,
    common_start,
    first_marker,
    last_marker,
    with_indexes,
)
from gateway.chat.formats.derive_arguments import derive_arguments
from gateway.chat.formats.format import CallSyntax, Sections
from gateway.chat.pattern import Blank
from gateway.chat.reasoning import EFFORTS, Tags
from gateway.chat.samples import (
    ANSWER,
    ASSISTANT,
    CALL,
    IDS,
    NAME,
    OTHER_CALL,
    QUESTION,
    THOUGHT,
    USER,
    VALUE,
    Samples,
)

_THOUGHTS: tuple[dict[str, Any], ...] = tuple(
    {key: THOUGHT} for key in ("reasoning_content", "thinking", "reasoning")
)
_UP_TO_JSON = re.compile(rf"[^{{{''.join(BLANKS.values())}]*")


def derive_tags(samples: Samples) -> Tags | None:
    """The markers that stand on both sides of a thought, before an answer or before a call."""
    for fields in _THOUGHTS:
        for message in (ASSISTANT | fields, samples.asking(CALL, **fields)):
            before, found, after = samples.turn(message).partition(THOUGHT)
            opening, closing = last_marker(before), first_marker(after)
            if found and opening and closing:
                after_open = before.rpartition(opening)[2]
                after = after.partition(closing)[2]
                tags = Tags(opening, closing, after_open, after[: -len(after.lstrip())])
                return replace(tags, variants=_variants(samples, tags))
    return None


def _variants(samples: Samples, tags: Tags) -> tuple[tuple[str, str], ...]:
    """K2-Horizon opens a thought with another tag for each effort."""
    if last_marker(samples.turn()) != tags.open or tags.close != f"</{tags.open[1:]}":
        return ()
    openings = (last_marker(samples.turn(reasoning_effort=effort)) for effort in EFFORTS)
    others = dict.fromkeys(text for text in openings if text not in ("", tags.open, tags.close))
    return tuple((opening, f"</{opening[1:]}") for opening in others)


def derive_sections(samples: Samples, tags: Tags | None) -> Sections | None:
    """A pair of markers that the model writes around its answer."""
    turn = samples.turn(ASSISTANT)
    before, _, after = turn.removeprefix(common_start(turn, samples.turn())).partition(ANSWER)
    opening, closing = _without_thought(before, tags).strip(), first_marker(after)
    ending = first_marker(after.lstrip().removeprefix(closing))
    is_the_model_s = MARKER.fullmatch(opening) and opening not in samples.turn()
    return Sections(opening, closing) if is_the_model_s and ending else None


def derive_ending(samples: Samples, sections: Sections | None) -> str:
    """The marker that ends an assistant's turn."""
    after = samples.turn(ASSISTANT, USER).partition(ANSWER)[2].partition(QUESTION)[0]
    return first_marker(after.removeprefix(sections.close if sections else ""))


def derive_calls(samples: Samples, tags: Tags | None, ending: str) -> CallSyntax | None:
    if not (derived := derive_arguments(samples)):
        return None
    arguments, finder = derived
    answered = samples.turn(ASSISTANT)
    pieces = finder.split(_calls_alone(samples.turn(samples.asking(CALL, OTHER_CALL)), answered))
    if len(pieces) != 3:  # it takes one call at a time
        pieces = finder.split(_calls_alone(samples.turn(samples.asking(CALL)), answered))
    before, *middle, after = (_with_blanks(piece) for piece in pieces)
    before = _without_thought(before, tags).lstrip()
    after = after.rpartition(ending)[0] if ending and ending in after else after
    head, tail, separator = before, after, ""
    if middle:
        head = common_end(before, middle[0])
        tail = common_start(after, middle[0].removesuffix(head))
        separator = middle[0].removesuffix(head).removeprefix(tail)
    shared, closer = before.removesuffix(head), after.removeprefix(tail).rstrip()
    opener = _opener(shared or head, ending)
    with_text = samples.turn(samples.asking(CALL, content=ANSWER))
    return CallSyntax(
        opener=opener,
        list_opener=shared.removeprefix(opener),
        head=as_pattern(head if shared else head.removeprefix(opener)),
        arguments=arguments,
        tail=as_pattern(tail.rstrip()),
        separator=separator,
        closer=closer,
        one_opener=bool(shared),
        text_after=ANSWER in with_text.partition(VALUE)[2],
    )


def _calls_alone(turn: str, answered: str) -> str:
    """Without what a turn of text has too: the cue before it, and the end of the turn."""
    before, _, after = answered.partition(ANSWER)
    turn = turn.removeprefix(common_start(turn, before))
    if (end := common_end(turn, after)).strip():
        return turn.removesuffix(end)
    # A turn of calls has an end token of its own.
    return turn.rstrip().removesuffix(last_marker(turn) if after.strip() else "")


def _with_blanks(text: str) -> str:
    text = text.replace(NAME, BLANKS[Blank.NAME])
    return with_indexes(re.sub("|".join(IDS), BLANKS[Blank.ID], text))


def _without_thought(text: str, tags: Tags | None) -> str:
    return text.rpartition(tags.close)[2] if tags else text


def _opener(text: str, ending: str) -> str:
    """As little of a call's beginning as will not be met in ordinary text."""
    literal = _UP_TO_JSON.match(text)
    assert literal
    markers = [found for found in MARKER.finditer(literal[0]) if found[0] != ending]
    return literal[0][: markers[0].end()] if markers else literal[0].rstrip()
