"""Files and batches through OpenAI's and Anthropic's SDKs, on a router that fits one model."""

import json
import socket
import sqlite3
from contextlib import closing

import anthropic
import openai
import pytest

from tests.batches import (
    body_repeating,
    body_saying,
    ended,
    ended_message_batch,
    jsonl,
    poll,
    read_lines,
    repeated,
    start_batch,
    texts,
)
from tests.server import PATIENCE, Server, eventually, literal, user

CONFIG = """
models-max = 1
api-prefix = "/llm"
[[models]]
alias = "any"
model = "{path}"
ctx-size = 65536
parallel = 2
[[models]]
alias = "other"
model = "{path}"
ctx-size = 512
[[models]]
alias = "embedder"
model = "{path}"
ctx-size = 512
embeddings = true
pooling = "mean"
[[keys]]
name = "ann"
key = "anns"
admin = true
[[keys]]
name = "bob"
key = "bobs"
models = ["any"]
max-requests = 1
"""
ENDLESS = body_repeating(0, model="any", max_tokens=30_000)


@pytest.fixture(scope="module")
def server(tiny_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    (folder / "config.toml").write_text(CONFIG.format(path=tiny_path))
    flags = "--config", folder / "config.toml", "--store", folder / "store.sqlite"
    with Server(*flags, headers={"x-api-key": "anns"}) as server:
        server.store = folder / "store.sqlite"
        yield server


def openai_for(server, key="anns"):
    url = f"{server.url}/llm/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE)


def anthropic_for(server, key="anns"):
    url = f"{server.url}/llm"
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE)


@pytest.fixture(scope="module")
def ann(server):
    return openai_for(server)


def query(server, sql):
    with closing(sqlite3.connect(server.store)) as connection:
        return connection.execute(sql).fetchall()


def count_loads(server):
    lines = server.get("/llm/metrics").raw.decode().splitlines()
    return sum(float(it.split()[-1]) for it in lines if it.startswith("slotpool_model_loads_total"))


# These come first, while no model has had a live request that would keep a batch from evicting it.
def test_embeddings(ann):
    body = {"model": "embedder", "input": ["a", "b c"], "dimensions": 4}
    batch = ended(ann, start_batch(ann, jsonl([body], "/v1/embeddings"), "/v1/embeddings"))
    [line] = read_lines(ann, batch.output_file_id)
    vectors = [entry["embedding"] for entry in line["response"]["body"]["data"]]
    assert [sum(x * x for x in vector) for vector in vectors] == pytest.approx([1, 1])
    assert list(map(len, vectors)) == [4, 4]


def test_a_batch_that_alternates_between_models_loads_each_once(server, ann):
    before = count_loads(server)
    bodies = [body_repeating(n, model=("other", "any")[n % 2]) for n in range(60)]
    batch = ended(ann, start_batch(ann, jsonl(bodies)))
    assert texts(ann, batch) == [(str(n), repeated(n)) for n in range(60)]
    assert count_loads(server) - before == 2


