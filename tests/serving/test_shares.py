"""One caller's batch, and another's request, through the real processes."""

import json

import pytest

from tests.dying.faults import FaultyServer
from tests.server import EXACT, eventually, user

FLOOD = {"prompt": "Go", "n_predict": 1500, "ignore_eos": True, "temperature": 1, "stream": True}


@pytest.fixture(scope="module")
def server(tiny_path, device):
    flags = "-np", 2, "-c", 4096, "--api-key", "batch,chat", "--max-queue", 3, *EXACT
    headers = {"x-api-key": "batch"}
    with FaultyServer("-m", tiny_path, *flags, env=device, headers=headers) as server:
        yield server


def tokens(events):
    return [token for event in events for token in event["tokens"]]


@pytest.mark.parametrize(
    ("key", "route", "fields"),
    [
        ("chat", "/v1/chat/completions", {}),
        ("batch", "/v1/chat/completions", {"user": "someone"}),
        ("batch", "/v1/messages", {"metadata": {"user_id": "someone"}}),
    ],
)
def test_a_newcomer_is_served_within_a_flood_whose_replies_do_not_change(
    server, key, route, fields
):
    counters = [f"slotpool_{name}_total" for name in ("handovers", "slot_prompt_tokens")]
    handovers, computed = map(server.metric, counters)
    bodies = [FLOOD | {"seed": n, "cache_prompt": False} for n in range(5)]
    flood = []
    with server.fault("seconds-a-token", 0.02):  # so that the flood outlasts a slow client
        for n, body in enumerate(bodies):
            flood.append(server.open("/completion", **body))
            eventually(lambda n=n: n < 2 or server.metric("llamacpp:requests_deferred") >= n - 1)
        server.post("/tokenize", content="needs no slot").ok
        body = json.dumps({"messages": [user("Hi")], "max_tokens": 2} | fields)
        server.send("POST", route, body, {"x-api-key": key}).ok
    assert "queue is full" in flood.pop().reply().error(429)["message"]
    replies = [tokens(stream) for stream in flood]
    assert server.metric(counters[0]) == handovers + 1
    assert server.metric(counters[1]) < computed + 60
    assert replies[:2] == [tokens(server.open("/completion", **body)) for body in bodies[:2]]
