"""A Messages request, as a conversation."""

from collections.abc import Iterator
from typing import Any, Literal

import orjson
from pydantic import Field

from gateway.chat.conversation import Conversation, Message, NamedTool, Tool, ToolCall, ToolChoice
from gateway.generation.catalog import Served
from gateway.generation.conversation import as_turns, conversation_for, one_place_for_thoughts
from gateway.generation.errors import text_only
from gateway.generation.formats import Schema
from gateway.http import limits
from gateway.http.body import Body
from gateway.http.errors import ApiError, invalid
from gateway.routes.anthropic.signature import thought_in
from gateway.routes.blocks import OneReplyBody

# Claude Code opens its system prompt with a line that changes in every request.
_BILLING_LINE = "x-anthropic-billing-header:"
_THINKS = {"enabled": True, "disabled": False, "between_tools": False, "adaptive": None}
_ROLE_OF = {
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
}


class ContentBlock(Body):
    """The fields of every type that is read, so that any other type can be refused by name."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[ContentBlock] | dict[str, Any]" = ""
    is_error: bool = False


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class ClientTool(Body):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False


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


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(OneReplyBody):
    messages: list[InputMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    system: str | list[ContentBlock] = ""
    stop_sequences: list[str] = []
    tools: list[ClientTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolUse = ToolUse()
    thinking: ThinkingConfig = ThinkingConfig()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = {}
    container: Any = None
    mcp_servers: list[Any] = []

    @property
    def schema_field(self) -> str:
        return "output_format" if self.output_format else "output_config.format"


def read_conversation(body: MessagesBody, served: Served) -> Conversation:
    for field in ("container", "mcp_servers"):
        if getattr(body, field):
            raise _server_side(field, "it")
    if body.output_format and body.output_config.format:
        raise invalid("output_format", "it cannot be combined with output_config.format")
    format = body.output_format or body.output_config.format
    return conversation_for(
        served,
        messages=as_turns(_messages(body)),
        tools=tuple(_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)),
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        schema=format.value if format else body.default_schema(served),
        template_kwargs=body.chat_template_kwargs,
        reasoning_format=one_place_for_thoughts(served),
        thinking=_THINKS[body.thinking.type],
        reasoning_effort=body.output_config.effort,
        reasoning_budget=body.thinking.budget_tokens,
    )


def _messages(body: MessagesBody) -> Iterator[Message]:
    system = _text(body.system, "system")
    if system.startswith(_BILLING_LINE):
        system = system.partition("\n")[2].lstrip("\n")
    if system:
        yield Message("system", system)
    for index, message in enumerate(body.messages):
        content = message.content or ""
        if isinstance(content, str):
            yield Message(message.role, content)
            continue
        for place, block in enumerate(content):
            yield _part(message, block, f"messages[{index}].content[{place}]")


def _part(message: InputMessage, block: ContentBlock, field: str) -> Message:
    if (role := _ROLE_OF.get(block.type, message.role)) != message.role:
        raise invalid(field, f"a {block.type} block belongs in a message of the {role}")
    match block.type:
        case "thinking" | "redacted_thinking":
            return Message("assistant", reasoning=block.thinking or thought_in(block.signature))
        case "tool_use":
            if not block.name:
                raise invalid(f"{field}.name", "Field required")
            call = ToolCall(block.id, block.name, orjson.dumps(block.input).decode())
            return Message("assistant", tool_calls=(call,))
        case "tool_result":
            if isinstance(block.content, dict):
                raise invalid(f"{field}.content", "give a string or a list of blocks")
            result = _text(block.content, f"{field}.content")
            result = f"Error: {result}" if block.is_error else result
            return Message("tool", result, tool_call_id=block.tool_use_id)
        case _:
            return Message(message.role, _block_text(block, field))


def _text(content: str | list[ContentBlock], field: str) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(_block_text(b, f"{field}[{index}]") for index, b in enumerate(content))


def _block_text(block: ContentBlock, field: str) -> str:
    if block.type not in ("text", "tool_reference"):
        raise text_only(field, block.type[:40])
    return block.text or block.tool_name


def _tool(tool: ClientTool, field: str) -> Tool:
    if tool.type != "custom":
        raise _server_side(field, f"the built-in tool {tool.type[:40]}")
    return Tool(tool.name, tool.description, tool.input_schema, tool.strict)


def _tool_choice(use: ToolUse) -> ToolChoice:
    if use.type == "tool":
        return NamedTool(use.name)
    return "required" if use.type == "any" else use.type


def _server_side(field: str, what: str) -> ApiError:
    return invalid(
        field, f"{what} is not supported; send tools with an input_schema, and run them yourself"
    )
