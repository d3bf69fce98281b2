"""A message whose content is still in parts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gateway.chat.bound import LANGUAGES
from gateway.chat.conversation import Role, ToolCall
from gateway.http.errors import invalid
from gateway.routes.history.content import Said, content_of, is_compaction, outline, result_of
from gateway.routes.history.part import HistoryPart, json_text
from gateway.routes.history.thoughts import is_thought, thought_of


@dataclass(slots=True)
class SentMessage:
    role: Role
    content: list[Said] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""  # of the call that it answers
    name: str = ""
    failed: bool = False
    separator: str = ""  # between its parts, if not the dialect's own
    languages: dict[str, str] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.content or self.thoughts or self.calls)


def read_message(role: Role, parts: Iterable[HistoryPart]) -> Iterator[SentMessage]:
    """At least one. Tools' results stand among the parts, and divide the message where they do."""
    message, divided = SentMessage(role), False
    for part in parts:
        if part.type.endswith("tool_result") or (is_compaction(part) and role == "assistant"):
            yield from () if message.is_empty else [message]
            yield summary(part) if is_compaction(part) else _result(part)
            message, divided = SentMessage(role), True
        elif part.type.endswith("tool_use"):
            if role != "assistant":
                problem = f"a {part.type[:40]} block belongs in a message of the assistant"
                raise invalid(part.field, problem)
            message.calls.append(
                past_call(part.text("id"), part.required("name"), part.get("input"))
            )
        elif is_thought(part):
            if thought := thought_of(part):
                (message.thoughts if role == "assistant" else message.content).append(thought)
        else:
            message.content += content_of([part])
            message.languages |= {name: part.text(name) for name in LANGUAGES if part.get(name)}
    if not (divided and message.is_empty):
        yield message


def past_call(id: str, name: str, arguments: Any) -> ToolCall:
    text = json_text(arguments)
    return ToolCall(id, name, "{}" if text.strip() in ("", "null") else text)


def summary(compaction: HistoryPart) -> SentMessage:
    """It is the user's, because it may open the history, or end it and must not be continued."""
    return SentMessage("user", list(content_of([compaction])))


def _result(part: HistoryPart) -> SentMessage:
    content = part.get("content")
    if part.type == "tool_result" or isinstance(content, str):
        said = result_of(part.parts("content"))
    else:
        said = outline(content, f"{part.field}.content", "result")
    failed = part.get("is_error") is True
    return SentMessage("tool", list(said), call_id=part.text("tool_use_id"), failed=failed)
