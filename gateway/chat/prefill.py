"""The end of a prompt: where the template leaves off, and what the client has begun after it."""

from gateway.chat.conversation import Message
from gateway.chat.formats.format import Format
from gateway.chat.reasoning import Tags, ThoughtState


def end_prompt(
    prompt: str, begun: Message | None, format: Format, may_think: bool
) -> tuple[str, ThoughtState]:
    """Continues a prompt that ends where the assistant speaks, and tells what comes next."""
    tags, stage = format.tags, _stage_after(prompt, format)
    thought, answer = _divide(begun, tags)
    if tags and thought is not None and not (format.headed and stage is ThoughtState.ANSWERING):
        if stage is not ThoughtState.OPENED:
            prompt += before_section(prompt, format) + tags.open + tags.after_open
        prompt, stage = prompt + thought, ThoughtState.THINKING
    closes = answer is not None or (stage is ThoughtState.OPENED and not may_think)
    if tags and closes and stage in (ThoughtState.OPENED, ThoughtState.THINKING):
        prompt, stage = prompt + tags.close + tags.after_close, ThoughtState.CLOSED
    if answer is None:
        return prompt, stage
    if format.headed and stage is not ThoughtState.ANSWERING:
        prompt += before_section(prompt, format) + format.headed.open
    return prompt + answer, ThoughtState.ANSWERING


def before_section(prompt: str, format: Format) -> str:
    """What must still follow `prompt` before a section's header."""
    headed = format.headed
    return headed.next if headed and not prompt.endswith(headed.next) else ""


def begun_answer(begun: Message | None, tags: Tags | None) -> str:
    return _divide(begun, tags)[1] or ""


def _stage_after(prompt: str, format: Format) -> ThoughtState:
    ending, tags = prompt.rstrip(), format.tags
    if format.headed and prompt.endswith(format.headed.open):
        return ThoughtState.ANSWERING
    if tags and ending.endswith(tags.openings):
        return ThoughtState.OPENED
    # Where every section ends as a thought does, that ending is no sign that there has been one.
    shared = tags and format.headed and format.headed.close == tags.close
    closed = not tags or (ending.endswith(tags.close) and not shared)
    return ThoughtState.CLOSED if closed else ThoughtState.START


def _divide(begun: Message | None, tags: Tags | None) -> tuple[str | None, str | None]:
    """A message's thought and its answer, each None if it is not begun."""
    if begun is None:
        return None, None
    inline = begun.content.lstrip()
    if tags is None or not inline.startswith(tags.open):
        return begun.reasoning or None, begun.content or None
    inline = inline.removeprefix(tags.open).removeprefix(tags.after_open)
    thought, closed, answer = inline.partition(tags.close)
    return thought, answer.removeprefix(tags.after_close) if closed else None
