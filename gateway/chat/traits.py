"""What a template can do, found by rendering sample conversations with it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from gateway.chat.errors import ChatError
from gateway.chat.formats.table import FORMATS, GENERIC
from gateway.chat.reply import Format

Render = Callable[[dict[str, Any]], str]

_NAME, _KEY, _VALUE, _ID = "sample_tool", "sample_key", "sample value", "sample001"
_SIGN = "a sign to look for"
_USER = {"role": "user", "content": "Hello"}
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": _SIGN,
        "parameters": {
            "type": "object",
            "properties": {_KEY: {"type": "string", "description": "Any text"}},
            "required": [_KEY],
        },
    },
}


@dataclass(frozen=True, slots=True)
class Traits:
    system_role: bool
    later_system: bool  # whether a system message may stand anywhere but first
    keeps_reasoning: bool
    reasoning_effort: bool
    format: Format = GENERIC
    lists_tools: bool = False
    parallel_calls: bool = True
    object_arguments: bool = True  # otherwise a call's arguments are given as JSON text
    empty_content: str | None = ""  # of a message that has only calls

    @property
    def native(self) -> bool:
        return self.format is not GENERIC


def find_traits(render: Render) -> Traits:
    def attempt(*messages: dict[str, Any], **variables: Any) -> str:
        try:
            return render({"messages": list(messages), **variables})
        except ChatError:
            return ""

    thought = {"role": "assistant", "content": "Hi", "reasoning_content": _SIGN}
    system, answer = {"role": "system", "content": _SIGN}, {"role": "assistant", "content": "Hi"}
    traits = Traits(
        system_role=_SIGN in attempt(system, _USER),
        later_system=_SIGN in attempt(system | {"content": "Hi"}, _USER, answer, system, _USER),
        keeps_reasoning=_SIGN in attempt(_USER, thought, _USER),
        reasoning_effort=attempt(_USER, reasoning_effort="low")
        != attempt(_USER, reasoning_effort="high"),
    )
    for objects, empty in product((True, False), ("", None)):
        first = _sample_call(_VALUE, _ID, objects)
        asked = {"role": "assistant", "content": empty, "tool_calls": [first]}
        prompt = attempt(_USER, asked, tools=[_TOOL], add_generation_prompt=False)
        for format in FORMATS:
            if format.is_in(prompt, _NAME, _KEY, _VALUE, _ID):
                both = asked | {
                    "tool_calls": [first, _sample_call("a second value", _ID[::-1], objects)]
                }
                return replace(
                    traits,
                    format=format,
                    lists_tools=_SIGN in prompt,
                    parallel_calls="a second value" in attempt(_USER, both, tools=[_TOOL]),
                    object_arguments=objects,
                    empty_content=empty,
                )
    return traits


def _sample_call(value: str, call_id: str, objects: bool) -> dict[str, Any]:
    arguments = {_KEY: value} if objects else json.dumps({_KEY: value})
    return {"id": call_id, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
