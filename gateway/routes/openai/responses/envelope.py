"""The fields of a response that are known before it is generated. Most echo its request."""

import secrets
import time
from typing import Any

from gateway.routes.openai.responses.request import ResponsesBody
from gateway.routes.openai.responses.tools import ResponseTool
from protocol.params import Params

Json = dict[str, Any]


def make_envelope(body: ResponsesBody, fields: Json, params: Params, model: str) -> Json:
    """Return a new response with no output. It has all fields that Open Responses requires."""
    tools = zip(body.tools, fields.get("tools") or (), strict=True)
    envelope = {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "model": model,
        "status": "queued" if body.background else "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "store": body.background,
        "background": body.background,
        "previous_response_id": body.previous_response_id or None,
        "instructions": body.instructions,
        "tools": [_echo_tool(tool, given) for tool, given in tools],
        "tool_choice": _echo_tool_choice(fields.get("tool_choice") or "auto"),
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_tool_calls": body.max_tool_calls,
        "max_output_tokens": body.max_output_tokens,
        "reasoning": {"effort": None, "summary": None} | (fields.get("reasoning") or {}),
        "text": _echo_text(fields.get("text") or {}),
        "truncation": body.truncation,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "top_logprobs": 0,
        "service_tier": "default",
        "metadata": body.metadata,
        "safety_identifier": _as_text(body.safety_identifier),
        "prompt_cache_key": _as_text(body.prompt_cache_key),
    }
    if body.conversation_id:
        envelope["conversation"] = {"id": body.conversation_id}
    return envelope


def _echo_tool(tool: ResponseTool, given: Json) -> Json:
    if tool.type != "function":
        return given
    return given | {
        "type": "function",
        "description": tool.description or None,
        "parameters": tool.parameters,
        "strict": tool.strict,
    }


def _echo_tool_choice(given: str | Json) -> str | Json:
    if isinstance(given, dict) and given["type"] == "allowed_tools":
        return given | {"mode": given.get("mode") or "auto", "tools": given.get("tools") or []}
    return given


def _echo_text(given: Json) -> Json:
    format = given.get("format") or {"type": "text"}
    if format["type"] == "json_schema":
        format = format | {
            "name": format.get("name") or "response",
            "description": format.get("description"),
            "strict": bool(format.get("strict")),
        }
    return given | {"format": format}


def _as_text(value: str | int | None) -> str | None:
    return None if value is None else str(value)
