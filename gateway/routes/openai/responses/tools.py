"""A model knows only functions, so custom tools and those in namespaces are shown as functions."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import pydantic_core

from gateway.chat.conversation import NamedTool, Tool, ToolChoice
from gateway.http import limits
from gateway.http.body import Body
from gateway.http.errors import invalid

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(Body):
    syntax: str = ""
    definition: str = ""


class ResponseTool(Body):
    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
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
    def __init__(self, tools: Sequence[ResponseTool]) -> None:
        self._entries = list(_flattened(tools, "", "tools"))
        if len(self._entries) > limits.TOOLS:
            raise invalid("tools", f"the limit is {limits.TOOLS} tools, in namespaces or not")
        self._by_name = {full_name(space, t.name): (space, t) for space, t in self._entries}

    def find(self, name: str) -> tuple[str, ResponseTool]:
        """The namespace and the tool that the model calls by this name."""
        return self._by_name[name]

    def offer(self, chosen: Chosen) -> tuple[tuple[Tool, ...], ToolChoice]:
        functions = tuple(_function(namespace, tool) for namespace, tool in self._entries)
        if isinstance(chosen, str):
            return functions, chosen
        if chosen.type != "allowed_tools":
            return functions, NamedTool(self._name(chosen))
        allowed = {self._name(tool) for tool in chosen.tools}
        return tuple(function for function in functions if function.name in allowed), chosen.mode

    def _name(self, chosen: ChosenTool) -> str:
        _check_type(chosen.type, "tool_choice")
        if (name := full_name(chosen.namespace, chosen.name)) not in self._by_name:
            raise invalid("tool_choice", f"it names {name[:200]!r}, which is not in tools")
        return name


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def as_arguments(custom_input: str) -> str:
    return json.dumps({"input": custom_input})


def as_custom_input(arguments: str) -> str:
    try:
        members = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    return str(members.get("input", ""))


def _flattened(
    tools: Sequence[ResponseTool], namespace: str, field: str
) -> Iterator[tuple[str, ResponseTool]]:
    for index, tool in enumerate(tools):
        if tool.type == "namespace" and not namespace:
            yield from _flattened(tool.tools, tool.name, f"{field}[{index}].tools")
            continue
        _check_type(tool.type, f"{field}[{index}]")
        if not tool.name:
            raise invalid(f"{field}[{index}].name", "Field required")
        yield namespace, tool


def _check_type(kind: str, field: str) -> None:
    if kind not in ("function", "custom"):
        advice = "send function or custom tools, and run them yourself"
        raise invalid(field, f"the built-in tool {kind[:40]} is not supported; {advice}")


def _function(namespace: str, tool: ResponseTool) -> Tool:
    name, description = full_name(namespace, tool.name), tool.description
    if tool.type == "function":
        return Tool(name, description, tool.parameters, tool.strict)
    if grammar := tool.format.definition:
        description += (
            f"\n\nThe text in `input` follows this {tool.format.syntax} grammar:\n{grammar}"
        )
    return Tool(name, description, _ONE_TEXT)
