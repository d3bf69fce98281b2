"""A model knows only functions, so custom tools and those in namespaces are shown as functions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from gateway.chat.conversation import NamedTool, Tool, ToolChoice
from gateway.generation.formats import ToolSchema
from gateway.http import limits
from gateway.http.body import Body
from gateway.http.errors import invalid
from gateway.routes.hosted import not_hosted, pass_over
from gateway.routes.openai.custom import InputFormat, as_function

_OWN_TYPES = ("function", "custom")


class ResponseTool(Body):
    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: ToolSchema = None
    strict: bool = False
    format: InputFormat = InputFormat()
    tools: "list[ResponseTool]" = []


class ChosenTool(Body):
    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: "list[ChosenTool]" = []


Chosen = Literal["auto", "none", "required"] | ChosenTool


class Toolbox:
    def __init__(
        self,
        tools: Sequence[ResponseTool],
        added: Iterable[tuple[str, Sequence[ResponseTool]]] = (),
    ) -> None:
        """`added` has the tools that items of the input bring, by field."""
        self._hosted: dict[str, str] = {}
        self._entries = list(self._flattened(tools, "", "tools"))
        self._by_name = {full_name(space, t.name): (space, t) for space, t in self._entries}
        for field, more in added:
            for space, tool in self._flattened(more, "", field):
                if (name := full_name(space, tool.name)) not in self._by_name:
                    self._by_name[name] = space, tool
                    self._entries.append((space, tool))
        if len(self._entries) > limits.TOOLS:
            raise invalid("tools", f"the limit is {limits.TOOLS} tools, in namespaces or not")

    def find(self, name: str) -> tuple[str, ResponseTool]:
        """The namespace and the tool that the model calls by this name."""
        return self._by_name.get(name) or ("", ResponseTool(name=name))

    def offer(self, chosen: Chosen) -> tuple[tuple[Tool, ...], ToolChoice]:
        functions = tuple(_function(namespace, tool) for namespace, tool in self._entries)
        pass_over(self._hosted, beside_functions=bool(functions))
        if isinstance(chosen, str):
            return functions, chosen
        if chosen.type != "allowed_tools":
            return functions, NamedTool(self._name(chosen))
        allowed = {self._name(tool) for tool in chosen.tools if tool.type in _OWN_TYPES}
        return tuple(function for function in functions if function.name in allowed), chosen.mode

    def _name(self, chosen: ChosenTool) -> str:
        if chosen.type not in _OWN_TYPES:
            raise not_hosted("tool_choice", chosen.type)
        if (name := full_name(chosen.namespace, chosen.name)) not in self._by_name:
            raise invalid("tool_choice", f"it names {name[:200]!r}, which is not in tools")
        return name

    def _flattened(
        self, tools: Sequence[ResponseTool], namespace: str, field: str
    ) -> Iterator[tuple[str, ResponseTool]]:
        for index, tool in enumerate(tools):
            if tool.type == "namespace" and not namespace:
                yield from self._flattened(tool.tools, tool.name, f"{field}[{index}].tools")
            elif tool.type not in _OWN_TYPES:
                self._hosted[f"{field}[{index}]"] = tool.type
            elif not tool.name:
                raise invalid(f"{field}[{index}].name", "Field required")
            else:
                yield namespace, tool


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _function(namespace: str, tool: ResponseTool) -> Tool:
    name, description = full_name(namespace, tool.name), tool.description
    if tool.type == "function":
        return Tool(name, description, tool.parameters, tool.strict)
    return as_function(name, description, tool.format)
