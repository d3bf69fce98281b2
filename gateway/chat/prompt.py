"""Render a conversation, and retry in simpler forms if the template refuses it."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gateway.chat.bound import BoundTemplate
from gateway.chat.conversation import Message, Tool
from gateway.chat.errors import ChatError, TemplateRefusal
from gateway.chat.history import HistoryAdapter
from gateway.chat.variables import Variables

_GREETING = (Message("user", "Hello"),)


@dataclass(frozen=True, slots=True)
class PromptWriter:
    """Renders messages and tools with one template and one request's settings."""

    render: BoundTemplate
    history: HistoryAdapter
    settings: Variables

    def write(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        """Render the messages as they are, else with simpler tools, else with alternating roles."""
        with suppress(TemplateRefusal):
            return self._render(messages, tools)
        if not self._accepts(_GREETING, tools):
            self._render(_GREETING, ())  # if even this fails, the fault is in no message or tool
            tools = [
                tool if self._accepts(_GREETING, [tool]) else _move_schema_to_description(tool)
                for tool in tools
            ]
            with suppress(TemplateRefusal):
                return self._render(messages, tools)
        try:
            return self._render(messages, tools, alternate=True)
        except TemplateRefusal as refusal:
            index = self._first_refused(messages, tools)
            which = f"message {index + 1} of {len(messages)} ({messages[index].role})"
            raise ChatError(f"at {which}, {refusal}", "messages") from refusal

    def _first_refused(self, messages: Sequence[Message], tools: Sequence[Tool]) -> int:
        """Return the index of the first message with which the template fails."""

        def refused(index: int) -> bool:
            return not self._accepts(messages[: index + 1], tools)

        return bisect_left(range(len(messages) - 1), True, key=refused)

    def _accepts(self, messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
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


def _move_schema_to_description(tool: Tool) -> Tool:
    """Move a schema that the template cannot render into the description, for the model to read."""
    schema = json.dumps(tool.parameters, ensure_ascii=False)
    return replace(tool, description=f"{tool.description}\nParameters: {schema}", parameters=None)
