"""Sent messages as a conversation's. This alone decides what becomes of an attachment."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gateway.chat.conversation import Message, ToolCall
from gateway.generation.media import HEALING, RequestMedia, unreadable
from gateway.http.errors import ApiError, invalid
from gateway.http.json_limits import check_json
from gateway.routes.blocks import finished_members
from gateway.routes.history.attachments import Attachment
from gateway.routes.history.content import Said
from gateway.routes.history.sent import SentMessage

_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*[\r\n]*", re.MULTILINE)


def as_messages(
    sent: Iterable[SentMessage], separator: str, media: RequestMedia | None
) -> tuple[Message, ...]:
    """`separator` is what the dialect puts between two parts."""
    history = list(_without_billing_lines(sent))
    arguments = (call.arguments for message in history for call in message.calls)
    check_json(arguments, "the JSON in the arguments of past calls")
    for said in _opening_question(history):
        if isinstance(said, Attachment) and not _is_read(said, media):
            raise _refusal(said, media.modalities if media else ())
    return tuple(
        Message(
            role=message.role,
            content="Error: " * message.failed
            + _joined(message.content, message.separator or separator, media),
            reasoning="\n\n".join(message.thoughts),
            tool_calls=tuple(map(_closed, message.calls)),
            tool_call_id=message.call_id,
            name=message.name,
            languages=tuple(message.languages.items()),
        )
        for message in history
    )


def _without_billing_lines(sent: Iterable[SentMessage]) -> Iterator[SentMessage]:
    """Drop a line of Claude Code's system prompt that changes in every request.

    It would spoil the cache. Proxies leave it in when they turn a request into another dialect.
    """
    for message in sent:
        if message.role != "system":
            yield message
            continue
        kept: list[Said] = []
        for said in message.content:
            if not (isinstance(said, str) and _BILLING_LINE.search(said)):
                kept.append(said)
            elif rest := _BILLING_LINE.sub("", said):
                kept.append(rest)
        if kept or not message.content:
            yield replace(message, content=kept)


def _opening_question(history: Sequence[SentMessage]) -> list[Said]:
    """The one place where a refusal ends no session.

    Later, agents send what a tool has read as the user's, and send it again with every turn.
    """
    turns = [message for message in history if message.role != "system"]
    if turns and turns[-1].role == "assistant" and not turns[-1].calls:
        turns.pop()  # a reply to continue
    if not turns or any(message.role != "user" for message in turns):
        return []
    return turns[-1].content


def _is_read(attachment: Attachment, media: RequestMedia | None) -> bool:
    return bool(media and media.reads(attachment.kind) and attachment.source)


def _refusal(attachment: Attachment, modalities: Sequence[str]) -> ApiError:
    if attachment.kind in modalities:
        error = invalid(attachment.field, "give its data or its URL; this server keeps no files")
    else:
        error = unreadable(attachment.field, attachment.kind, modalities)
    return ApiError(400, error.message + HEALING.get(attachment.kind, ""), error.param)


def _joined(content: Iterable[Said], separator: str, media: RequestMedia | None) -> str:
    """As in llama-server, no separator stands beside an image."""
    texts, between = [], ""
    for said in content:
        if isinstance(said, Attachment) and media and _is_read(said, media):
            texts.append(media.mark(said.kind, said.field, said.source))
            between = ""
        else:
            texts += between, said if isinstance(said, str) else _note(said, media)
            between = separator
    return "".join(filter(None, texts))  # so that a lone text is not copied


def _note(attachment: Attachment, media: RequestMedia | None) -> str:
    reason = "cannot read it" if media and media.modalities else "reads only text"
    return f"[{attachment.kind} left out: this model {reason}]"


def _closed(call: ToolCall) -> ToolCall:
    """A call that a limit cut short stays in the history, and must not fail every later turn."""
    return replace(call, arguments=finished_members(call.arguments) or call.arguments)
