"""The arguments of a call in the history, as clients send them back."""

from typing import Any

import orjson

from gateway.chat.arguments.python import literal_as_json
from gateway.chat.conversation import ToolCall
from gateway.chat.errors import ChatError
from gateway.chat.schema import check_depth

_MAX_LITERAL = 2**20  # characters; that reader is far slower than JSON's


def arguments_of(call: ToolCall) -> dict[str, Any]:
    arguments = _decoded(call.arguments)
    if isinstance(arguments, str):  # encoded twice
        arguments = _decoded(arguments)
    if arguments in (None, []):
        return {}
    if not isinstance(arguments, dict):
        which = f"{call.name[:80]!r} (id {call.id[:80]!r})"
        problem = f"the arguments of the call to {which} in messages must be a JSON object"
        raise ChatError(problem, "messages")
    check_depth(arguments, "messages")
    return arguments


def _decoded(text: str) -> Any:
    """The text itself if it is neither JSON nor Python's spelling of it."""
    try:
        return orjson.loads(text.strip() or "{}")
    except orjson.JSONDecodeError:
        literal = literal_as_json(text.strip()) if len(text) <= _MAX_LITERAL else None
        return _decoded(literal) if literal and literal != text else text
