"""A Messages request, as a conversation."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from gateway.chat.conversation import Conversation, Message, NamedTool, Tool, ToolChoice
from gateway.generation.catalog import ServedModel
from gateway.generation.conversation import as_turns, conversation_for, one_place_for_thoughts
from gateway.generation.formats import Schema, ToolSchema, Wanted
from gateway.generation.media import RequestMedia
from gateway.http import limits
from gateway.http.body import Body, validate
from gateway.http.errors import invalid
from gateway.routes.anthropic.editing import ContextManagement
from gateway.routes.blocks import OneReplyBody
from gateway.routes.history.content import content_of
from gateway.routes.history.messages import as_messages
from gateway.routes.history.part import parts_in
from gateway.routes.history.sent import SentMessage, read_message
from gateway.routes.hosted import not_hosted, pass_over

_THINKS = {"enabled": True, "disabled": False, "between_tools": False, "adaptive": None}


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class ClientTool(Body):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: ToolSchema = None
    strict: bool = False

    @property
    def is_built_in(self) -> bool:
        return self.type != "custom" and self.input_schema is None


class ToolUse(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "adaptive"
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    value: Schema = Field(alias="schema")
    strict: bool = False


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(OneReplyBody):
    messages: list[InputMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    system: str | list[dict[str, Any]] = ""
    stop_sequences: list[str] = []
    tools: list[ClientTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolUse = ToolUse()
    thinking: ThinkingConfig = ThinkingConfig()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = {}
    context_management: ContextManagement = ContextManagement()
    container: Any = None
    mcp_servers: list[Any] = []

    @property
    def schema_field(self) -> str:
        return "output_format" if self.output_format else "output_config.format"


def read_conversation(body: MessagesBody, served: ServedModel, media: RequestMedia) -> Conversation:
    if body.output_format and body.output_config.format:
        raise invalid("output_format", "it cannot be combined with output_config.format")
    format = body.output_format or body.output_config.format
    own = [Wanted(format.value, body.schema_field, format.strict)] if format else []
    return conversation_for(
        served,
        messages=read_history(body, media),
        tools=_tools(body),
        tool_choice=_tool_choice(body),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        **body.wanted(served, *own)._asdict(),
        template_kwargs=body.chat_template_kwargs,
        reasoning_format=one_place_for_thoughts(served),
        thinking=_THINKS[body.thinking.type],
        reasoning_effort=body.output_config.effort,
        reasoning_budget=body.thinking.budget_tokens,
    )


def read_history(body: MessagesBody, media: RequestMedia | None = None) -> tuple[Message, ...]:
    return as_turns(as_messages(_sent(body), "\n\n", media))


def _sent(body: MessagesBody) -> Iterator[SentMessage]:
    if system := list(filter(None, content_of(parts_in(body.system, "system")))):
        yield SentMessage("system", system)
    for index, message in enumerate(body.messages):
        parts = parts_in(message.content, f"messages[{index}].content")
        for sent in read_message(message.role, parts):
            if sent.role != "tool":
                sent.content = list(filter(None, sent.content))
            yield sent


def _tools(body: MessagesBody) -> tuple[Tool, ...]:
    hosted = {f"tools[{i}]": tool.type for i, tool in enumerate(body.tools) if tool.is_built_in}
    hosted |= {field: field for field in ("container", "mcp_servers") if getattr(body, field)}
    added = {tool.name: tool for tool in _added_tools(body.messages)}
    own = [tool for tool in body.tools if tool.name not in added] + list(added.values())
    own = [tool for tool in own if not tool.is_built_in]
    if len(own) > limits.TOOLS:
        raise invalid("tools", f"the limit is {limits.TOOLS} tools, with those that messages add")
    pass_over(hosted, beside_functions=bool(own))
    return tuple(Tool(t.name, t.description, t.input_schema, t.strict) for t in own)


def _added_tools(messages: list[InputMessage]) -> Iterator[ClientTool]:
    for message in messages:
        for block in () if isinstance(message.content, str) else message.content:
            match block:
                case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
                    yield validate(ClientTool, definition)


def _tool_choice(body: MessagesBody) -> ToolChoice:
    use = body.tool_choice
    if use.type != "tool":
        return "required" if use.type == "any" else use.type
    for tool in body.tools:
        if tool.name == use.name and tool.is_built_in:
            raise not_hosted("tool_choice", tool.type)
    return NamedTool(use.name)
