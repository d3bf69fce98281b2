"""A conversation as a template wants it: shielded, and rewritten around what the template lacks."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import orjson

from gateway.chat.conversation import Message, Tool, ToolCall
from gateway.chat.errors import ChatError
from gateway.chat.reasoning import Tags
from gateway.chat.schema import check_depth
from gateway.chat.shield import Shield
from gateway.chat.traits import Traits

_TOOL_GUIDE = """\
You can call these tools:
{tools}

To call one, write:
{example}
Its result will come in the next message. If no tool is needed, just answer."""


@dataclass(frozen=True, slots=True)
class History:
    traits: Traits
    shield: Shield
    tags: Tags | None

    def variables(self, messages: Sequence[Message], tools: Sequence[Tool]) -> dict[str, Any]:
        """The template's `messages` and `tools`."""
        definitions = [self._definition(tool) for tool in tools]
        messages = [self.shielded(message) for message in _with_tool_names(messages)]
        if definitions and not self.traits.lists_tools:
            messages = _with_system_text(messages, self._guide(definitions))
            definitions = []
        if not self.traits.native:
            messages = list(self._calls_as_text(messages))
        elif not self.traits.parallel_calls:
            messages = list(_one_call_at_a_time(messages))
        if not (self.traits.system_role and self.traits.later_system):
            messages = _with_system_text_joined(messages, keep_first=self.traits.system_role)
        return {"messages": [self._entry(m) for m in messages], "tools": definitions or None}

    def shielded(self, message: Message) -> Message:
        """All but the calls, whose arguments are shielded once they are decoded."""
        exempt: tuple[str, ...] = ()
        if message.role == "assistant" and self.tags and not self.traits.format.own_tags:
            exempt = (self.tags.open, self.tags.close)
        content = self.shield.text(message.content, exempt)
        if content == message.content and not (message.reasoning or message.name):
            return message
        reasoning, name = self.shield.text(message.reasoning), self.shield.text(message.name)
        return replace(message, content=content, reasoning=reasoning, name=name)

    def _definition(self, tool: Tool) -> Any:
        parameters = {"type": "object", "properties": {}} | (tool.parameters or {})
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        return {"type": "function", "function": self.shield.data(function)}

    def _guide(self, definitions: list[Any]) -> str:
        return _TOOL_GUIDE.format(
            tools="\n".join(_dumps(definition["function"]) for definition in definitions),
            example=self.traits.format.example("tool_name", "parameter", "value", "a1b2c3d4e"),
        )

    def _calls_as_text(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Results become part of the next user message, since many templates want alternation."""
        results: list[str] = []
        for message in messages:
            if message.role == "tool":
                results.append(f"<tool_response>\n{message.content}\n</tool_response>")
                continue
            if results and message.role == "user":
                message = replace(message, content="\n".join([*results, message.content]))
            elif results:
                yield Message("user", "\n".join(results))
            results = []
            calls = [
                f"<tool_call>\n{_dumps(self._function(call))}\n</tool_call>"
                for call in message.tool_calls
            ]
            content = "\n".join(filter(None, [message.content, *calls]))
            yield replace(message, content=content, tool_calls=())
        if results:
            yield Message("user", "\n".join(results))

    def _entry(self, message: Message) -> dict[str, Any]:
        """Templates ask whether a key is there, so those with nothing to say are left out."""
        entry: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.name:
            entry["name"] = message.name
        if message.role == "tool":
            entry["tool_call_id"] = self._id(message.tool_call_id)
        if message.tool_calls:
            entry["content"] = message.content or self.traits.empty_content
            entry["tool_calls"] = [self._call(call) for call in message.tool_calls]
        if message.reasoning and not self.traits.format.own_tags:
            entry["reasoning_content"] = message.reasoning
        elif message.reasoning and message.tool_calls:
            # Harmony has one place for what comes before a call, and refuses to be given two.
            entry["thinking"] = "\n\n".join(filter(None, [message.reasoning, message.content]))
            entry["content"] = ""
        return entry

    def _call(self, call: ToolCall) -> dict[str, Any]:
        function = self._function(call)
        if not self.traits.object_arguments:
            function["arguments"] = _dumps(function["arguments"])
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _function(self, call: ToolCall) -> dict[str, Any]:
        try:
            arguments = orjson.loads(call.arguments.strip() or "{}")
        except orjson.JSONDecodeError:
            arguments = None
        if not isinstance(arguments, dict):
            problem = (
                f"the arguments of the call to {call.name!r} in messages must be a JSON object"
            )
            raise ChatError(problem, "messages")
        check_depth(arguments, "messages")
        return {"name": self.shield.text(call.name), "arguments": self.shield.data(arguments)}

    def _id(self, call_id: str) -> str:
        if self.traits.format.short_ids and not (len(call_id) == 9 and call_id.isalnum()):
            return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
        return self.shield.text(call_id)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_tool_names(messages: Sequence[Message]) -> Iterator[Message]:
    """Some templates name the tool in its result, where clients give only the call's id."""
    names: dict[str, str] = {}
    for message in messages:
        names.update((call.id, call.name) for call in message.tool_calls)
        if message.role == "tool" and not message.name:
            message = replace(message, name=names.get(message.tool_call_id, ""))
        yield message


def _with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    if messages and messages[0].role == "system":
        return [replace(messages[0], content=f"{messages[0].content}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]


def _with_system_text_joined(messages: Sequence[Message], *, keep_first: bool) -> list[Message]:
    """System text stays in its place: moved to the top, it would spoil the cached prefix."""
    groups: list[list[Message]] = []
    for message in messages:
        last = groups[-1] if groups else None
        if message.role == "system" and last and last[0].role != "assistant":
            last.append(message)
        elif message.role == "system" and (last or not keep_first):
            groups.append([Message("user"), message])
        elif (
            message.role == "user" and last and (last[0].role, last[-1].role) == ("user", "system")
        ):
            last.append(message)
        else:
            groups.append([message])
    return [
        replace(group[0], content="\n\n".join(m.content for m in group if m.content))
        for group in groups
    ]


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Rewrites parallel calls as a series, each followed by its result."""
    waiting: dict[str, list[Message]] = {}
    for message in messages:
        if message.role != "tool":
            yield from (asked for group in waiting.values() for asked in group)
            waiting = {}
        if len(message.tool_calls) > 1:
            for position, call in enumerate(message.tool_calls):
                base = Message("assistant") if position else message
                waiting.setdefault(call.id, []).append(replace(base, tool_calls=(call,)))
            continue
        if group := waiting.get(message.tool_call_id):
            yield group.pop(0)
        yield message
    yield from (asked for group in waiting.values() for asked in group)
