"""llama-server's resumable streams and reasoning control, through real processes."""

import copy
import json
import signal
from urllib.parse import urlencode

import pytest

from tests.dying.faults import FORCED, TEXT, FaultyServer
from tests.gateway.routes.thinker import TEMPLATE
from tests.server import Reply, eventually, literal, user

CHAT = "/v1/chat/completions"
HOLD = ("hold-at", 48)  # a position after every prompt here, and before the end of every reply
ENDLESS = {"prompt": "Go", "n_predict": -1, "ignore_eos": True}
SAYING = {"grammar": literal(f"Hm.</think>{TEXT}"), "max_tokens": 200}
THINKING = {
    "messages": [user("Hi")],
    "logit_bias": {ord("a"): 100},
    "max_tokens": 150,
    "reasoning_control": True,
    "reasoning_budget_message": " Enough.",
    "stream": True,
}
KEYS = {"ann": "", "bob": "", "serial": "max-requests = 1", "leaver": ""}


def write_config(path, names):
    tables = (f'[[keys]]\nname = "{name}"\nkey = "secret-{name}"\n{KEYS[name]}\n' for name in names)
    path.write_text("".join(tables))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("resumable") / "keys.toml"
    write_config(path, KEYS)
    return path


@pytest.fixture(scope="module")
def server(tiny_path, config):
    flags = ["-m", tiny_path, "-c", 65536, "-np", 1, "--chat-template", TEMPLATE]
    flags += ["--config", config, "--worker-timeout", 3600, "--drain-timeout", 3600]
    with FaultyServer(*flags, headers={"x-api-key": "secret-ann"}) as server:
        yield server
        assert "Traceback" not in server.log


def using(server, name):
    client = copy.copy(server)
    client.headers = {"x-api-key": f"secret-{name}"}
    return client


def begin(client, id, route="/completion", **fields):
    headers = client.headers | {"X-Conversation-Id": id, "X-Request-Id": f"id-{id.encode().hex()}"}
    return client.begin("POST", route, json.dumps({"stream": True} | fields), headers)


def read_some(stream):
    """Return the first bytes of a stream, which end within an event."""
    response = stream._connection.getresponse()
    assert response.status == 200, response.read()
    return response.read(20)


def read_some_and_leave(stream):
    first = read_some(stream)
    stream.close()
    return first


def path(id, offset=0):
    return f"/v1/stream?{urlencode({'conv_id': id, 'from': offset})}"


def resume(client, id, first=b""):
    reply = client.get(path(id, len(first)))
    return Reply(reply.status, reply.headers, first + reply.raw)


def look_up(client, *ids):
    return client.post("/v1/streams/lookup", conversation_ids=ids).ok


def log_line(server, id):
    marker = f"id=id-{id.encode().hex()} "
    [line] = eventually(lambda: [line for line in server.log.splitlines() if marker in line])
    return line


def text_of(reply):
    return "".join(event["content"] for event in reply.events)


@pytest.mark.parametrize(
    ("route", "fields", "last"),
    [
        ("/completion", {"prompt": "Go"}, b'"stop":true'),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}, b'"stop":true'),
        ("/v1/completions", {"prompt": "Go"}, b"[DONE]"),
        (CHAT, {"messages": [user("Hi")]}, b"[DONE]"),
        ("/v1/messages", {"messages": [user("Hi")]}, b"message_stop"),
        ("/v1/responses", {"input": "Hi"}, b"response.completed"),
    ],
)
def test_a_stream_outlives_its_connection_on_every_route(server, route, fields, last):
    with server.fault(*HOLD):
        first = read_some_and_leave(begin(server, route, route, **SAYING | fields))
        [state] = look_up(server, route)
        assert (state["is_done"], state["completed_at"]) == (False, 0)
    whole = resume(server, route, first)
    assert last in whole.raw.strip().rpartition(b"\n")[2]
    assert whole.raw == resume(server, route).raw
    [state] = look_up(server, route)
    assert (state["is_done"], state["total_bytes"]) == (True, len(whole.raw))
    assert "outcome=ok" in log_line(server, route)


