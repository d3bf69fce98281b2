"""Detect which features a template supports, by rendering sample messages with it."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.chat import variables
from gateway.chat.reasoning import EFFORTS, ReasoningTags
from gateway.chat.samples import (
    ANSWER,
    ASSISTANT,
    CALL,
    DESCRIPTION,
    OTHER_CALL,
    OTHER_VALUE,
    REASONING_FIELDS,
    THOUGHT,
    USER,
    VALUE,
    Entry,
    SampleRenderer,
    result_of,
)

WithThought = Callable[[Entry, str], Entry]

_SENTINEL = "zSign"
_SYSTEM: Entry = {"role": "system", "content": _SENTINEL}


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """What a template does with system messages, reasoning, tool calls and their results."""

    system_role: bool
    steady_system: bool  # whether system text is written even if the user did not speak last
    later_system: bool  # whether a system message that is not the first keeps its place
    with_thought: WithThought  # puts a message's reasoning where the template looks for it
    needs_thought: bool  # whether every assistant message must have some, if only empty
    keeps_reasoning: bool  # whether it writes that of turns before the user's last message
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


def find_traits(samples: SampleRenderer, tags: ReasoningTags | None) -> TemplateTraits:
    """Detect a template's traits. Each test renders samples, and looks for one of their words."""
    prompt = samples.prompt
    turn = samples.turn
    calling = samples.calling
    writes_calls = samples.writes_calls()
    with_thought = _find_thought_position(samples, tags)
    long_call = CALL._replace(id="call_" + "0" * 24)
    effort_prompts = {prompt(USER, **variables.effort(level)) for level in EFFORTS}
    return TemplateTraits(
        system_role=_SENTINEL in prompt(_SYSTEM, USER),
        steady_system=_SENTINEL in prompt(_SYSTEM, USER, ASSISTANT),
        later_system=_SENTINEL in turn(ASSISTANT, _SYSTEM, USER),
        with_thought=with_thought,
        needs_thought=samples.needs_thought,
        keeps_reasoning=_writes_past_reasoning(samples, with_thought, kept=True),
        thought_and_text=bool(turn(with_thought(calling(CALL, content=ANSWER), THOUGHT))),
        reasoning_effort=len(effort_prompts - {""}) > 1,
        lists_tools=DESCRIPTION in samples.with_tools(USER),
        writes_calls=writes_calls,
        parallel_calls=not writes_calls or OTHER_VALUE in turn(calling(CALL, OTHER_CALL)),
        text_and_calls=VALUE in turn(calling(CALL, content=ANSWER)),
        object_arguments=samples.object_arguments,
        no_text=samples.no_text,
        short_ids=writes_calls and not turn(calling(long_call)),
        writes_results=_SENTINEL in turn(calling(CALL), result_of(CALL, _SENTINEL)),
        lone_results=_SENTINEL in turn(ASSISTANT, result_of(CALL, _SENTINEL)),
    )


def _find_thought_position(samples: SampleRenderer, tags: ReasoningTags | None) -> WithThought:
    """Find where the template takes a message's reasoning: a field, a content part or the text."""
    for with_thought in (*map(_in_field, REASONING_FIELDS), _in_part):
        for message in (ASSISTANT, samples.calling(CALL)):
            turn = samples.turn(with_thought(message, THOUGHT), **variables.past_reasoning(True))
            if THOUGHT in turn and not any(f"{THOUGHT}{mark}" in turn for mark in "'\""):
                return with_thought
    # Any template copies tags that are in the text. Only one that can also drop them expects them.
    if tags:
        in_text = _in_text(tags)
        can_keep = _writes_past_reasoning(samples, in_text, kept=True)
        if can_keep and not _writes_past_reasoning(samples, in_text, kept=False):
            return in_text
    return _in_field("reasoning_content")


def _writes_past_reasoning(samples: SampleRenderer, with_thought: WithThought, kept: bool) -> bool:
    """Return whether past reasoning is written. Some templates keep it only beside calls."""
    called = [with_thought(samples.calling(CALL), THOUGHT), result_of(CALL), ASSISTANT]
    return any(
        THOUGHT in samples.turn(*turns, USER, ASSISTANT, USER, **variables.past_reasoning(kept))
        for turns in ([with_thought(ASSISTANT, THOUGHT)], called)
    )


def _in_field(name: str) -> WithThought:
    return lambda entry, thought: entry | {name: thought}


def _in_part(entry: Entry, thought: str) -> Entry:
    text = [{"type": "text", "text": entry["content"]}] if entry["content"] else []
    return entry | {"content": [{"type": "thinking", "thinking": thought}, *text]}


def _in_text(tags: ReasoningTags) -> WithThought:
    return lambda entry, thought: (
        entry | {"content": f"{tags.open}{thought}{tags.close}{entry['content'] or ''}"}
    )
