"""Sample turns, rendered with a template to see how it writes them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from gateway.chat.errors import ChatError
from gateway.chat.formats.format import Invocation

Render = Callable[[dict[str, Any]], str]
Entry = dict[str, Any]

# No template writes these of itself. Mistral's want an id of nine letters and digits.
QUESTION, ANSWER, THOUGHT, DESCRIPTION = "zQuestion", "zAnswer", "zThought", "zDescription"
NAME, KEY, OTHER_KEY, VALUE, OTHER_VALUE = "zTool", "zKeyA", "zKeyB", "zValueA", "zValueB"
IDS = ("zIdOneOne", "zIdTwoTwo")

USER: Entry = {"role": "user", "content": QUESTION}
ASSISTANT: Entry = {"role": "assistant", "content": ANSWER}
FUNCTION: Entry = {
    "name": NAME,
    "description": DESCRIPTION,
    "parameters": {
        "type": "object",
        "properties": {key: {"type": "string", "description": "Text"} for key in (KEY, OTHER_KEY)},
        "required": [],
    },
}
CALL = Invocation(NAME, {KEY: VALUE}, IDS[0])
OTHER_CALL = Invocation(NAME, {KEY: OTHER_VALUE}, IDS[1])


@dataclass(frozen=True, slots=True)
class Samples:
    render: Render
    objects: bool = True  # whether a call's arguments are given as an object, or as JSON text
    no_text: str | None = ""  # the content of a message that has only calls
    needs_thought: bool = False  # whether every assistant message must have some, if only empty

    @classmethod
    def of(cls, render: Render) -> "Samples":
        """With the first way of giving calls under which the template writes one unescaped."""
        needs_thought = not cls(render).prompt(USER, ASSISTANT, USER)
        ways = [cls(render, *way, needs_thought) for way in product((True, False), ("", None))]
        return next((way for way in ways if way.writes_calls()), ways[0])

    def writes_calls(self) -> bool:
        turn = self.turn(self.asking(CALL))
        return VALUE in turn and not any(f"{VALUE}{mark}" in turn for mark in ('\\"', "'}"))

    def prompt(self, /, *messages: Entry, **variables: Any) -> str:
        """Empty if the template refuses."""
        thought = {"reasoning_content": ""} if self.needs_thought else {}
        entries = [thought | m if m["role"] == "assistant" else m for m in messages]
        try:
            return self.render({"messages": entries, **variables})
        except ChatError:
            return ""

    def with_tools(self, *messages: Entry, **variables: Any) -> str:
        tools = [{"type": "function", "function": FUNCTION}]
        return self.prompt(*messages, tools=tools, **variables)

    def turn(self, *messages: Entry, **variables: Any) -> str:
        """All that is written after a user's question."""
        variables = {"add_generation_prompt": not messages} | variables
        return self.with_tools(USER, *messages, **variables).partition(QUESTION)[2]

    def asking(self, *calls: Invocation, **fields: Any) -> Entry:
        written = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": call.arguments if self.objects else json.dumps(call.arguments),
                },
            }
            for call in calls
        ]
        return {"role": "assistant", "content": self.no_text, "tool_calls": written} | fields


def result_of(call: Invocation, text: str = "Done") -> Entry:
    return {"role": "tool", "content": text, "name": call.name, "tool_call_id": call.id}
