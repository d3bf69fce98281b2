"""The tools of a Responses request. The model sees custom and namespaced ones as functions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from gateway.chat.conversation import NamedTool, Tool, ToolChoice
from gateway.generation.formats import ToolSchema
from gateway.http import limits
from gateway.http.body import Body
from gateway.http.errors import invalid
from gateway.routes.hosted import check_hosted, hosted_tool_error
from gateway.routes.openai.custom import InputFormat, as_function

_CLIENT_TYPES = ("function", "custom")


class ResponseTool(Body):
    """One entry of `tools`: a function, a custom tool, a namespace or a hosted tool."""

    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: ToolSchema = None
    strict: bool = False
    format: InputFormat = InputFormat()
    tools: "list[ResponseTool]" = []


class ChosenTool(Body):
    """A `tool_choice` that names a tool, or lists the allowed ones."""

    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: "list[ChosenTool]" = []


Chosen = Literal["auto", "none", "required"] | ChosenTool


class Toolbox:
    """A request's tools, by the names under which the model calls them."""

    def __init__(
        self,
        tools: Sequence[ResponseTool],
        added: Iterable[tuple[str, Sequence[ResponseTool]]] = (),
    ) -> None:
        """Take the request's `tools`, and those that items of its input add, by field."""
        self._hosted: dict[str, str] = {}
        self._entries = list(self._flatten(tools, "", "tools"))
        self._by_name = {full_name(space, t.name): (space, t) for space, t in self._entries}
        for field, more in added:
            for space, tool in self._flatten(more, "", field):
                name = full_name(space, tool.name)
                if name not in self._by_name:
                    self._by_name[name] = space, tool
                    self._entries.append((space, tool))
        if len(self._entries) > limits.TOOLS:
            raise invalid("tools", f"the limit is {limits.TOOLS} tools, in namespaces or not")

    def find(self, name: str) -> tuple[str, ResponseTool]:
        """Return the namespace and the tool that the model calls by this name."""
        return self._by_name.get(name) or ("", ResponseTool(name=name))

    def read_tools(self, chosen: Chosen) -> tuple[tuple[Tool, ...], ToolChoice]:
        """Return the tools and the tool choice, as a `Conversation` takes them."""
        functions = tuple(_function(namespace, tool) for namespace, tool in self._entries)
        check_hosted(self._hosted, beside_functions=bool(functions))
        if isinstance(chosen, str):
            return functions, chosen
        if chosen.type != "allowed_tools":
            return functions, NamedTool(self._chosen_name(chosen))
        allowed = {self._chosen_name(tool) for tool in chosen.tools if tool.type in _CLIENT_TYPES}
        return tuple(function for function in functions if function.name in allowed), chosen.mode

    def _chosen_name(self, chosen: ChosenTool) -> str:
        if chosen.type not in _CLIENT_TYPES:
            raise hosted_tool_error("tool_choice", chosen.type)
        name = full_name(chosen.namespace, chosen.name)
        if name not in self._by_name:
            raise invalid("tool_choice", f"it names {name[:200]!r}, which is not in tools")
        return name

    def _flatten(
        self, tools: Sequence[ResponseTool], namespace: str, field: str
    ) -> Iterator[tuple[str, ResponseTool]]:
        for index, tool in enumerate(tools):
            if tool.type == "namespace" and not namespace:
                yield from self._flatten(tool.tools, tool.name, f"{field}[{index}].tools")
            elif tool.type not in _CLIENT_TYPES:
                self._hosted[f"{field}[{index}]"] = tool.type
            elif not tool.name:
                raise invalid(f"{field}[{index}].name", "Field required")
            else:
                yield namespace, tool


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _function(namespace: str, tool: ResponseTool) -> Tool:
    name = full_name(namespace, tool.name)
    if tool.type == "function":
        return Tool(name, tool.description, tool.parameters, tool.strict)
    return as_function(name, tool.description, tool.format)
