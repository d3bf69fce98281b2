"""Serializes a large reply in parts, so that it never needs all its objects or one long call."""

from typing import Any

import orjson


def serialize_fragment(value: Any) -> orjson.Fragment:
    """Serialize a value now, as a fragment that orjson later copies into a larger reply."""
    text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    return orjson.Fragment(bytes(memoryview(text)))  # a copy, without orjson's spare capacity
