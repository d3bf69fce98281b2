"""Decode the arguments of a tool call in the history, in whatever form a client sends them."""

from typing import Any

import orjson

from gateway.chat.arguments.python import literal_as_json
from gateway.chat.conversation import ToolCall
from gateway.chat.errors import ChatError
from gateway.chat.schema import check_depth

_MAX_LITERAL = 2**20  # characters; reading a Python literal is far slower than reading JSON


def decode_arguments(call: ToolCall) -> dict[str, Any]:
    """Return a call's arguments as an object, or raise ChatError."""
    arguments = _decode(call.arguments)
    if isinstance(arguments, str):  # encoded twice
        arguments = _decode(arguments)
    if arguments in (None, []):
        return {}
    if not isinstance(arguments, dict):
        which = f"{call.name[:80]!r} (id {call.id[:80]!r})"
        problem = f"the arguments of the call to {which} in messages must be a JSON object"
        raise ChatError(problem, "messages")
    check_depth(arguments, "messages")
    return arguments


def _decode(text: str) -> Any:
    """Decode JSON or a Python literal. Return any other text unchanged."""
    try:
        return orjson.loads(text.strip() or "{}")
    except orjson.JSONDecodeError:
        literal = literal_as_json(text.strip()) if len(text) <= _MAX_LITERAL else None
        return _decode(literal) if literal and literal != text else text