def test_the_first_client_and_a_second_get_the_same_bytes(server):
    with server.fault(*HOLD):
        first = begin(server, "café::org/model", **FORCED)
        [state] = eventually(lambda: look_up(server, "café", "caf"))
        second = server.begin("GET", path(state["conversation_id"]))
    whole = first.reply()
    assert (text_of(whole), second.reply().raw) == (TEXT, whole.raw)
    assert look_up(server, "caf", "café::org") == []


def test_a_queued_stream_counts_its_keep_alives_and_survives_a_failover(server):
    with server.fault(*HOLD):
        read_some_and_leave(begin(server, "running", **FORCED))
        first = read_some_and_leave(begin(server, "queued", **FORCED, sse_ping_interval=0.1))
        assert first.startswith(b": keep-alive")
        server.signal_busy_worker(signal.SIGKILL)
    assert text_of(resume(server, "running")) == text_of(resume(server, "queued", first)) == TEXT


@pytest.mark.parametrize(("id", "stream"), [("", True), ("whole", False)])
def test_other_requests_are_still_cancelled_by_a_disconnect(server, id, stream):
    request = begin(server, id, **ENDLESS, stream=stream)
    eventually(lambda: server.busy_slots)
    request.close()
    eventually(lambda: not server.busy_slots)
    assert look_up(server, id) == []


def test_another_key_can_neither_see_nor_stop_nor_replace_a_stream(server):
    bob = using(server, "bob")
    with server.fault(*HOLD):
        first = read_some_and_leave(begin(server, "private", **FORCED))
        assert (bob.get(path("private")).status, look_up(bob, "private")) == (404, [])
        assert bob.send("DELETE", path("private")).status == 204
        own = begin(bob, "private", **FORCED | {"grammar": literal("Bob's")})
        eventually(lambda: look_up(bob, "private"))
    assert text_of(own.reply()) == "Bob's"
    assert text_of(resume(server, "private", first)) == TEXT


def test_a_stream_without_a_client_counts_against_its_key_until_it_is_deleted(server):
    serial = using(server, "serial")
    read_some_and_leave(begin(serial, "counted", **ENDLESS))
    reader = serial.begin("GET", path("counted"))
    next(reader)
    assert serial.complete().status == 429
    assert serial.send("DELETE", path("counted")).status == 204
    assert serial.complete(n_predict=0).status == 200
    assert "deleted" in list(reader)[-1]["error"]["message"]
    assert serial.get(path("counted")).status == 404
    assert "outcome=cancelled" in log_line(server, "counted")
    assert sum(row["generated_tokens"] for row in serial.get("/usage").ok["data"]) > 0


def test_a_newer_request_replaces_a_stream_unless_its_body_is_invalid(server):
    old = begin(server, "again", **ENDLESS)
    next(old)
    assert begin(server, "again", n=0).reply().status == 400
    assert not look_up(server, "again")[0]["is_done"]
    assert text_of(begin(server, "again", **FORCED).reply()) == TEXT
    assert "replaced" in list(old)[-1]["error"]["message"]
    assert text_of(resume(server, "again")) == TEXT


def test_a_refused_request_has_its_status_and_leaves_nothing(server):
    assert begin(server, "refused", prompt="Go", grammar="(").reply().error()["param"] == "grammar"
    assert look_up(server, "refused") == []
    assert "512 bytes" in begin(server, "x" * 513, **FORCED).reply().error()["message"]


