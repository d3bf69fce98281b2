"""Reads the `messages` of a chat completion."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from gateway.chat.conversation import Message, Role, ToolCall
from gateway.generation.media import RequestMedia
from gateway.http.body import Body
from gateway.http.errors import invalid
from gateway.routes.history.attachments import Attachment
from gateway.routes.history.content import read_result
from gateway.routes.history.messages import as_messages
from gateway.routes.history.part import json_text, parts_in
from gateway.routes.history.sent import SentMessage, past_call, read_message
from gateway.routes.history.thoughts import thoughts_of
from gateway.routes.openai.custom import as_arguments

Content = str | list[str | dict[str, Any]] | dict[str, Any]
_THOUGHT_FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_text",
    "thinking",
    "thinking_blocks",
)


class CalledFunction(Body):
    """The function of a past call."""

    name: str = ""
    arguments: Any = None


class CalledCustomTool(Body):
    """The custom tool of a past call."""

    name: str
    input: str = ""


class PastCall(Body):
    """One entry of a message's `tool_calls`."""

    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class SpokenReply(Body):
    """The `audio` of a past reply, of which only the transcript is read."""

    transcript: str = ""


class ChatMessage(Body):
    """One entry of `messages`, with each name that clients give to reasoning."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    refusal: str = ""
    audio: SpokenReply | str | None = None
    reasoning_content: Content = ""
    reasoning: Content = ""
    reasoning_text: Any = None
    reasoning_details: Any = None
    thinking: Any = None
    thinking_blocks: Any = None
    tool_calls: list[PastCall] = Field(default_factory=list)
    function_call: CalledFunction | None = None
    tool_call_id: str = ""
    images: list[Any] = Field(default_factory=list)  # as Ollama's clients send them
    name: str = ""


def read_history(
    messages: Sequence[ChatMessage], media: RequestMedia | None = None
) -> tuple[Message, ...]:
    history = list(_sent_messages(messages))
    if history and history[-1].role == "assistant" and not history[-1].calls:
        history[-1].separator = "\n\n"  # as llama-server joins a reply to continue
    return as_messages(history, "\n", media)


def _sent_messages(messages: Sequence[ChatMessage]) -> Iterator[SentMessage]:
    legacy_id = ""  # `function_call` has no id, and templates want one
    for index, message in enumerate(messages):
        field = f"messages[{index}]"
        parts = parts_in(message.content, f"{field}.content")
        if message.role in ("tool", "function"):
            id = message.tool_call_id or legacy_id
            sent = [SentMessage("tool", list(read_result(parts)), call_id=id)]
        elif message.content is None and message.role != "assistant":
            raise invalid(f"{field}.content", f"a {message.role} message needs it")
        else:
            role: Role = "system" if message.role == "developer" else message.role
            sent = list(read_message(role, parts))
        if message.function_call and message.function_call.name and not message.tool_calls:
            legacy_id = f"call_{index}"
            message.tool_calls.append(PastCall(id=legacy_id, function=message.function_call))
        if message.tool_calls and message.role == "assistant" and sent[-1].role != "assistant":
            sent.append(SentMessage("assistant"))
        thought = _read_reasoning(message, field)
        if thought and not sent[0].thoughts:
            sent[0].thoughts.append(thought)
        _add_fields(sent[-1], message, field)
        yield from sent


def _add_fields(sent: SentMessage, message: ChatMessage, field: str) -> None:
    sent.name = message.name
    spoken = message.audio.transcript if isinstance(message.audio, SpokenReply) else ""
    for text in (message.refusal, spoken):
        if text and text not in sent.content:
            sent.content = [*filter(None, sent.content), text]
    sent.content += [Attachment("image", f"{field}.images", json_text(i)) for i in message.images]
    if message.tool_calls:  # LangChain repeats them in the content
        sent.calls = [
            _read_call(c, f"{field}.tool_calls[{i}]") for i, c in enumerate(message.tool_calls)
        ]


def _read_call(call: PastCall, field: str) -> ToolCall:
    if call.function:
        if "name" not in call.function.model_fields_set:
            raise invalid(f"{field}.function.name", "Field required")
        return past_call(call.id, call.function.name, call.function.arguments)
    if call.custom:
        return ToolCall(call.id, call.custom.name, as_arguments(call.custom.input))
    raise invalid(f"{field}.function", "Field required")


def _read_reasoning(message: ChatMessage, field: str) -> str:
    """Return a message's reasoning. Proxies send it under several names; the first counts."""
    if message.role != "assistant":
        return ""
    for name in _THOUGHT_FIELDS:
        value = getattr(message, name)
        if value and value is not True:
            thought = thoughts_of(parts_in(value, f"{field}.{name}"))
            if thought:
                return thought
    details = list(parts_in(message.reasoning_details, f"{field}.reasoning_details"))
    fragments = (part for part in details if part.type == "reasoning.text")  # as they were streamed
    return thoughts_of(fragments, "") or thoughts_of(details)
