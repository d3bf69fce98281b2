"""A Responses request, as a conversation."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from gateway.chat.conversation import Conversation, Message, ToolCall
from gateway.generation.catalog import Served
from gateway.generation.conversation import as_turns, conversation_for, one_place_for_thoughts
from gateway.generation.formats import TypedFormat, schema_in
from gateway.http import limits
from gateway.http.body import Body
from gateway.http.errors import invalid
from gateway.routes.blocks import OneReplyBody, finished_members
from gateway.routes.openai.messages import ContentPart, check_arguments, content_text
from gateway.routes.openai.responses.tools import (
    Chosen,
    ResponseTool,
    Toolbox,
    as_arguments,
    full_name,
)

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background", "store")
_NO_STATE = "this server stores nothing; set store to false, and send every item in input"


class Item(Body):
    """The fields of every type that is read, so that any other type can be refused by name."""

    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] = ""
    summary: list[ContentPart] = []
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: str | list[ContentPart] | dict[str, Any] = ""


class TextConfig(Body):
    format: TypedFormat = TypedFormat(type="text", schema=None)


class ReasoningConfig(Body):
    effort: str | None = None


class ResponsesBody(OneReplyBody):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[ResponseTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Chosen = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    reasoning_budget: int | None = Field(None, ge=-1)
    chat_template_kwargs: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    include: list[str] = []
    top_logprobs: int = 0
    previous_response_id: str = ""
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    store: bool = False


def read_conversation(body: ResponsesBody, toolbox: Toolbox, served: Served) -> Conversation:
    for field in _STATEFUL:
        if getattr(body, field):
            raise invalid(field, f"it is not supported: {_NO_STATE}")
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        field = "top_logprobs" if body.top_logprobs else "include"
        raise invalid(field, "log-probabilities are not supported here; use /v1/chat/completions")
    tools, choice = toolbox.offer(body.tool_choice)
    schema = schema_in(body.text.format, "text.format")
    no_effort = body.reasoning.effort == "none"
    return conversation_for(
        served,
        messages=as_turns(_messages(body)),
        tools=tools,
        tool_choice=choice,
        parallel_tool_calls=body.parallel_tool_calls,
        schema=body.default_schema(served) if schema is None else schema,
        template_kwargs=body.chat_template_kwargs,
        reasoning_format=one_place_for_thoughts(served),
        thinking=False if no_effort else None,
        reasoning_effort=None if no_effort else body.reasoning.effort,
        reasoning_budget=body.reasoning_budget,
    )


def _messages(body: ResponsesBody) -> Iterator[Message]:
    if body.instructions:
        yield Message("system", body.instructions)
    if isinstance(body.input, str):
        yield Message("user", body.input)
    elif len(body.input) > limits.MESSAGES:
        raise invalid("input", f"the limit is {limits.MESSAGES} items")
    else:
        check_arguments(item.arguments for item in body.input)
        yield from (_part(item, f"input[{index}]") for index, item in enumerate(body.input))


def _part(item: Item, field: str) -> Message:
    match item.type:
        case "message" if item.role:
            role = "system" if item.role == "developer" else item.role
            return Message(role, content_text(item.content, f"{field}.content"))
        case "message" if not item.id:
            raise invalid(f"{field}.role", "Field required")
        case "message" | "item_reference":  # a reference may leave out its type
            raise invalid(field, f"an item_reference is not supported: {_NO_STATE}")
        case "reasoning":
            thought = content_text(item.content or item.summary, f"{field}.content")
            return Message("assistant", reasoning=thought)
        case "function_call" | "custom_tool_call":
            return Message("assistant", tool_calls=(_call(item, field),))
        case "function_call_output" | "custom_tool_call_output":
            if isinstance(item.output, dict):
                raise invalid(f"{field}.output", "give a string or a list of parts")
            result = content_text(item.output, f"{field}.output")
            return Message("tool", result, tool_call_id=item.call_id)
        case other:
            raise invalid(field, f"an item of the type {other[:40]} is not supported")


def _call(item: Item, field: str) -> ToolCall:
    if not item.name:
        raise invalid(f"{field}.name", "Field required")
    if isinstance(item.arguments, dict):
        raise invalid(f"{field}.arguments", "give them as JSON text")
    # A call that a limit cut short stays in an agent's history, and must not fail every later turn.
    arguments = (
        as_arguments(item.input)
        if item.type == "custom_tool_call"
        else finished_members(item.arguments) or item.arguments
    )
    return ToolCall(item.call_id, full_name(item.namespace, item.name), arguments)
