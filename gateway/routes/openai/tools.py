"""The tools of a chat completion."""

from typing import Literal

from pydantic import Field

from gateway.chat.conversation import NamedTool, Tool, ToolChoice
from gateway.generation.formats import ToolSchema
from gateway.http import limits
from gateway.http.body import Body
from gateway.http.errors import invalid
from gateway.routes.hosted import not_hosted, pass_over
from gateway.routes.openai.custom import InputFormat, as_function


class Function(Body):
    name: str
    description: str = ""
    parameters: ToolSchema = None
    strict: bool = False
    format: InputFormat = InputFormat()  # of a custom tool


class ChatTool(Body):
    type: str = "function"
    function: Function | None = None
    custom: Function | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom")

    def offered(self, field: str) -> Tool:
        if self.is_hosted:
            raise not_hosted(field, self.type)
        if self.type == "custom" and self.custom:
            return as_function(self.custom.name, self.custom.description, self.custom.format)
        if function := self.function:
            return Tool(function.name, function.description, function.parameters, function.strict)
        raise invalid(f"{field}.{self.type}", "Field required")


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool]


class ChatToolChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class ToolFields(Body):
    tools: list[ChatTool] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    # What those were called when there was one call to a message.
    functions: list[Function] = Field(default_factory=list, max_length=limits.TOOLS)
    function_call: Literal["auto", "none"] | Function = "auto"

    def offer(self) -> tuple[tuple[Tool, ...], ToolChoice]:
        if self.functions:
            return self._legacy_offer()
        named = {f"tools[{index}]": tool for index, tool in enumerate(self.tools)}
        tools = tuple(tool.offered(field) for field, tool in named.items() if not tool.is_hosted)
        hosted = {field: tool.type for field, tool in named.items() if tool.is_hosted}
        pass_over(hosted, beside_functions=bool(tools))
        if isinstance(choice := self.tool_choice, str):
            return tools, choice
        if not (allowed := choice.allowed_tools):
            return tools, NamedTool(choice.offered("tool_choice").name)
        names = {tool.offered("tool_choice").name for tool in allowed.tools if not tool.is_hosted}
        if unknown := names - {tool.name for tool in tools}:
            raise invalid("tool_choice", f"it names {min(unknown)[:200]!r}, which is not in tools")
        return tuple(tool for tool in tools if tool.name in names), allowed.mode

    def _legacy_offer(self) -> tuple[tuple[Tool, ...], ToolChoice]:
        if self.tools:
            raise invalid("functions", "it cannot be combined with tools")
        tools = tuple(ChatTool(function=each).offered("functions") for each in self.functions)
        choice = self.function_call
        return tools, choice if isinstance(choice, str) else NamedTool(choice.name)
