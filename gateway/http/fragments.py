"""A large reply is written in parts, so that it is never all objects, nor one long call."""

from typing import Any

import orjson


def written(value: Any) -> orjson.Fragment:
    text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    return orjson.Fragment(bytes(memoryview(text)))  # a copy, without orjson's spare capacity
