"""Convert a conversation into a template's `messages` and `tools` variables."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from gateway.chat import reshape
from gateway.chat.conversation import Message, Tool, ToolCall
from gateway.chat.escaping import Escaper
from gateway.chat.formats.format import DecodedCall, Format
from gateway.chat.formats.table import GENERIC
from gateway.chat.past_calls import decode_arguments
from gateway.chat.traits import TemplateTraits

_TOOL_GUIDE = """\
You can call these tools:
{tools}

To call one, write:
{example}
Its result will come in the next message. If no tool is needed, just answer."""
_EXAMPLE = DecodedCall("tool_name", {"parameter": "value"}, "a1b2c3d4e")


@dataclass(frozen=True, slots=True)
class HistoryAdapter:
    """Escapes messages, and rewrites them around the features that a template lacks."""

    traits: TemplateTraits
    format: Format
    escaper: Escaper

    def variables(
        self, messages: Sequence[Message], tools: Sequence[Tool], *, alternate: bool = False
    ) -> dict[str, Any]:
        """Return the template's `messages` and `tools`.

        With `alternate`, the messages are put in the strictest order of roles.
        """
        traits = self.traits
        native = self.format.calls is not GENERIC.calls  # the model has a call syntax of its own
        definitions = [self._tool_definition(tool) for tool in tools]
        ordered = reshape.sort_results(reshape.add_tool_names(messages))
        messages = [self.escape_message(message) for message in ordered]
        if definitions and not (native and traits.lists_tools):
            messages = reshape.add_system_text(messages, self._tool_guide(definitions))
            definitions = []
        if not (native and traits.writes_results):
            messages = list(reshape.inline_results(messages, only_lone=False))
        elif alternate or not traits.lone_results:
            messages = list(reshape.inline_results(messages, only_lone=True))
        if not (native and traits.writes_calls):
            messages = reshape.inline_calls(messages, self._calls_text)
        user_last = bool(messages) and messages[-1].role == "user"
        has_system = traits.system_role if user_last else traits.steady_system
        if not (has_system and traits.later_system):
            messages = reshape.merge_system_messages(messages, keep_first=has_system)
        if alternate:
            messages = reshape.ensure_user_message(list(reshape.alternate_roles(messages)))
        if not traits.parallel_calls:
            messages = list(reshape.split_parallel_calls(messages))
        if self.format.named_ids:
            messages = list(_name_call_ids(messages))
        return {
            "messages": [self._message_entry(m) for m in messages],
            "tools": definitions or None,
        }

    def escape_message(self, message: Message) -> Message:
        """Escape a message, except its calls, whose arguments are escaped once they are decoded."""
        tags = self.format.tags
        exempt: tuple[str, ...] = ()  # templates look for reasoning tags in assistant messages
        if message.role == "assistant" and tags and not self.format.required_sections:
            exempt = (tags.open, tags.close)
        content = self.escaper.text(message.content, exempt)
        if content == message.content and not (message.reasoning or message.name):
            return message
        reasoning = self.escaper.text(message.reasoning)
        name = self.escaper.text(message.name)
        return replace(message, content=content, reasoning=reasoning, name=name)

    def _tool_definition(self, tool: Tool) -> Any:
        parameters = {"type": "object", "properties": {}} | (tool.parameters or {})
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        return {"type": "function", "function": self.escaper.escape_json(function)}

    def _tool_guide(self, definitions: list[Any]) -> str:
        return _TOOL_GUIDE.format(
            tools="\n".join(_dumps(definition["function"]) for definition in definitions),
            example=self.format.calls.write([_EXAMPLE]),
        )

    def _calls_text(self, message: Message) -> str:
        return self.format.calls.write([self._decode_call(call) for call in message.tool_calls])

    def _message_entry(self, message: Message) -> dict[str, Any]:
        """Convert a message. Empty fields are left out, since templates test for their keys."""
        traits = self.traits
        content = message.content
        thought = message.reasoning
        entry: dict[str, Any] = {"role": message.role, "content": content}
        entry |= self.escaper.escape_json(dict(message.languages))
        if message.name:
            entry["name"] = message.name
        if message.role == "tool":
            entry["tool_call_id"] = self._call_id(message.tool_call_id)
        if message.tool_calls:
            if thought and not traits.thought_and_text:  # the template has one place for both
                thought = "\n\n".join(filter(None, [thought, content]))
                content = ""
            entry["content"] = content if content and traits.text_and_calls else traits.no_text
            entry["tool_calls"] = [self._call_entry(call) for call in message.tool_calls]
        if thought or (traits.needs_thought and message.role == "assistant"):
            return traits.with_thought(entry, thought)
        return entry

    def _call_entry(self, call: ToolCall) -> dict[str, Any]:
        name, arguments, id = self._decode_call(call)
        given = arguments if self.traits.object_arguments else _dumps(arguments)
        return {"id": id, "type": "function", "function": {"name": name, "arguments": given}}

    def _decode_call(self, call: ToolCall) -> DecodedCall:
        arguments = self.escaper.escape_json(decode_arguments(call))
        return DecodedCall(self.escaper.text(call.name), arguments, self._call_id(call.id))

    def _call_id(self, call_id: str) -> str:
        if self.traits.short_ids and not (len(call_id) == 9 and call_id.isalnum()):
            return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
        return self.escaper.text(call_id)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _name_call_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Give calls ids that name their tool, since Kimi's templates write only the id."""
    ids: dict[str, str] = {}
    numbers = count()
    for message in messages:
        calls = [replace(c, id=f"functions.{c.name}:{next(numbers)}") for c in message.tool_calls]
        ids.update((old.id, new.id) for old, new in zip(message.tool_calls, calls, strict=True))
        id = ids.get(message.tool_call_id, message.tool_call_id)
        yield replace(message, tool_calls=tuple(calls), tool_call_id=id)
