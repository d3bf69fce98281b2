"""What a template can do with a history, found by rendering samples with it."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.chat import variables
from gateway.chat.reasoning import EFFORTS, Tags
from gateway.chat.samples import (
    ANSWER,
    ASSISTANT,
    CALL,
    DESCRIPTION,
    OTHER_CALL,
    OTHER_VALUE,
    THOUGHT,
    USER,
    VALUE,
    Entry,
    Samples,
    result_of,
)

WithThought = Callable[[Entry, str], Entry]

_SIGN = "zSign"
_SYSTEM: Entry = {"role": "system", "content": _SIGN}


@dataclass(frozen=True, slots=True)
class Traits:
    system_role: bool
    steady_system: bool  # whether it is written also when the user has not spoken last
    later_system: bool  # whether a system message that is not the first keeps its place
    with_thought: WithThought  # how it is given a message's reasoning
    needs_thought: bool  # whether every assistant message must have some, if only empty
    keeps_reasoning: bool  # of the turns before the user's last
    thought_and_text: bool  # whether a message with calls can have both
    reasoning_effort: bool
    lists_tools: bool
    writes_calls: bool
    parallel_calls: bool
    text_and_calls: bool  # false if text in a message takes the place of its calls
    object_arguments: bool  # otherwise a call's arguments are given as JSON text
    no_text: str | None  # the content of a message that has only calls
    short_ids: bool  # whether a call's id must be nine letters and digits
    writes_results: bool
    lone_results: bool  # whether it writes a result that follows no call


def find_traits(samples: Samples, tags: Tags | None) -> Traits:
    prompt, turn, asking = samples.prompt, samples.turn, samples.asking
    writes_calls = samples.writes_calls()
    thinking = _find_thought(samples, tags)
    long_call = CALL._replace(id="call_" + "0" * 24)
    return Traits(
        system_role=_SIGN in prompt(_SYSTEM, USER),
        steady_system=_SIGN in prompt(_SYSTEM, USER, ASSISTANT),
        later_system=_SIGN in turn(ASSISTANT, _SYSTEM, USER),
        with_thought=thinking,
        needs_thought=samples.needs_thought,
        keeps_reasoning=_keeps(samples, thinking, kept=True),
        thought_and_text=bool(turn(thinking(asking(CALL, content=ANSWER), THOUGHT))),
        reasoning_effort=len({prompt(USER, **variables.effort(e)) for e in EFFORTS} - {""}) > 1,
        lists_tools=DESCRIPTION in samples.with_tools(USER),
        writes_calls=writes_calls,
        parallel_calls=not writes_calls or OTHER_VALUE in turn(asking(CALL, OTHER_CALL)),
        text_and_calls=VALUE in turn(asking(CALL, content=ANSWER)),
        object_arguments=samples.objects,
        no_text=samples.no_text,
        short_ids=writes_calls and not turn(asking(long_call)),
        writes_results=_SIGN in turn(asking(CALL), result_of(CALL, _SIGN)),
        lone_results=_SIGN in turn(ASSISTANT, result_of(CALL, _SIGN)),
    )


def _find_thought(samples: Samples, tags: Tags | None) -> WithThought:
    for way in (*map(_in_field, ("reasoning_content", "thinking", "reasoning")), _in_part):
        for message in (ASSISTANT, samples.asking(CALL)):
            turn = samples.turn(way(message, THOUGHT), **variables.past_reasoning(True))
            if THOUGHT in turn and not any(f"{THOUGHT}{mark}" in turn for mark in "'\""):
                return way
    # Any template copies tags that are in the text. Only one that can also drop them expects them.
    if tags and [_keeps(samples, _in_text(tags), kept) for kept in (True, False)] == [True, False]:
        return _in_text(tags)
    return _in_field("reasoning_content")


def _keeps(samples: Samples, way: WithThought, kept: bool) -> bool:
    """Some keep it only beside calls."""
    called = [way(samples.asking(CALL), THOUGHT), result_of(CALL), ASSISTANT]
    return any(
        THOUGHT in samples.turn(*turns, USER, ASSISTANT, USER, **variables.past_reasoning(kept))
        for turns in ([way(ASSISTANT, THOUGHT)], called)
    )


def _in_field(name: str) -> WithThought:
    return lambda entry, thought: entry | {name: thought}


def _in_part(entry: Entry, thought: str) -> Entry:
    text = [{"type": "text", "text": entry["content"]}] if entry["content"] else []
    return entry | {"content": [{"type": "thinking", "thinking": thought}, *text]}


def _in_text(tags: Tags) -> WithThought:
    return lambda entry, thought: (
        entry | {"content": f"{tags.open}{thought}{tags.close}{entry['content'] or ''}"}
    )