def test_a_bad_query_names_its_field(server):
    n_bytes = len(begin(server, "short", **FORCED).reply().raw)
    at_end = server.get(path("short", n_bytes))
    assert (at_end.status, at_end.raw) == (200, b"")
    for offset in (n_bytes + 1, -1, "1.5", "9" * 5000):
        assert server.get(path("short", offset)).error()["param"] == "from"
    for method in ("GET", "DELETE"):
        assert server.send(method, "/v1/stream").error()["param"] == "conv_id"
    lookup = server.post("/v1/streams/lookup", conversation_ids="short")
    assert lookup.error()["param"] == "conversation_ids"


@pytest.mark.parametrize(("method", "route"), [("POST", CHAT), ("DELETE", "/v1/stream")])
def test_a_page_may_send_the_header_and_stop_a_stream(server, method, route):
    asked = {
        "Origin": "https://chat.example",
        "Access-Control-Request-Method": method,
        "Access-Control-Request-Headers": "authorization,x-conversation-id",
    }
    headers = server.send("OPTIONS", route, headers=asked).headers
    assert "x-conversation-id" in headers["Access-Control-Allow-Headers"]
    assert method in headers["Access-Control-Allow-Methods"]


def test_removing_its_key_ends_a_stream_without_a_client(server, config):
    read_some_and_leave(begin(using(server, "leaver"), "revoked", **ENDLESS))
    write_config(config, KEYS.keys() - {"leaver"})
    server.process.send_signal(signal.SIGHUP)
    assert "status=401" in log_line(server, "revoked")
    eventually(lambda: not server.busy_slots)


def end_reasoning(client, id):
    return client.post(f"{CHAT}/control", id=id, action="reasoning_end", model="any").ok


def reasoning_and_answer(events):
    deltas = [event["choices"][0]["delta"] for event in events]
    return ["".join(d.get(name, "") for d in deltas) for name in ("reasoning_content", "content")]


@pytest.mark.parametrize("killed", [False, True], ids=["running", "through a failover"])
def test_reasoning_ends_for_the_key_that_began_the_chat(server, killed):
    with server.fault(*HOLD):
        running = server.open(CHAT, **THINKING)
        id = next(running)["id"]
        queued = server.open(CHAT, **THINKING, sse_ping_interval=0.1)
        assert end_reasoning(server, next(queued)["id"]) == {"success": True}
        assert not end_reasoning(using(server, "bob"), id)["success"]
        assert end_reasoning(server, id) == {"success": True}
        if killed:  # the worker is held, so it never reads the order
            server.signal_busy_worker(signal.SIGKILL)
    reasoning, answer = reasoning_and_answer(running)
    assert (reasoning.lstrip("a"), set(answer)) == (" Enough.", {"a"})
    reasoning, answer = reasoning_and_answer(queued)
    assert (reasoning, set(answer)) == ("Enough.", {"a"})
    assert "no running chat" in end_reasoning(server, id)["message"]


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"reasoning_control": False}, "reasoning_control"),
        ({"reasoning_effort": "none"}, "no reasoning"),
        (SAYING, "grammar"),
    ],
)
def test_control_says_why_it_cannot_act(server, fields, why):
    with server.fault("hold-at", 0):
        chat = server.open(CHAT, **THINKING | fields, sse_ping_interval=0.1)
        refusal = end_reasoning(server, next(chat)["id"])
    assert not refusal["success"] and why in refusal["message"]
    assert "Enough" not in reasoning_and_answer(chat)[0]


def test_control_names_a_bad_field(server):
    assert server.post(f"{CHAT}/control", action="reasoning_end").error()["param"] == "id"
    assert server.post(f"{CHAT}/control", id="x", action="pause").error()["param"] == "action"


def test_a_drain_waits_for_a_stream_without_a_client_and_lets_it_resume(server):
    """This stops the module's server, so it comes last."""
    with server.fault(*HOLD):
        read_some_and_leave(begin(server, "drained", **FORCED))
        server.process.terminate()
        eventually(lambda: server.get("/health").status == 503)
        reader = server.begin("GET", path("drained"))
        first = next(reader)
    assert "".join(event["content"] for event in (first, *reader)) == TEXT
    assert server.wait() == 0
