"""A conversation as a template wants it: escaped, and rewritten around what the template lacks."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from gateway.chat import reshape
from gateway.chat.conversation import Message, Tool, ToolCall
from gateway.chat.escaping import Escaper
from gateway.chat.formats.format import Format, Invocation
from gateway.chat.formats.table import GENERIC
from gateway.chat.past_calls import arguments_of
from gateway.chat.traits import Traits

_TOOL_GUIDE = """\
You can call these tools:
{tools}

To call one, write:
{example}
Its result will come in the next message. If no tool is needed, just answer."""
_EXAMPLE = Invocation("tool_name", {"parameter": "value"}, "a1b2c3d4e")


@dataclass(frozen=True, slots=True)
class History:
    traits: Traits
    format: Format
    escaper: Escaper

    def variables(
        self, messages: Sequence[Message], tools: Sequence[Tool], *, alternate: bool = False
    ) -> dict[str, Any]:
        """The template's `messages` and `tools`."""
        traits, native = self.traits, self.format.calls is not GENERIC.calls
        definitions = [self._definition(tool) for tool in tools]
        ordered = reshape.results_in_order(reshape.with_tool_names(messages))
        messages = [self.escaped(message) for message in ordered]
        if definitions and not (native and traits.lists_tools):
            messages = reshape.with_system_text(messages, self._guide(definitions))
            definitions = []
        if not (native and traits.writes_results):
            messages = list(reshape.results_as_text(messages, only_lone=False))
        elif alternate or not traits.lone_results:
            messages = list(reshape.results_as_text(messages, only_lone=True))
        if not (native and traits.writes_calls):
            messages = reshape.calls_as_text(messages, self._calls_text)
        user_last = any(message.role == "user" for message in messages[-1:])
        has_system = traits.system_role if user_last else traits.steady_system
        if not (has_system and traits.later_system):
            messages = reshape.with_system_text_joined(messages, keep_first=has_system)
        if alternate:
            messages = reshape.with_a_user(list(reshape.alternating(messages)))
        if not traits.parallel_calls:
            messages = list(reshape.one_call_at_a_time(messages))
        if self.format.named_ids:
            messages = list(_with_named_ids(messages))
        return {"messages": [self._entry(m) for m in messages], "tools": definitions or None}

    def escaped(self, message: Message) -> Message:
        """All but the calls, whose arguments are escaped once they are decoded."""
        tags, exempt = self.format.tags, tuple[str, ...]()
        if message.role == "assistant" and tags and not self.format.headed:
            exempt = (tags.open, tags.close)
        content = self.escaper.text(message.content, exempt)
        if content == message.content and not (message.reasoning or message.name):
            return message
        reasoning, name = self.escaper.text(message.reasoning), self.escaper.text(message.name)
        return replace(message, content=content, reasoning=reasoning, name=name)

    def _definition(self, tool: Tool) -> Any:
        parameters = {"type": "object", "properties": {}} | (tool.parameters or {})
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        return {"type": "function", "function": self.escaper.data(function)}

    def _guide(self, definitions: list[Any]) -> str:
        return _TOOL_GUIDE.format(
            tools="\n".join(_dumps(definition["function"]) for definition in definitions),
            example=self.format.calls.write([_EXAMPLE]),
        )

    def _calls_text(self, message: Message) -> str:
        return self.format.calls.write([self._invocation(call) for call in message.tool_calls])

    def _entry(self, message: Message) -> dict[str, Any]:
        """Templates ask whether a key is there, so those with nothing to say are left out."""
        traits, content, thought = self.traits, message.content, message.reasoning
        entry: dict[str, Any] = {"role": message.role, "content": content}
        entry |= self.escaper.data(dict(message.languages))
        if message.name:
            entry["name"] = message.name
        if message.role == "tool":
            entry["tool_call_id"] = self._id(message.tool_call_id)
        if message.tool_calls:
            if thought and not traits.thought_and_text:  # it has one place for the two
                content, thought = "", "\n\n".join(filter(None, [thought, content]))
            entry["content"] = (traits.text_and_calls and content) or traits.no_text
            entry["tool_calls"] = [self._call(call) for call in message.tool_calls]
        if thought or (traits.needs_thought and message.role == "assistant"):
            return traits.with_thought(entry, thought)
        return entry

    def _call(self, call: ToolCall) -> dict[str, Any]:
        name, arguments, id = self._invocation(call)
        given = arguments if self.traits.object_arguments else _dumps(arguments)
        return {"id": id, "type": "function", "function": {"name": name, "arguments": given}}

    def _invocation(self, call: ToolCall) -> Invocation:
        arguments = self.escaper.data(arguments_of(call))
        return Invocation(self.escaper.text(call.name), arguments, self._id(call.id))

    def _id(self, call_id: str) -> str:
        if self.traits.short_ids and not (len(call_id) == 9 and call_id.isalnum()):
            return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
        return self.escaper.text(call_id)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_named_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Kimi's templates write only a call's id, which must therefore name the tool."""
    ids: dict[str, str] = {}
    numbers = count()
    for message in messages:
        calls = [replace(c, id=f"functions.{c.name}:{next(numbers)}") for c in message.tool_calls]
        ids.update((old.id, new.id) for old, new in zip(message.tool_calls, calls, strict=True))
        id = ids.get(message.tool_call_id, message.tool_call_id)
        yield replace(message, tool_calls=tuple(calls), tool_call_id=id)
