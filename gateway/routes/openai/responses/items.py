"""Reads the items in the `input` of a Responses request."""

from collections.abc import Iterator
from typing import Any

from gateway.chat.conversation import Role, ToolCall
from gateway.http.errors import invalid
from gateway.routes.history.attachments import Attachment
from gateway.routes.history.content import (
    ContentItem,
    is_compaction,
    outline,
    read_content,
    read_result,
)
from gateway.routes.history.part import HistoryPart
from gateway.routes.history.sent import SentMessage, past_call, read_message, summary_message
from gateway.routes.history.thoughts import thought_of
from gateway.routes.openai.custom import as_arguments
from gateway.routes.openai.responses.tools import full_name

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
_IGNORED_TYPES = (
    "additional_tools",  # the toolbox reads it
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
    "reasoning_deadline",
)
# Calls that a provider has run, and so hold their own results.
_ANSWERED_TYPES = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
)
_RESULT_KEYS = ("output", "outputs", "result", "results", "error")
_NO_ARGUMENTS = {"type", "id", "call_id", "status", "execution", "caller", "fingerprint"}


def read_item(item: HistoryPart) -> Iterator[SentMessage]:
    match item.type or "message":
        case "message" if item.text("role"):
            yield from read_message(_read_role(item), item.parts("content"))
        case "message":
            raise invalid(f"{item.field}.role", "Field required")
        case "reasoning":
            if thought := thought_of(item):
                yield SentMessage("assistant", thoughts=[thought])
        case "function_call_output" | "custom_tool_call_output":
            yield SentMessage(
                "tool", list(read_result(item.parts("output"))), call_id=_call_id(item)
            )
        case kind if kind in _ANSWERED_TYPES:
            yield SentMessage("assistant", calls=[_read_call(item)])
            yield SentMessage("tool", _read_output(item), call_id=_call_id(item))
        case kind if kind.endswith("_call") or kind == "program":
            yield SentMessage("assistant", calls=[_read_call(item)])
        case kind if kind.endswith("_output"):
            yield SentMessage("tool", _read_output(item), call_id=_call_id(item))
        case "agent_message":  # from another of Codex's agents
            parts = (part for part in item.parts("content") if part.type != "encrypted_content")
            yield SentMessage("user", list(read_content(parts)))
        case "current_time_reminder":
            yield SentMessage("system", list(outline(item.data, item.field)))
        case "configuration_update":  # the request reads its effort
            if unread := next((key for key in ("text", "tools") if item.get(key)), None):
                problem = f"it cannot be changed here; set the request's own {unread}"
                raise invalid(f"{item.field}.{unread}", problem)
        case _ if is_compaction(item):
            yield summary_message(item)
        case kind if kind not in _IGNORED_TYPES:
            raise invalid(item.field, f"an item of the type {kind[:40]} is not supported")


def _read_role(item: HistoryPart) -> Role:
    if (role := item.text("role")) not in _ROLES:
        raise invalid(f"{item.field}.role", f"give one of {', '.join(_ROLES)}, not {role[:40]!r}")
    return _ROLES[role]


def _call_id(item: HistoryPart) -> str:
    return item.text("call_id", "id")


def _read_call(item: HistoryPart) -> ToolCall:
    if item.type not in ("function_call", "custom_tool_call", "mcp_call"):
        return past_call(_call_id(item), item.type.removesuffix("_call"), _built_in_arguments(item))
    name = full_name(item.text("namespace", "server_label"), item.required("name"))
    if item.type == "custom_tool_call":
        return ToolCall(_call_id(item), name, as_arguments(item.text("input")))
    return past_call(_call_id(item), name, item.get("arguments"))


def _built_in_arguments(item: HistoryPart) -> Any:
    if isinstance(given := item.get("arguments", "action", "operation"), dict):
        return {key: value for key, value in given.items() if value is not None}
    left_out = _NO_ARGUMENTS.union(_RESULT_KEYS)
    return {key: value for key, value in item.data.items() if value and key not in left_out}


def _read_output(item: HistoryPart) -> list[ContentItem]:
    if item.type == "image_generation_call" and item.text("result"):
        return [Attachment("image", f"{item.field}.result", item.text("result"))]
    content: list[ContentItem] = []
    for key in _RESULT_KEYS:
        value = item.data.get(key)
        bare = isinstance(value, str) and key != "error"
        content += outline(value, f"{item.field}.{key}", "" if bare else key)
    content += [tool.text("name", "type") for tool in item.parts("tools")]
    return content or [item.text("status")]
