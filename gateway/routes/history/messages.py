"""Turns `SentMessage`s into a conversation's messages, and decides what becomes of attachments."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gateway.chat.conversation import Message, ToolCall
from gateway.generation.media import DROP_HINTS, RequestMedia, unreadable_error
from gateway.http.errors import ApiError, invalid
from gateway.http.json_limits import check_json
from gateway.routes.blocks import close_partial_json
from gateway.routes.history.attachments import Attachment
from gateway.routes.history.content import ContentItem
from gateway.routes.history.sent import SentMessage

_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*[\r\n]*", re.MULTILINE)


def as_messages(
    sent: Iterable[SentMessage], separator: str, media: RequestMedia | None
) -> tuple[Message, ...]:
    """Join each message's parts into one text, with the dialect's `separator` between them.

    An attachment that the model cannot read becomes a note, or an error in the opening question.
    """
    history = list(_without_billing_lines(sent))
    arguments = (call.arguments for message in history for call in message.calls)
    check_json(arguments, "the JSON in the arguments of past calls")
    for item in _opening_question(history):
        if isinstance(item, Attachment) and not _is_readable(item, media):
            raise _refusal(item, media.modalities if media else ())
    return tuple(
        Message(
            role=message.role,
            content=("Error: " if message.failed else "")
            + _join_content(message.content, message.separator or separator, media),
            reasoning="\n\n".join(message.thoughts),
            tool_calls=tuple(map(_close_arguments, message.calls)),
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
        kept: list[ContentItem] = []
        for item in message.content:
            if not (isinstance(item, str) and _BILLING_LINE.search(item)):
                kept.append(item)
            elif rest := _BILLING_LINE.sub("", item):
                kept.append(rest)
        if kept or not message.content:
            yield replace(message, content=kept)


def _opening_question(history: Sequence[SentMessage]) -> list[ContentItem]:
    """Return the content of a chat's last message, if only the user has spoken so far.

    Only there can an attachment be refused without ending a session. Later, agents send what a tool
    has read as the user's, and send it again with every turn.
    """
    turns = [message for message in history if message.role != "system"]
    if turns and turns[-1].role == "assistant" and not turns[-1].calls:
        turns.pop()  # a reply to continue
    if not turns or any(message.role != "user" for message in turns):
        return []
    return turns[-1].content


def _is_readable(attachment: Attachment, media: RequestMedia | None) -> bool:
    return bool(media and media.reads(attachment.kind) and attachment.source)


def _refusal(attachment: Attachment, modalities: Sequence[str]) -> ApiError:
    if attachment.kind in modalities:
        error = invalid(attachment.field, "give its data or its URL; this server keeps no files")
    else:
        error = unreadable_error(attachment.field, attachment.kind, modalities)
    return ApiError(400, error.message + DROP_HINTS.get(attachment.kind, ""), error.param)


def _join_content(
    content: Iterable[ContentItem], separator: str, media: RequestMedia | None
) -> str:
    """Join texts and media markers. As in llama-server, no separator stands beside a marker."""
    texts = []
    between = ""
    for item in content:
        if isinstance(item, Attachment) and media and _is_readable(item, media):
            texts.append(media.mark(item.kind, item.field, item.source))
            between = ""
        else:
            text = item if isinstance(item, str) else _omission_note(item, media)
            texts += [between, text]
            between = separator
    return "".join(filter(None, texts))  # so that a lone text is not copied


def _omission_note(attachment: Attachment, media: RequestMedia | None) -> str:
    reason = "cannot read it" if media and media.modalities else "reads only text"
    return f"[{attachment.kind} left out: this model {reason}]"


def _close_arguments(call: ToolCall) -> ToolCall:
    """Close the arguments of a call that a limit cut short, or it would fail every later turn."""
    return replace(call, arguments=close_partial_json(call.arguments) or call.arguments)
