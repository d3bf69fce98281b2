"""The order in which a batch's lines run, so that a prefix that they share is computed once."""

import zlib
from typing import Any

import orjson

# The fields that make a prompt, in the order in which a template writes them.
_PROMPT_FIELDS = ("cache_salt", "tools", "system", "instructions", "messages", "prompt", "input")
_FIRST_BLOCK_BYTES = 64
_GROWTH = 16  # a later block is longer by one part in so many of the text before it


def make_sort_key(body: dict[str, Any]) -> bytes:
    """Return a short key that is the more alike, the longer the start that two prompts share.

    It has two bytes of a hash for each block of the prompt.
    """
    text = memoryview(orjson.dumps([body.get(field) for field in _PROMPT_FIELDS]))
    key = bytearray()
    start = 0
    while start < len(text):
        end = start + _FIRST_BLOCK_BYTES + start // _GROWTH
        key += zlib.crc32(text[start:end]).to_bytes(4)[:2]
        start = end
    return bytes(key)
