"""The tools of a chat completion."""

from typing import Literal

from pydantic import Field

from gateway.chat.conversation import NamedTool, Tool, ToolChoice
from gateway.generation.formats import ToolSchema
from gateway.http import limits
from gateway.http.body import Body
from gateway.http.errors import invalid
from gateway.routes.hosted import check_hosted, hosted_tool_error
from gateway.routes.openai.custom import InputFormat, as_function


class Function(Body):
    """The definition of a function or of a custom tool."""

    name: str
    description: str = ""
    parameters: ToolSchema = None
    strict: bool = False
    format: InputFormat = InputFormat()  # of a custom tool


class ChatTool(Body):
    """One entry of `tools`."""

    type: str = "function"
    function: Function | None = None
    custom: Function | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom")

    def as_tool(self, field: str) -> Tool:
        if self.is_hosted:
            raise hosted_tool_error(field, self.type)
        if self.type == "custom" and self.custom:
            return as_function(self.custom.name, self.custom.description, self.custom.format)
        if function := self.function:
            return Tool(function.name, function.description, function.parameters, function.strict)
        raise invalid(f"{field}.{self.type}", "Field required")


class AllowedTools(Body):
    """The tools that a `tool_choice` allows."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool]


class ChatToolChoice(ChatTool):
    """A `tool_choice` that names a tool, or lists the allowed ones."""

    allowed_tools: AllowedTools | None = None


class ToolFields(Body):
    """The fields of a chat completion that declare tools."""

    tools: list[ChatTool] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    # OpenAI's legacy fields, which allow one call in a message.
    functions: list[Function] = Field(default_factory=list, max_length=limits.TOOLS)
    function_call: Literal["auto", "none"] | Function = "auto"

    def read_tools(self) -> tuple[tuple[Tool, ...], ToolChoice]:
        """Return the tools and the tool choice, as a `Conversation` takes them."""
        if self.functions:
            return self._read_legacy_functions()
        named = {f"tools[{index}]": tool for index, tool in enumerate(self.tools)}
        tools = tuple(tool.as_tool(field) for field, tool in named.items() if not tool.is_hosted)
        hosted = {field: tool.type for field, tool in named.items() if tool.is_hosted}
        check_hosted(hosted, beside_functions=bool(tools))
        if isinstance(choice := self.tool_choice, str):
            return tools, choice
        if not (allowed := choice.allowed_tools):
            return tools, NamedTool(choice.as_tool("tool_choice").name)
        names = {tool.as_tool("tool_choice").name for tool in allowed.tools if not tool.is_hosted}
        if unknown := names - {tool.name for tool in tools}:
            raise invalid("tool_choice", f"it names {min(unknown)[:200]!r}, which is not in tools")
        return tuple(tool for tool in tools if tool.name in names), allowed.mode

    def _read_legacy_functions(self) -> tuple[tuple[Tool, ...], ToolChoice]:
        if self.tools:
            raise invalid("functions", "it cannot be combined with tools")
        tools = tuple(ChatTool(function=each).as_tool("functions") for each in self.functions)
        choice = self.function_call
        return tools, choice if isinstance(choice, str) else NamedTool(choice.name)
