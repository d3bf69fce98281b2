"""OpenAI's custom tools, which take one text. The model sees each as a function of `input`."""

import json

import pydantic_core

from gateway.chat.conversation import Tool
from gateway.chat.errors import ChatError
from gateway.chat.relaxing.relax import quote_for_message
from gateway.http.body import Body


class InputFormat(Body):
    """The grammar that a custom tool's text must follow."""

    syntax: str = ""
    definition: str = ""
    grammar: "InputFormat | None" = None  # where chat completions put those two


def as_function(name: str, description: str, format: InputFormat) -> Tool:
    grammar = format.grammar or format
    if grammar.definition:
        description += (
            f"\n\nThe text in `input` follows this {grammar.syntax} grammar:\n{grammar.definition}"
        )
    text = {"type": "string"}
    if grammar.syntax == "regex":
        text["pattern"] = f"^(?:{grammar.definition})$"
    elif grammar.definition and grammar.syntax != "lark":
        problem = (
            f"the tool {quote_for_message(name)} has the syntax {quote_for_message(grammar.syntax)}"
        )
        raise ChatError(f"{problem}; write lark or regex", "tools")
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    lark = grammar.definition if grammar.syntax == "lark" else ""
    return Tool(name, description, parameters, grammar=lark)


def as_arguments(custom_input: str) -> str:
    return json.dumps({"input": custom_input})


def as_custom_input(arguments: str) -> str:
    """Return the text in a call's arguments, even if they were cut short."""
    try:
        members = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    return str(members.get("input", ""))
