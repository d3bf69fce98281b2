"""Select the tools that a reply may call."""

import re
from collections.abc import Iterable
from dataclasses import replace

from gateway.chat.conversation import Conversation, NamedTool, Tool
from gateway.chat.errors import ChatError
from gateway.chat.parameters import Parameters
from gateway.chat.relaxing.relax import WHOLE, quote_for_message

NAME_RULE = "a name has no quotes, backslashes or angle brackets, and spaces only between words"
_NAME = re.compile(r'(?:[^\s"\\<>\x00-\x1f]|\b \b)++')


def is_callable(name: str) -> bool:
    """Return whether every format can write this tool name."""
    return bool(_NAME.fullmatch(name))


def deduplicate_tools(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    """Keep one tool for each name.

    If two tools of one name differ, a call cannot say which it means, so neither schema is
    enforced.
    """
    by_name: dict[str, Tool] = {}
    for tool in tools:
        first = by_name.setdefault(tool.name, tool)
        if (tool.parameters, tool.grammar) != (first.parameters, first.grammar):
            if tool.strict or first.strict:
                problem = f"tools has two different tools named {quote_for_message(tool.name)}"
                raise ChatError(f"{problem}, and one is strict; each needs its own name", "tools")
            by_name[tool.name] = replace(first, skipped=(WHOLE,), has_namesake=True, grammar="")
        elif tool.strict:
            by_name[tool.name] = replace(first, strict=True)
    return tuple(by_name.values())


def callable_tools(conversation: Conversation) -> dict[str, Parameters]:
    """Return the parameters of each tool that `tool_choice` allows, by the tool's name."""
    tools = deduplicate_tools(conversation.tools)
    parameters = {tool.name: Parameters(tool) for tool in tools if is_callable(tool.name)}
    match conversation.tool_choice:
        case "none":
            return {}
        case "required" if not tools:
            raise ChatError("tool_choice is 'required', but tools is empty", "tool_choice")
        case "required" if not parameters:
            raise ChatError(
                f"tools has the name {quote_for_message(tools[0].name)}; {NAME_RULE}", "tools"
            )
        case NamedTool(name) if not is_callable(name):
            raise ChatError(
                f"tool_choice names {quote_for_message(name)}; {NAME_RULE}", "tool_choice"
            )
        case NamedTool(name) if name not in parameters:
            raise ChatError(f"tool_choice names {name!r}, which is not in tools", "tool_choice")
        case NamedTool(name):
            return {name: parameters[name]}
        case _:
            return parameters