def test_a_bad_line_fails_alone_with_its_number(server, ann):
    good, nameless, invalid = body_saying("One."), {"model": "nobody"}, body_saying("", top_p="x")
    content = jsonl([good, nameless, invalid]) + b"\n{oops\n" + jsonl([good])
    batch = start_batch(ann, b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"), metadata={"a": "é"})
    batch = ended(ann, batch)
    counts = batch.request_counts
    assert (batch.status, batch.metadata) == ("completed", {"a": "é"})
    assert (counts.total, counts.completed, counts.failed) == (5, 1, 4)
    assert texts(ann, batch) == [("0", "One.")]
    failed = read_lines(ann, batch.error_file_id)
    assert [
        (it["error"]["line"], it["custom_id"], it["response"]["status_code"]) for it in failed
    ] == [(2, "1", 404), (3, "2", 400), (5, None, 400), (6, "0", 400)]
    live = server.post("/llm/v1/chat/completions", **invalid)
    assert failed[1]["response"]["body"] == json.loads(live.raw)
    openai.types.Batch.model_validate(batch.to_dict())
    with pytest.raises(openai.ConflictError, match="completed"):
        ann.batches.cancel(batch.id)


def test_a_completion_is_what_the_live_route_gives(server, ann):
    body = {"model": "any", "prompt": "The river", "max_tokens": 5, "temperature": 0, "echo": True}
    batch = ended(ann, start_batch(ann, jsonl([body], "/v1/completions"), "/v1/completions"))
    [line] = read_lines(ann, batch.output_file_id)
    live = server.post("/llm/v1/completions", **body).ok
    assert (line["response"]["body"]["choices"], batch.error_file_id) == (live["choices"], None)


def test_a_response_is_stored_only_if_its_line_asks_for_that(ann):
    body = {"model": "any", "input": "Go.", "grammar": literal("A pear.")}
    content = jsonl([body, body | {"store": True}, body | {"background": True}], "/v1/responses")
    batch = ended(ann, start_batch(ann, content, "/v1/responses"))
    plain, stored = (line["response"]["body"] for line in read_lines(ann, batch.output_file_id))
    assert plain["output"][0]["content"][0]["text"] == "A pear."
    assert ann.responses.retrieve(stored["id"]).output_text == "A pear."
    with pytest.raises(openai.NotFoundError):
        ann.responses.retrieve(plain["id"])
    [refused] = read_lines(ann, batch.error_file_id)
    assert refused["error"]["param"] == "background"


def test_a_live_request_passes_a_batch_and_cancelling_keeps_the_results(server, ann):
    first = ended(ann, start_batch(ann, jsonl([body_saying("Early.")])))
    batch = start_batch(ann, jsonl([body_saying("Kept."), ENDLESS]))
    poll(lambda: ann.batches.retrieve(batch.id), lambda it: it.request_counts.completed)
    flood = start_batch(ann, jsonl([ENDLESS] * 20))

    def count_busy():
        return sum(slot["is_processing"] for slot in server.get("/llm/slots?model=any").ok)

    eventually(lambda: count_busy() == 2)
    live = server.post("/llm/v1/chat/completions", **body_saying("Now.")).ok
    assert live["choices"][0]["message"]["content"] == "Now."
    assert [ann.batches.cancel(it.id).status for it in (flood, batch)] == ["cancelling"] * 2
    batch = ended(ann, batch)
    assert (batch.status, texts(ann, batch)) == ("cancelled", [("0", "Kept.")])
    [line] = read_lines(ann, batch.error_file_id)
    assert (line["custom_id"], line["error"]["code"]) == ("1", "batch_cancelled")
    eventually(lambda: count_busy() == 0)
    assert [it.id for it in ann.batches.list(limit=2)][:3] == [flood.id, batch.id, first.id]


def test_lines_obey_their_keys_models_and_limits_and_count_as_its_usage(server):
    bob = openai_for(server, "bobs")
    bodies = [body_repeating(n, model="any") for n in range(4)]
    batch = ended(bob, start_batch(bob, jsonl([*bodies, body_repeating(0, model="other")])))
    assert texts(bob, batch) == [(str(n), repeated(n)) for n in range(4)]
    assert [it["response"]["status_code"] for it in read_lines(bob, batch.error_file_id)] == [403]
    totals = "SELECT sum(generated_tokens), sum(refusals) FROM usage WHERE owner = 'bob'"
    assert eventually(lambda: query(server, totals) == [(1 + 2 + 3 + 4, 0)])


def test_another_key_finds_nothing(server, ann):
    bob, bobs = openai_for(server, "bobs"), anthropic_for(server, "bobs").messages.batches
    batch = ended(ann, start_batch(ann, b"{}"))
    requests = [{"custom_id": "a", "params": {"model": "nobody"}}]
    message_batch = anthropic_for(server).messages.batches.create(requests=requests)
    for attempt, id in [
        *((call, batch.id) for call in (bob.batches.retrieve, bob.batches.cancel)),
        *((call, batch.input_file_id) for call in (bob.files.retrieve, bob.files.delete)),
        (bob.files.content, batch.error_file_id),
        *((call, message_batch.id) for call in (bobs.retrieve, bobs.cancel, bobs.delete)),
    ]:
        with pytest.raises((openai.NotFoundError, anthropic.NotFoundError)):
            attempt(id)
    key = {"x-api-key": "bobs"}
    creation = json.dumps({"input_file_id": batch.input_file_id, "endpoint": "/v1/completions"})
    assert server.send("POST", "/llm/v1/batches", creation, key).status == 404
    assert server.send("GET", f"/llm{message_batch.results_url}", None, key).status == 404
    listed = {it.id for it in [*bob.files.list(), *bob.batches.list(), *bobs.list()]}
    assert listed.isdisjoint({batch.id, batch.input_file_id, message_batch.id})


def test_a_file_comes_back_whole_and_deleting_while_paging_leaves_no_trace(server, ann):
    content = b"a private remark\r\n" * 50_000
    lifetime = {"anchor": "created_at", "seconds": 3600}
    file = ann.files.create(file=("naïve.jsonl", content), purpose="batch", expires_after=lifetime)
    assert (file.filename, file.bytes) == ("naïve.jsonl", len(content))
    assert 3600 <= file.expires_at - file.created_at < 3600 + PATIENCE
    assert ann.files.wait_for_processing(file.id) == file
    assert ann.files.content(file.id).content == content
    assert list(ann.files.list(order="asc", limit=3, purpose="batch"))[-1] == file
    assert all(ann.files.delete(each.id).deleted for each in ann.files.list(limit=2))
    assert not list(ann.files.list())
    assert not any(b"private" in path.read_bytes() for path in server.store.parent.iterdir())


def begin_upload(server, n_bytes):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    connection.sendall(
        b"POST /llm/v1/files HTTP/1.1\r\nHost: localhost\r\nx-api-key: anns\r\n"
        b"Content-Type: multipart/form-data; boundary=cut\r\nContent-Length: %d\r\n\r\n"
        b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' % n_bytes
    )
    return connection


def test_an_upload_past_the_limit_is_refused_at_once(server):
    with begin_upload(server, 201 * 2**20) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_an_upload_streams_to_the_store_and_leaves_nothing_if_it_breaks_off(server):
    stored = "SELECT count(*) FROM file_parts WHERE CAST(data AS TEXT) LIKE 'unfinished%'"
    with begin_upload(server, 10**7) as connection:
        connection.sendall(b"unfinished" * 100_000)
        eventually(lambda: query(server, stored) != [(0,)])
    assert eventually(lambda: query(server, stored) == [(0,)])


@pytest.mark.parametrize(
    ("content", "purpose", "problem"),
    [(b"", "batch", "file: it is empty"), (b"{}", "fine-tune", "purpose: Input should be 'batch'")],
)
def test_a_file_that_no_batch_could_use_is_refused(server, ann, content, purpose, problem):
    with pytest.raises(openai.BadRequestError) as raised:
        ann.files.create(file=("a", content), purpose=purpose)
    assert problem in raised.value.body["message"]
    assert query(server, "SELECT id FROM objects WHERE kind = 'staged'") == []


def test_a_message_batch(server):
    client = anthropic_for(server)
    batches = client.messages.batches
    bodies = {"good": body_saying("A pear."), "bad": body_saying("", messages=[user(7)])}
    requests = [{"custom_id": name, "params": body} for name, body in bodies.items()]
    with pytest.raises(anthropic.BadRequestError, match=r"requests\[2\]: custom_id: an earlier"):
        batches.create(requests=requests * 2)
    batch = batches.create(requests=requests)
    assert (batch.processing_status, batch.request_counts.processing) == ("in_progress", 2)
    endless = batches.create(requests=[{"custom_id": "long", "params": ENDLESS}])
    counts = ended_message_batch(client, batch).request_counts
    assert (counts.succeeded, counts.errored, counts.processing) == (1, 1, 0)
    good, bad = batches.results(batch.id)
    assert (good.custom_id, good.result.message.content[0].text) == ("good", "A pear.")
    assert (bad.result.type, bad.result.error.error.type) == ("errored", "invalid_request_error")

    newest_first = [each.id for each in batches.list(limit=1)]
    assert newest_first[:2] == [endless.id, batch.id]
    assert [each.id for each in batches.list(before_id=batch.id)] == [endless.id]
    with pytest.raises(anthropic.BadRequestError, match="has not ended"):
        batches.delete(endless.id)
    assert batches.cancel(endless.id).processing_status == "canceling"
    anthropic.types.messages.MessageBatch.model_validate(
        ended_message_batch(client, endless).to_dict()
    )
    assert [each.result.type for each in batches.results(endless.id)] == ["canceled"]
    assert batches.delete(batch.id).id == batch.id
    assert query(server, f"SELECT number FROM file_parts WHERE object_id = '{batch.id}'") == []
