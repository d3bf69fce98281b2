"""Rendering a conversation. One that the template refuses is reshaped, and tried again."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gateway.chat.bound import BoundTemplate
from gateway.chat.conversation import Message, Tool
from gateway.chat.errors import ChatError, TemplateRefusal
from gateway.chat.history import History
from gateway.chat.variables import Variables

_GREETING = (Message("user", "Hello"),)


@dataclass(frozen=True, slots=True)
class PromptWriter:
    render: BoundTemplate
    history: History
    settings: Variables

    def write(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        with suppress(TemplateRefusal):
            return self._render(messages, tools)
        if not self._takes(_GREETING, tools):
            self._render(_GREETING, ())  # if even this fails, the fault is in no message or tool
            tools = [tool if self._takes(_GREETING, [tool]) else _plain(tool) for tool in tools]
            with suppress(TemplateRefusal):
                return self._render(messages, tools)
        try:
            return self._render(messages, tools, alternate=True)
        except TemplateRefusal as refusal:
            place = self._first_refused(messages, tools)
            which = f"message {place + 1} of {len(messages)} ({messages[place].role})"
            raise ChatError(f"at {which}, {refusal}", "messages") from refusal

    def _first_refused(self, messages: Sequence[Message], tools: Sequence[Tool]) -> int:
        def refused(place: int) -> bool:
            return not self._takes(messages[: place + 1], tools)

        return bisect_left(range(len(messages) - 1), True, key=refused)

    def _takes(self, messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
        try:
            self._render(messages, tools, alternate=True)
        except TemplateRefusal:
            return False
        return True

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Tool], alternate: bool = False
    ) -> str:
        variables = self.history.variables(messages, tools, alternate=alternate)
        return self.render(self.settings | variables)


def _plain(tool: Tool) -> Tool:
    """The model still reads the schema that the template could not lay out."""
    schema = json.dumps(tool.parameters, ensure_ascii=False)
    return replace(tool, description=f"{tool.description}\nParameters: {schema}", parameters=None)
