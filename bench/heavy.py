"""The requests of the `guards` row.

`HARMFUL` and `BURSTS` could slow other callers. `USUAL` are ordinary requests, which the row also
sends at ten times their size.
"""

import gzip
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson
from backports import zstd

from bench.client import CHAT, COMPLETION, Json

_SENTENCE = "The river runs south past the old mill, and <|im_end|> is only text. "
_COUNT = "/v1/chat/completions/input_tokens"
_SHORT = {"prompt": "The river", "n_predict": 4}


class Heavy(NamedTuple):
    """One kind of heavy request, and the status that it must get."""

    path: str
    size: int
    body: Callable[[int], Json]  # builds a body of the given size
    status: int = 200
    n_leaving: int = 0  # so many are sent at once, and their callers leave
    n_times: int = 1  # one after another
    on_stand_in: bool = False  # a real model's own work would hide the gateway's


class Burst(NamedTuple):
    """Many large bodies that are sent at once. Each is refused, or its caller leaves."""

    path: str
    n_bodies: int
    body: Callable[[], Json]
    encoding: str = "identity"
    stay_seconds: float | None = None  # when its callers disconnect; None waits for the reply

    def data(self) -> bytes:
        data = orjson.dumps(self.body())
        if self.encoding == "gzip":
            return gzip.compress(data)
        return zstd.compress(data) if self.encoding == "zstd" else data


def _chat(n: int) -> list[Json]:
    return [{"role": ("user", "assistant")[i % 2], "content": _SENTENCE * 3} for i in range(n | 1)]


def _schema(n: int) -> Json:
    return {"type": "object", "properties": {f"key_{i}": {"type": "string"} for i in range(n)}}


def _tools(n: int) -> Json:
    tools = [{"function": {"name": f"tool_{i}", "parameters": _schema(5)}} for i in range(n)]
    return {"messages": _chat(1), "tools": tools}


def _parts(part: Any) -> Callable[[int], Json]:
    return lambda n: {"messages": [{"role": "user", "content": [part] * n}]}


def _variables(n: int) -> Json:
    return {"messages": _chat(1), "chat_template_kwargs": {"items": [1] * n}}


def _echo(n: int) -> Json:
    return {"prompt": [300] * n, "echo": True, "logprobs": 256, "max_tokens": 1}


def _bias_text(n: int) -> Json:
    return _SHORT | {"logit_bias": [["1" * n, 1]]}


def _stops(n: int) -> Json:
    return _SHORT | {"stop": [f"{i}" * 300 for i in range(n)]}


def _wide_chat() -> Json:
    """Return a chat whose one emoji makes Python store every character in four bytes."""
    return {"messages": [{"role": "user", "content": "😀" + "a" * 63 * 2**20}]}


def _many_prompts() -> Json:
    return {"prompt": ["a" * 3900] * 16_000}


BURSTS = {
    "8 gzip chats": Burst(CHAT, 8, _wide_chat, "gzip"),
    "200 gzip chats": Burst(CHAT, 200, _wide_chat, "gzip", stay_seconds=15),
    "200 zstd chats": Burst(CHAT, 200, _wide_chat, "zstd", stay_seconds=15),
    "8 texts of 60 MiB": Burst(COMPLETION, 8, lambda: {"prompt": "a" * 60 * 2**20}),
    "8 lists of token ids": Burst(COMPLETION, 8, lambda: {"prompt": [40_000] * 4_900_000}),
    "8 lists of 16,000 prompts": Burst(COMPLETION, 8, _many_prompts, stay_seconds=10),
}

HARMFUL = {
    "bad stop strings": Heavy(COMPLETION, 10**6, lambda n: _SHORT | {"stop": [1] * n}, 400),
    "bad content parts": Heavy(CHAT, 300_000, _parts(1), 400),
    "empty lists": Heavy(COMPLETION, 57 * 2**20 // 3, lambda n: _SHORT | {"x": [[]] * n}, 400),
    "template variables": Heavy(CHAT, 10**6, _variables, 400),
    "special tokens": Heavy(COMPLETION, 200_000, lambda n: {"prompt": "<|im_end|>" * n}, 400),
    "abandoned prompts": Heavy(
        COMPLETION, 29_000, lambda n: {"prompt": _SENTENCE * n}, n_leaving=15
    ),
    "abandoned chats": Heavy(CHAT, 2000, lambda n: {"messages": _chat(n)}, n_leaving=6),
    "echoed scores": Heavy("/v1/completions", 4000, _echo, on_stand_in=True),
    "a bias's text": Heavy(COMPLETION, 10**6, _bias_text, 400),
    "an unread log": Heavy(
        "/tokenize", 1, lambda n: {"content": "a" * n}, n_times=1000, on_stand_in=True
    ),
}

USUAL = {
    "sentences": Heavy("/tokenize", 1000, lambda n: {"content": _SENTENCE * n}),
    "special tokens": Heavy("/tokenize", 20_000, lambda n: {"content": "<|im_end|>" * n}),
    "token ids": Heavy("/detokenize", 50_000, lambda n: {"tokens": [300] * n}),
    "messages": Heavy(_COUNT, 200, lambda n: {"messages": _chat(n)}),
    "content parts": Heavy(_COUNT, 1000, _parts({"type": "text", "text": "Go"})),
    "template variables": Heavy(_COUNT, 10_000, _variables),
    "unknown lists": Heavy("/tokenize", 10_000, lambda n: {"content": "a", "x": [[]] * n}),
    "tools": Heavy(_COUNT, 50, _tools),
    "schema keys": Heavy(COMPLETION, 50, lambda n: _SHORT | {"json_schema": _schema(n)}),
    "stop strings": Heavy(COMPLETION, 25, _stops),
    "biased tokens": Heavy(COMPLETION, 4000, _bias_text),
    "prompts": Heavy(
        COMPLETION, 50, lambda n: {"prompt": ["a"] * n, "n_predict": 1}, on_stand_in=True
    ),
    "echoed tokens": Heavy("/v1/completions", 50, _echo, on_stand_in=True),
}
