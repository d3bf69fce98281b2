"""Sample messages, which are rendered with a template to see how it writes them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from gateway.chat.errors import ChatError
from gateway.chat.formats.format import DecodedCall

Render = Callable[[dict[str, Any]], str]
Entry = dict[str, Any]  # a message as a template takes it

# Words to search the output for. No template contains them itself.
QUESTION = "zQuestion"
ANSWER = "zAnswer"
THOUGHT = "zThought"
DESCRIPTION = "zDescription"
NAME = "zTool"
KEY, OTHER_KEY = "zKeyA", "zKeyB"
VALUE, OTHER_VALUE = "zValueA", "zValueB"
IDS = ("zIdOneOne", "zIdTwoTwo")  # Mistral's templates require nine letters and digits

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # templates read one of these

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
CALL = DecodedCall(NAME, {KEY: VALUE}, IDS[0])
OTHER_CALL = DecodedCall(NAME, {KEY: OTHER_VALUE}, IDS[1])


@dataclass(frozen=True, slots=True)
class SampleRenderer:
    """Renders sample messages in the form that one template accepts."""

    render: Render
    object_arguments: bool = True  # otherwise a call's arguments are given as JSON text
    no_text: str | None = ""  # the content of a message that has only calls
    needs_thought: bool = False  # whether every assistant message must have some, if only empty

    @classmethod
    def detect(cls, render: Render) -> "SampleRenderer":
        """Choose the first form of a call that the template writes correctly, else the default."""
        needs_thought = not cls(render).prompt(USER, ASSISTANT, USER)
        candidates = [
            cls(render, object_arguments, no_text, needs_thought)
            for object_arguments, no_text in product((True, False), ("", None))
        ]
        return next((each for each in candidates if each.writes_calls()), candidates[0])

    def writes_calls(self) -> bool:
        """Return whether a call's arguments appear, neither encoded twice nor as a Python dict."""
        turn = self.turn(self.calling(CALL))
        return VALUE in turn and not any(f"{VALUE}{mark}" in turn for mark in ('\\"', "'}"))

    def prompt(self, /, *messages: Entry, **variables: Any) -> str:
        """Render `messages`. Return an empty string if the template refuses them."""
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
        """Return what follows a user's question: `messages`, or else the generation prompt."""
        variables = {"add_generation_prompt": not messages} | variables
        return self.with_tools(USER, *messages, **variables).partition(QUESTION)[2]

    def calling(self, *calls: DecodedCall, **fields: Any) -> Entry:
        """Return an assistant message that makes `calls`."""
        written = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": call.arguments
                    if self.object_arguments
                    else json.dumps(call.arguments),
                },
            }
            for call in calls
        ]
        return {"role": "assistant", "content": self.no_text, "tool_calls": written} | fields


def result_of(call: DecodedCall, text: str = "Done") -> Entry:
    """Return the tool message that answers `call`."""
    return {"role": "tool", "content": text, "name": call.name, "tool_call_id": call.id}
