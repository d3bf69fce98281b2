"""The tools that a reply may call."""

import re

from gateway.chat.conversation import Conversation, NamedTool
from gateway.chat.errors import ChatError
from gateway.chat.parameters import Parameters

_TOOL_NAME = re.compile(r'[^\s"\\<>\x00-\x1f]+')


def callable_tools(conversation: Conversation) -> dict[str, Parameters]:
    tools = {tool.name: tool for tool in conversation.tools}
    if len(tools) < len(conversation.tools):
        raise ChatError("tools has two tools of one name; each needs its own", "tools")
    for name in tools:
        if not _TOOL_NAME.fullmatch(name):
            rule = "must not be empty, nor hold whitespace, quotes, backslashes or angle brackets"
            raise ChatError(f"tools has the name {name!r}; a name {rule}", "tools")
    parameters = {name: Parameters(tool) for name, tool in tools.items()}
    match conversation.tool_choice:
        case "none":
            return {}
        case "required" if not tools:
            raise ChatError("tool_choice is 'required', but tools is empty", "tool_choice")
        case NamedTool(name) if name not in tools:
            raise ChatError(f"tool_choice names {name!r}, which is not in tools", "tool_choice")
        case NamedTool(name):
            return {name: parameters[name]}
        case _:
            return parameters
