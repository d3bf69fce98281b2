"""A request's objects are freed when it ends, without the garbage collector.

A reference cycle would keep a large body until the next full collection, though --body-memory has
already given its room to another request.
"""

import json
import sys

import aiohttp
import openai
import pytest

from tests import census
from tests.batches import body_repeating, body_saying, ended, jsonl, start_batch
from tests.gateway.routes.thinker import TERSE
from tests.server import PATIENCE, Server, eventually, user

RESPONSES = "/v1/responses"
PROMPTS = {
    "/completion": lambda text: {"prompt": text},
    "/v1/completions": lambda text: {"prompt": text},
    "/infill": lambda text: {"input_prefix": "a", "input_suffix": "b", "prompt": text},
    "/v1/chat/completions": lambda text: {"messages": [user(text)]},
    "/v1/messages": lambda text: {"messages": [user(text)]},
    RESPONSES: lambda text: {"input": text},
}
SHORT = {"max_tokens": 2, "max_output_tokens": 2}
ENDLESS = {"max_tokens": 30_000, "max_output_tokens": 30_000, "ignore_eos": True}
TOO_LONG = "a " * 50_000
FAULTS = {
    "too long": ({"text": TOO_LONG}, 400),
    "bad field": ({"temperature": "warm"}, 400),
    "bad field of a large body": ({"temperature": "warm", "text": TOO_LONG}, 400),
    "a validator's refusal": ({"logit_bias": [[1, 2, 3]]}, 400),
    "bad grammar": ({"grammar": "root ::= missing"}, 400),
    "unknown model": ({"model": "none"}, 404),
    "failed load": ({"model": "broken"}, 500),
}
ONE_TWICE = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
UNMET_SCHEMA = ONE_TWICE | {"uniqueItems": True}  # this is checked only once a reply has ended
RESUMABLE = {"X-Conversation-Id": "chat"}
STRICT = "{{ raise_exception('No') if messages[0].content == 'Go' else messages[0].content }}"
CONFIG = """
[[models]]
alias = "any"
model = "{path}"
ctx-size = 32768
parallel = 1
[[models]]
alias = "embedder"
model = "{path}"
ctx-size = 512
embeddings = true
pooling = "mean"
[[models]]
alias = "strict"
model = "{path}"
ctx-size = 512
chat-template = "{template}"
[[models]]
alias = "broken"
model = "{path}"
lora = "{path}"
"""


@pytest.fixture(scope="module")
def uncollected(tiny_path, tmp_path_factory):
    config = tmp_path_factory.mktemp("freeing") / "config.toml"
    config.write_text(CONFIG.format(path=tiny_path, template=STRICT))
    with Server("--config", config, within=(sys.executable, census.__file__)) as server:
        yield server


@pytest.fixture
def server(uncollected):
    """The server. After the test, nothing that its requests made may be left."""
    before = uncollected.get("/census").ok
    yield uncollected

    def left():
        now = uncollected.get("/census").ok
        return {kind: n for kind, n in now.items() if n > before.get(kind, 0)}

    try:
        eventually(lambda: not left(), 10)
    except AssertionError:
        pytest.fail(f"left behind: {left()}")


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=PATIENCE) as client:
        yield client


def body(route, text="Go", **fields):
    return json.dumps({"model": "any"} | PROMPTS[route](text) | fields)


def is_generating(server):
    return any(slot["is_processing"] for slot in server.get("/slots?model=any").ok)


@pytest.mark.parametrize("route", PROMPTS)
@pytest.mark.parametrize(("stream", "headers"), [(False, {}), (True, {}), (True, RESUMABLE)])
class TestGeneration:
    def test_answered(self, server, route, stream, headers):
        sent = body(route, stream=stream, **SHORT)
        assert server.send("POST", route, sent, headers).status == 200

    @pytest.mark.parametrize("fault", FAULTS)
    def test_refused(self, server, route, stream, headers, fault):
        fields, status = FAULTS[fault]
        sent = body(route, stream=stream, **SHORT | fields)
        assert server.send("POST", route, sent, headers).status == status

    def test_left(self, server, route, stream, headers):
        begun = server.begin("POST", route, body(route, stream=stream, **ENDLESS), headers)
        eventually(lambda: is_generating(server))
        begun.close()
        if headers:
            assert server.send("DELETE", "/v1/stream?conv_id=chat").status == 204


@pytest.mark.parametrize(("text", "status"), [("Go", 200), (TOO_LONG, 400)], ids=["short", "long"])
def test_embeddings(server, text, status):
    assert server.post("/v1/embeddings", model="embedder", input=text).status == status


def test_a_chat_that_the_template_refuses(server):
    assert "template failed: No" in server.chat("Go", model="strict").error()["message"]


def test_a_reply_that_breaks_its_schema(server):
    reply = server.chat(model="any", max_tokens=200, guided_json=UNMET_SCHEMA, **TERSE)
    assert "does not match its schema" in reply.error(422)["message"]


def test_counting(server):
    assert server.post("/tokenize", model="any", content=TOO_LONG).ok["tokens"]
    assert server.post("/v1/messages/count_tokens", model="any", messages=[user("Go")]).ok


def start_in_background(server, **fields):
    """Start a background response, and return its path."""
    sent = body(RESPONSES, background=True, **fields)
    return f"{RESPONSES}/{server.send('POST', RESPONSES, sent).ok['id']}"


def run_in_background(server, **fields):
    """Return a background response once it has ended."""
    path = start_in_background(server, **fields)
    eventually(lambda: server.get(path).ok["status"] not in ("queued", "in_progress"))
    return server.get(path).ok


def test_a_background_response(server):
    assert run_in_background(server, **SHORT)["usage"]["output_tokens"]


def test_a_failed_background_response(server):
    response = run_in_background(server, guided_json=UNMET_SCHEMA, **TERSE)
    assert "does not match its schema" in response["error"]["message"]


def test_a_cancelled_background_response(server):
    path = start_in_background(server, **ENDLESS)
    eventually(lambda: is_generating(server))
    assert server.post(f"{path}/cancel").ok["status"] == "cancelled"


def test_a_batch(client):
    lines = jsonl([body_saying("Yes"), body_saying("No", messages=[user(TOO_LONG)])])
    counts = ended(client, start_batch(client, lines)).request_counts
    assert (counts.completed, counts.failed) == (1, 1)


def test_a_cancelled_batch(server, client):
    batch = start_batch(client, jsonl([body_repeating(0, model="any", max_tokens=30_000)]))
    eventually(lambda: is_generating(server))
    client.batches.cancel(batch.id)
    assert ended(client, batch).status == "cancelled"


@pytest.mark.parametrize(
    ("text", "end"), [("Go", "response.incomplete"), (TOO_LONG, "error")], ids=["short", "long"]
)
async def test_a_turn_on_a_websocket(server, text, end):
    async with aiohttp.ClientSession() as session, session.ws_connect(server.url + RESPONSES) as ws:
        await ws.send_str(body(RESPONSES, text, type="response.create", **SHORT))
        while (kind := (await ws.receive_json())["type"]) not in ("error", "response.incomplete"):
            pass
    assert kind == end
