"""A worker gets SIGKILL, and the same reply goes on."""

import json
import os
import signal

import numpy as np
import pytest

from tests.checkpoints import EMBEDDER, RERANKER
from tests.dying.faults import FaultyServer, assert_whole
from tests.server import EXACT, eventually, is_running, literal, user

MAY_THINK = (
    "{# </think> #}{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def server(tiny_path, device):
    with FaultyServer(
        "-m",
        tiny_path,
        "--workers",
        2,
        "-np",
        2,
        "-c",
        2048,
        "-b",
        64,
        *EXACT,
        "--chat-template",
        MAY_THINK,
        env=device,
    ) as server:
        yield server


def with_a_death(server, position, ask):
    """The reply when the worker dies as it reaches this position."""
    eventually(lambda: server.get("/health").status == 200)
    before = server.metric("slotpool_failovers_total")
    server.arm("die-at", position)
    reply = ask()
    assert server.metric("slotpool_failovers_total") > before
    return reply


def outcome(events):
    finals = sorted(
        (
            e["index"],
            e["stop_type"],
            e["stopping_word"],
            e["tokens_predicted"],
            e["tokens_evaluated"],
        )
        for e in events
        if e["stop"]
    )
    owns = [[event for event in events if event["index"] == final[0]] for final in finals]
    return finals, [
        ("".join(e["content"] for e in own), [t for e in own for t in e["tokens"]]) for own in owns
    ]


SAMPLED = {"temperature": 1.5, "seed": 7, "n_predict": 60}
MOMENTS = {
    "half a character": (5, {"grammar": literal("1🦩2")}),
    "text held for a stop that then matches": (7, {"grammar": literal("12345678"), "stop": "3456"}),
    "text held for a stop that does not": (7, {"grammar": literal("12345678"), "stop": "3456x"}),
    "a seed and penalties": (
        30,
        SAMPLED
        | {
            "repeat_penalty": 1.5,
            "frequency_penalty": 1,
            "dry_multiplier": 1,
            "xtc_probability": 0.5,
        },
    ),
    "a seed and penalties, on the batched path": (
        30,
        SAMPLED | {"presence_penalty": 1.5, "repeat_penalty": 1.2, "ignore_eos": True},
    ),
    "mirostat": (30, SAMPLED | {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.5}),
    "adaptive-p": (30, SAMPLED | {"samplers": "ka", "adaptive_target": 0.2, "adaptive_decay": 0.5}),
    "several choices": (30, SAMPLED | {"n_cmpl": 3}),
    "a schema": (
        20,
        SAMPLED
        | {"json_schema": {"type": "array", "items": {"enum": ["left", "right"]}, "minItems": 6}},
    ),
    "the prefill": (200, {"prompt": list(range(250)), "cache_prompt": False}),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_stream_is_the_same_with_a_death_as_without(server, moment):
    position, fields = MOMENTS[moment]

    def ask():
        return outcome(server.complete(**{"prompt": "Go", "stream": True} | fields).events)

    assert with_a_death(server, position, ask) == ask()


@pytest.mark.parametrize("n_written", [10, 17, 24])
def test_stops_spare_a_thought_and_scores_cover_the_text_across_a_death(server, n_written):
    fields = {"grammar": literal("<think>1 345</think>\n\n123456"), "stop": "345", "max_tokens": 99}
    whole = server.chat(**fields, logprobs=True).ok
    position = whole["usage"]["prompt_tokens"] + n_written
    events = with_a_death(
        server, position, lambda: server.chat(**fields, logprobs=True, stream=True).events
    )
    parts = [event["choices"][0] for event in events]
    scored = [entry for part in parts for entry in (part.get("logprobs") or {}).get("content", ())]
    assert "".join(part["delta"].get("reasoning_content", "") for part in parts) == "1 345"
    assert "".join(part["delta"].get("content", "") for part in parts) == "12"
    assert [entry["token"] for entry in scored] == list("1 34512")


def test_a_tool_call_goes_on_with_the_right_usage(server):
    parameters = {
        "type": "object",
        "properties": {"on": {"type": "string", "pattern": "^[a-z]{30}$"}},
        "required": ["on"],
    }
    tool = {"type": "function", "function": {"name": "lamp", "parameters": parameters}}
    request = {"messages": [user("Go")], "tools": [tool], "tool_choice": tool, "seed": 1}
    whole = server.post("/v1/chat/completions", **request).ok
    events = with_a_death(
        server,
        whole["usage"]["total_tokens"] - 30,
        lambda: (
            server.post(
                "/v1/chat/completions",
                stream=True,
                stream_options={"include_usage": True},
                **request,
            ).events
        ),
    )
    calls = [
        call for event in events[:-1] for call in event["choices"][0]["delta"].get("tool_calls", ())
    ]
    arguments = "".join(call["function"]["arguments"] for call in calls)
    assert arguments == whole["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]
    assert (len(json.loads(arguments)["on"]), sum("id" in call for call in calls)) == (30, 1)
    assert events[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_when_every_process_dies_requests_wait_and_counters_stand(server):
    server.wait_for_workers()
    counted, restarts = (
        server.metric("llamacpp:tokens_predicted_total"),
        [w["restarts"] for w in server.workers],
    )
    with server.fault("hold-load"):
        with server.fault("hold-at", 12):
            stream = server.begun()
            for pid in server.children:
                os.kill(pid, signal.SIGKILL)
        eventually(lambda: all(worker["state"] == "loading" for worker in server.workers))
        assert (server.get("/health").status, server.get("/livez").status) == (503, 200)
        late = server.open("/completion", prompt="Go", n_predict=3)
        eventually(lambda: server.metric("slotpool_queue_depth") == 2)
    assert_whole(*stream)
    assert late.reply().ok["tokens_predicted"] == 3
    assert server.metric("llamacpp:tokens_predicted_total") > counted
    assert [(w["restarts"], w["last_error"]) for w in server.workers] == [
        (n + 1, "it was killed by SIGKILL") for n in restarts
    ]


def test_embeddings_and_rerank_scores_survive():
    texts = [
        "pear",
        "a stone by the river, with a long story that nobody has the time to hear",
    ] * 20
    with FaultyServer("-hf", EMBEDDER, "--embeddings") as server:

        def embed():
            return np.array(
                [
                    entry["embedding"]
                    for entry in server.post("/v1/embeddings", input=texts).ok["data"]
                ]
            )

        assert with_a_death(server, 10, embed) == pytest.approx(embed(), abs=2e-3)
    with FaultyServer("-hf", RERANKER, "--reranking") as server:

        def rank():
            return {
                r["index"]: r["score"]
                for r in server.post("/rerank", query="fruit", texts=texts).ok
            }

        assert with_a_death(server, 10, rank) == pytest.approx(rank(), abs=0.05)


def test_workers_die_with_a_killed_gateway_even_when_stopped(tiny_path):
    with FaultyServer("-m", tiny_path, "--workers", 2, "-c", 256) as server:
        children = server.children
        os.kill(server.workers[0]["pid"], signal.SIGSTOP)
        server.process.kill()
        assert eventually(lambda: len(children) == 3 and not any(map(is_running, children)))


def test_tokens_that_a_worker_with_several_threads_held_back_are_not_lost(tiny_path):
    with FaultyServer("-m", tiny_path, "-c", 256, "-t", 2, faults={"die-at": 12}) as server:
        assert_whole(*server.begun())
        assert server.workers[0]["restarts"] == 1
