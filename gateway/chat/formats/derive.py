"""Derive a template's format, by rendering sample turns and comparing them."""

import re
from dataclasses import replace

from gateway.chat.formats.compare import (
    MARKER,
    PLACEHOLDERS,
    as_pattern,
    common_end,
    common_start,
    first_marker,
    last_marker,
    with_indexes,
)
from gateway.chat.formats.derive_arguments import derive_arguments
from gateway.chat.formats.format import CallSyntax, Sections
from gateway.chat.pattern import Placeholder
from gateway.chat.reasoning import EFFORTS, ReasoningTags
from gateway.chat.samples import (
    ANSWER,
    ASSISTANT,
    CALL,
    IDS,
    NAME,
    OTHER_CALL,
    QUESTION,
    REASONING_FIELDS,
    THOUGHT,
    USER,
    VALUE,
    SampleRenderer,
)

_UP_TO_JSON = re.compile(rf"[^{{{''.join(PLACEHOLDERS.values())}]*")


def derive_tags(samples: SampleRenderer) -> ReasoningTags | None:
    """Find the markers on both sides of a thought, before an answer or before a call."""
    for field in REASONING_FIELDS:
        fields = {field: THOUGHT}
        for message in (ASSISTANT | fields, samples.calling(CALL, **fields)):
            before, found, after = samples.turn(message).partition(THOUGHT)
            opening, closing = last_marker(before), first_marker(after)
            if found and opening and closing:
                after_open = before.rpartition(opening)[2]
                after = after.partition(closing)[2]
                tags = ReasoningTags(opening, closing, after_open, after[: -len(after.lstrip())])
                return replace(tags, variants=_derive_variants(samples, tags))
    return None


def _derive_variants(samples: SampleRenderer, tags: ReasoningTags) -> tuple[tuple[str, str], ...]:
    """Find the tags of other reasoning efforts. K2-Horizon has a pair for each."""
    if last_marker(samples.turn()) != tags.open or tags.close != f"</{tags.open[1:]}":
        return ()
    openings = (last_marker(samples.turn(reasoning_effort=effort)) for effort in EFFORTS)
    others = dict.fromkeys(text for text in openings if text not in ("", tags.open, tags.close))
    return tuple((opening, f"</{opening[1:]}") for opening in others)


def derive_sections(samples: SampleRenderer, tags: ReasoningTags | None) -> Sections | None:
    """Find a pair of markers that the model writes around its answer."""
    turn = samples.turn(ASSISTANT)
    before, _, after = turn.removeprefix(common_start(turn, samples.turn())).partition(ANSWER)
    opening = _without_thought(before, tags).strip()
    closing = first_marker(after)
    ending = first_marker(after.lstrip().removeprefix(closing))
    is_generated = MARKER.fullmatch(opening) and opening not in samples.turn()
    return Sections(opening, closing) if is_generated and ending else None


def derive_ending(samples: SampleRenderer, sections: Sections | None) -> str:
    """Find the marker that ends an assistant's turn."""
    after = samples.turn(ASSISTANT, USER).partition(ANSWER)[2].partition(QUESTION)[0]
    return first_marker(after.removeprefix(sections.close if sections else ""))


def derive_calls(
    samples: SampleRenderer, tags: ReasoningTags | None, ending: str
) -> CallSyntax | None:
    """Find the syntax of calls, from the text before, between and after two calls' arguments."""
    derived = derive_arguments(samples)
    if derived is None:
        return None
    arguments, arguments_regex = derived
    answered = samples.turn(ASSISTANT)
    pieces = arguments_regex.split(
        _strip_turn(samples.turn(samples.calling(CALL, OTHER_CALL)), answered)
    )
    if len(pieces) != 3:  # the template takes one call at a time
        pieces = arguments_regex.split(_strip_turn(samples.turn(samples.calling(CALL)), answered))
    before, *middle, after = (_insert_placeholders(piece) for piece in pieces)
    before = _without_thought(before, tags).lstrip()
    after = after.rpartition(ending)[0] if ending and ending in after else after
    head = before
    tail = after
    separator = ""
    if middle:
        head = common_end(before, middle[0])
        tail = common_start(after, middle[0].removesuffix(head))
        separator = middle[0].removesuffix(head).removeprefix(tail)
    shared = before.removesuffix(head)  # what is written once for all the calls
    opener = _find_opener(shared or head, ending)
    with_text = samples.turn(samples.calling(CALL, content=ANSWER))
    return CallSyntax(
        opener=opener,
        list_opener=shared.removeprefix(opener),
        head=as_pattern(head if shared else head.removeprefix(opener)),
        arguments=arguments,
        tail=as_pattern(tail.rstrip()),
        separator=separator,
        closer=after.removeprefix(tail).rstrip(),
        one_opener=bool(shared),
        text_after=ANSWER in with_text.partition(VALUE)[2],
    )


def _strip_turn(turn: str, answered: str) -> str:
    """Strip what a turn of text has too: the generation prompt, and the end of the turn."""
    before, _, after = answered.partition(ANSWER)
    turn = turn.removeprefix(common_start(turn, before))
    end = common_end(turn, after)
    if end.strip():
        return turn.removesuffix(end)
    # A turn of calls has an end token of its own.
    return turn.rstrip().removesuffix(last_marker(turn) if after.strip() else "")


def _insert_placeholders(text: str) -> str:
    text = text.replace(NAME, PLACEHOLDERS[Placeholder.NAME])
    return with_indexes(re.sub("|".join(IDS), PLACEHOLDERS[Placeholder.ID], text))


def _without_thought(text: str, tags: ReasoningTags | None) -> str:
    return text.rpartition(tags.close)[2] if tags else text


def _find_opener(text: str, ending: str) -> str:
    """Return the shortest beginning of a call that will not be met in ordinary text."""
    literal = _UP_TO_JSON.match(text)
    assert literal
    markers = [found for found in MARKER.finditer(literal[0]) if found[0] != ending]
    return literal[0][: markers[0].end()] if markers else literal[0].rstrip()
