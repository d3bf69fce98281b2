"""Whether time and memory grow in line with a request: each kind at a size, and at ten times it.

    python -m bench.scaling

It times the routes that do all of a request's preparation and little or no decoding.
"""

import json
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.processes import SLOTPOOL, Running, serving

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SENTENCE = "The river runs south past the old mill, and <|im_end|> is only text. "
_COUNT = "/v1/chat/completions/input_tokens"
_SHORT = {"prompt": "The river", "n_predict": 4}


def _chat(n: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[i % 2], "content": _SENTENCE * 3} for i in range(n | 1)]


def _schema(n: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"key_{i}": {"type": "string"} for i in range(n)}}


def _tools(n: int) -> list[dict[str, Any]]:
    return [{"function": {"name": f"tool_{i}", "parameters": _schema(5)}} for i in range(n)]


_KINDS: dict[str, tuple[int, str, Callable[[int], dict[str, Any]]]] = {
    "sentences of text": (1000, "/tokenize", lambda n: {"content": _SENTENCE * n}),
    "token ids": (50_000, "/detokenize", lambda n: {"tokens": [300] * n}),
    "messages": (200, _COUNT, lambda n: {"messages": _chat(n)}),
    "tools": (50, _COUNT, lambda n: {"messages": _chat(1), "tools": _tools(n)}),
    "schema keys": (50, "/completion", lambda n: _SHORT | {"json_schema": _schema(n)}),
    "stop strings": (
        25,
        "/completion",
        lambda n: _SHORT | {"stop": [f"{i}" * 300 for i in range(n)]},
    ),
    "biases": (4000, "/completion", lambda n: _SHORT | {"logit_bias": [[i, 1] for i in range(n)]}),
    "prompts": (50, "/completion", lambda n: {"prompt": ["a"] * n, "n_predict": 1}),
}


def _measure(server: Running, path: str, body: dict[str, Any]) -> str:
    """The best of three times, and how far the gateway's memory rose."""
    status = Path(f"/proc/{server.process.pid}/status")
    status.with_name("clear_refs").write_text("5")  # resets the peak
    before, data, times = server.process.memory_info().rss, json.dumps(body).encode(), []
    for _ in range(3):
        started = time.perf_counter()
        with urllib.request.urlopen(server.url + path, data) as response:
            response.read()
        times.append(time.perf_counter() - started)
    peak = int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return f"{min(times) * 1000:7.0f} ms {max(peak - before, 0) / 2**20:5.1f} MiB"


def main() -> None:
    with serving([*SLOTPOOL, "-hf", _MODEL]) as server:
        for name, (n, path, body) in _KINDS.items():
            usual, tenfold = (_measure(server, path, body(size)) for size in (n, 10 * n))
            print(f"{n:>6} {name:<18} {usual}    ten times: {tenfold}", flush=True)


if __name__ == "__main__":
    main()
