"""The end of a prompt: where the template leaves off, and what the client has begun after it."""

from gateway.chat.conversation import Message
from gateway.chat.reasoning import Tags, ThoughtState


def end_prompt(
    prompt: str, begun: Message | None, tags: Tags | None, may_think: bool
) -> tuple[str, ThoughtState]:
    """Continues a prompt that ends where the assistant speaks, and tells what comes next."""
    if tags is None:
        return prompt + (begun.content if begun else ""), ThoughtState.ANSWERING
    stage = tags.stage_after(prompt)
    thought, answer = _divide(begun, tags) if begun else (None, None)
    if thought is not None:
        if stage is not ThoughtState.OPENED:
            prompt += tags.open + tags.after_open
        prompt, stage = prompt + thought, ThoughtState.THINKING
    if answer is None and (may_think or stage is not ThoughtState.OPENED):
        return prompt, stage
    if stage in (ThoughtState.OPENED, ThoughtState.THINKING):
        prompt += tags.close + tags.after_close
    return prompt + tags.before_answer + (answer or ""), ThoughtState.ANSWERING


def begun_answer(begun: Message | None, tags: Tags | None) -> str:
    if begun is None:
        return ""
    return (_divide(begun, tags)[1] or "") if tags else begun.content


def _divide(begun: Message, tags: Tags) -> tuple[str | None, str | None]:
    """A message's thought and its answer, each None if it is not begun."""
    inline = begun.content.lstrip()
    if not inline.startswith(tags.open):
        return begun.reasoning or None, begun.content or None
    inline = inline.removeprefix(tags.open).removeprefix(tags.after_open)
    thought, closed, answer = inline.partition(tags.close)
    return thought, answer.removeprefix(tags.after_close) if closed else None
