"""`SentMessage`, the form that each dialect's messages are first read into."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gateway.chat.bound import LANGUAGES
from gateway.chat.conversation import Role, ToolCall
from gateway.http.errors import invalid
from gateway.routes.history.content import (
    ContentItem,
    is_compaction,
    outline,
    read_content,
    read_result,
)
from gateway.routes.history.part import HistoryPart, json_text
from gateway.routes.history.thoughts import is_thought, thought_of


@dataclass(slots=True)
class SentMessage:
    """A message as a client sent it, with its content still in parts."""

    role: Role
    content: list[ContentItem] = field(default_factory=list)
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
    """Read parts into at least one message. A tool's result among them is a message of its own."""
    message = SentMessage(role)
    divided = False
    for part in parts:
        if part.type.endswith("tool_result") or (is_compaction(part) and role == "assistant"):
            if not message.is_empty:
                yield message
            yield summary_message(part) if is_compaction(part) else _read_result_part(part)
            message = SentMessage(role)
            divided = True
        elif part.type.endswith("tool_use"):
            if role != "assistant":
                problem = f"a {part.type[:40]} block belongs in a message of the assistant"
                raise invalid(part.field, problem)
            message.calls.append(
                past_call(part.text("id"), part.required("name"), part.get("input"))
            )
        elif is_thought(part):
            thought = thought_of(part)
            if thought and role == "assistant":
                message.thoughts.append(thought)
            elif thought:
                message.content.append(thought)
        else:
            message.content += read_content([part])
            message.languages |= {name: part.text(name) for name in LANGUAGES if part.get(name)}
    if not (divided and message.is_empty):
        yield message


def past_call(id: str, name: str, arguments: Any) -> ToolCall:
    text = json_text(arguments)
    return ToolCall(id, name, "{}" if text.strip() in ("", "null") else text)


def summary_message(compaction: HistoryPart) -> SentMessage:
    """Return a compaction's summary as a message of the user.

    It may open the history, or end it and then must not be continued.
    """
    return SentMessage("user", list(read_content([compaction])))


def _read_result_part(part: HistoryPart) -> SentMessage:
    content = part.get("content")
    if part.type == "tool_result" or isinstance(content, str):
        items = read_result(part.parts("content"))
    else:
        items = outline(content, f"{part.field}.content", "result")
    failed = part.get("is_error") is True
    return SentMessage("tool", list(items), call_id=part.text("tool_use_id"), failed=failed)
