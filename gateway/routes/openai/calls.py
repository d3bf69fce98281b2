"""Writes the tool calls of a chat completion."""

from typing import Any

from gateway.chat.events import CallArguments, CallStart
from gateway.generation.choices import Choice
from gateway.routes.openai.custom import as_custom_input
from gateway.routes.openai.tools import ToolFields

Json = dict[str, Any]


class CallWriter:
    """Writes each call as its tool was declared: a function, a custom tool or a legacy function."""

    def __init__(self, body: ToolFields) -> None:
        self.legacy = bool(body.functions)
        self._custom = {tool.custom.name for tool in body.tools if tool.custom}
        self._held: set[tuple[int, int]] = set()  # custom calls, by choice and index

    def whole(self, choice: Choice) -> Json:
        calls = [self._call(call.id, call.name, call.arguments) for call in choice.calls]
        return {"function_call": calls[0]["function"]} if self.legacy else {"tool_calls": calls}

    def delta_json(self, choice: Choice, event: CallStart | CallArguments) -> Json:
        """Return the `delta` of a chunk for one event of a call."""
        if isinstance(event, CallStart):
            call = self._call(event.id, event.name, "")
            if event.name in self._custom:
                self._held.add((choice.index, event.index))
        elif (choice.index, event.index) in self._held:
            return {}
        else:
            call = {"function": {"arguments": event.text}}
        if self.legacy:
            return {"function_call": call["function"]}
        return {"tool_calls": [{"index": event.index} | call]}

    def last_delta_json(self, choice: Choice) -> Json:
        """Return the `delta` with the custom tools' inputs. Each is a JSON string, sent whole."""
        if not self._held:
            return {}
        inputs = [
            {"index": index, "custom": {"input": as_custom_input(call.arguments)}}
            for index, call in enumerate(choice.calls)
            if call.name in self._custom
        ]
        return {"tool_calls": inputs} if inputs else {}

    def _call(self, id: str, name: str, arguments: str) -> Json:
        if name in self._custom:
            custom = {"name": name, "input": as_custom_input(arguments)}
            return {"id": id, "type": "custom", "custom": custom}
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
