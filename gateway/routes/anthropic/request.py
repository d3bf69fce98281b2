"""The body of a Messages request, and how it is read into a `Conversation`."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from gateway.chat.conversation import Conversation, Message, NamedTool, Tool, ToolChoice
from gateway.generation.catalog import ServedModel
from gateway.generation.conversation import block_reasoning_format, make_conversation, merge_turns
from gateway.generation.formats import AnswerConstraint, Schema, ToolSchema
from gateway.generation.media import RequestMedia
from gateway.http import limits
from gateway.http.body import Body, validate
from gateway.http.errors import invalid
from gateway.routes.anthropic.editing import ContextManagement
from gateway.routes.blocks import OneReplyBody
from gateway.routes.history.content import read_content
from gateway.routes.history.messages import as_messages
from gateway.routes.history.part import parts_in
from gateway.routes.history.sent import SentMessage, read_message
from gateway.routes.hosted import check_hosted, hosted_tool_error

_THINKING_BY_TYPE = {"enabled": True, "disabled": False, "between_tools": False, "adaptive": None}


class InputMessage(Body):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class ClientTool(Body):
    """One entry of `tools`."""

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: ToolSchema = None
    strict: bool = False

    @property
    def is_built_in(self) -> bool:
        return self.type != "custom" and self.input_schema is None


class ToolUse(Body):
    """A request's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    """A request's `thinking`."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "adaptive"
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"


class OutputFormat(Body):
    """The JSON schema that the answer must match."""

    type: Literal["json_schema"]
    value: Schema = Field(alias="schema")
    strict: bool = False


class OutputConfig(Body):
    """A request's `output_config`."""

    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(OneReplyBody):
    """The body of /v1/messages."""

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
    constraints = []
    if format:
        constraints.append(AnswerConstraint(format.value, body.schema_field, format.strict))
    return make_conversation(
        served,
        messages=read_history(body, media),
        tools=_read_tools(body),
        tool_choice=_read_tool_choice(body),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        **body.resolve_constraint(served, *constraints)._asdict(),
        template_kwargs=body.chat_template_kwargs,
        reasoning_format=block_reasoning_format(served),
        thinking=_THINKING_BY_TYPE[body.thinking.type],
        reasoning_effort=body.output_config.effort,
        reasoning_budget=body.thinking.budget_tokens,
    )


def read_history(body: MessagesBody, media: RequestMedia | None = None) -> tuple[Message, ...]:
    return merge_turns(as_messages(_sent_messages(body), "\n\n", media))


def _sent_messages(body: MessagesBody) -> Iterator[SentMessage]:
    if system := list(filter(None, read_content(parts_in(body.system, "system")))):
        yield SentMessage("system", system)
    for index, message in enumerate(body.messages):
        parts = parts_in(message.content, f"messages[{index}].content")
        for sent in read_message(message.role, parts):
            if sent.role != "tool":
                sent.content = list(filter(None, sent.content))
            yield sent


def _read_tools(body: MessagesBody) -> tuple[Tool, ...]:
    hosted = {f"tools[{i}]": tool.type for i, tool in enumerate(body.tools) if tool.is_built_in}
    hosted |= {field: field for field in ("container", "mcp_servers") if getattr(body, field)}
    added = {tool.name: tool for tool in _added_tools(body.messages)}
    functions = [tool for tool in body.tools if tool.name not in added] + list(added.values())
    functions = [tool for tool in functions if not tool.is_built_in]
    if len(functions) > limits.TOOLS:
        raise invalid("tools", f"the limit is {limits.TOOLS} tools, with those that messages add")
    check_hosted(hosted, beside_functions=bool(functions))
    return tuple(Tool(t.name, t.description, t.input_schema, t.strict) for t in functions)


def _added_tools(messages: list[InputMessage]) -> Iterator[ClientTool]:
    for message in messages:
        if isinstance(message.content, str):
            continue
        for block in message.content:
            match block:
                case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
                    yield validate(ClientTool, definition)


def _read_tool_choice(body: MessagesBody) -> ToolChoice:
    use = body.tool_choice
    if use.type != "tool":
        return "required" if use.type == "any" else use.type
    for tool in body.tools:
        if tool.name == use.name and tool.is_built_in:
            raise hosted_tool_error("tool_choice", tool.type)
    return NamedTool(use.name)
