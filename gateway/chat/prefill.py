"""Finish a prompt: append the assistant message that the client began, with its tags."""

from gateway.chat.conversation import Message
from gateway.chat.formats.format import Format
from gateway.chat.reasoning import ReasoningTags, ThoughtState


def finish_prompt(
    prompt: str, prefill: Message | None, format: Format, may_think: bool
) -> tuple[str, ThoughtState]:
    """Append the prefill to a rendered prompt. Also return the state in which the reply starts."""
    tags = format.tags
    state = _state_after(prompt, format)
    thought, answer = _split_thought(prefill, tags)
    if tags and thought is not None and state is not ThoughtState.ANSWERING:
        if state is not ThoughtState.OPENED:
            prompt += before_section(prompt, format) + tags.open + tags.after_open
        prompt += thought
        state = ThoughtState.THINKING
    closes = answer is not None or (state is ThoughtState.OPENED and not may_think)
    if tags and closes and state in (ThoughtState.OPENED, ThoughtState.THINKING):
        prompt += tags.close + tags.after_close
        state = ThoughtState.CLOSED
    if answer is None:
        return prompt, state
    if format.required_sections and state is not ThoughtState.ANSWERING:
        prompt += before_section(prompt, format) + format.required_sections.open
    return prompt + answer, ThoughtState.ANSWERING


def before_section(prompt: str, format: Format) -> str:
    """Return the separator that `prompt` still needs before a section's header."""
    return "" if prompt.endswith(format.section_separator) else format.section_separator


def prefilled_answer(prefill: Message | None, tags: ReasoningTags | None) -> str:
    return _split_thought(prefill, tags)[1] or ""


def _state_after(prompt: str, format: Format) -> ThoughtState:
    ending = prompt.rstrip()
    tags = format.tags
    if format.required_sections and prompt.endswith(format.required_sections.open):
        return ThoughtState.ANSWERING
    if tags and ending.endswith(tags.openings):
        return ThoughtState.OPENED
    # Where every section ends as a thought does, that ending is no sign that there has been one.
    shared = tags and format.required_sections and format.required_sections.close == tags.close
    closed = not tags or (ending.endswith(tags.close) and not shared)
    return ThoughtState.CLOSED if closed else ThoughtState.START


def _split_thought(
    prefill: Message | None, tags: ReasoningTags | None
) -> tuple[str | None, str | None]:
    """Split a message into its thought and its answer. Each is None if it has not begun."""
    if prefill is None:
        return None, None
    inline = prefill.content.lstrip()
    if tags is None or not inline.startswith(tags.open):
        return prefill.reasoning or None, prefill.content or None
    inline = inline.removeprefix(tags.open).removeprefix(tags.after_open)
    thought, closed, answer = inline.partition(tags.close)
    return thought, answer.removeprefix(tags.after_close) if closed else None
