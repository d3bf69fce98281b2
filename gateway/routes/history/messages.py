"""Sent messages as a conversation's. This alone decides what becomes of an attachment."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gateway.chat.conversation import Message, ToolCall
from gateway.generation.errors import text_only
from gateway.http.census import check_json
from gateway.http.errors import ApiError
from gateway.routes.blocks import finished_members
from gateway.routes.history.attachments import Attachment
from gateway.routes.history.content import Said
from gateway.routes.history.sent import SentMessage

# On these words, Claude Code takes the attachment out of its history.
_HEALING = {"image": ". Could not process image", "file": ". Could not process PDF"}


def as_messages(sent: Iterable[SentMessage], separator: str) -> tuple[Message, ...]:
    """`separator` is what the dialect puts between two parts."""
    history = list(sent)
    arguments = (call.arguments for message in history for call in message.calls)
    check_json(arguments, "the JSON in the arguments of past calls")
    if attachment := _in_opening_question(history):
        error = text_only(attachment.field, attachment.kind)
        raise ApiError(400, error.message + _HEALING.get(attachment.kind, ""), error.param)
    return tuple(
        Message(
            role=message.role,
            content="Error: " * message.failed
            + (message.separator or separator).join(map(_text, message.content)),
            reasoning="\n\n".join(message.thoughts),
            tool_calls=tuple(map(_closed, message.calls)),
            tool_call_id=message.call_id,
            name=message.name,
            languages=tuple(message.languages.items()),
        )
        for message in history
    )


def _in_opening_question(history: Sequence[SentMessage]) -> Attachment | None:
    """The one place where a refusal ends no session.

    Later, agents send what a tool has read as the user's, and send it again with every turn.
    """
    turns = [message for message in history if message.role != "system"]
    if turns and turns[-1].role == "assistant" and not turns[-1].calls:
        turns.pop()  # a reply to continue
    if not turns or any(message.role != "user" for message in turns):
        return None
    return next((said for said in turns[-1].content if isinstance(said, Attachment)), None)


def _text(said: Said) -> str:
    if isinstance(said, Attachment):
        return f"[{said.kind} left out: this model reads only text]"
    return said


def _closed(call: ToolCall) -> ToolCall:
    """A call that a limit cut short stays in the history, and must not fail every later turn."""
    return replace(call, arguments=finished_members(call.arguments) or call.arguments)
