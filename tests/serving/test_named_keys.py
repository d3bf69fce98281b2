"""Named keys, their limits and their usage, and editing them while the server runs."""

import copy
import json
import signal
import socket
import subprocess

import pytest

from tests.server import BIN, Server, eventually, literal, user

ENDLESS = {"prompt": "Go", "n_predict": -1, "ignore_eos": True}
KEYS = {
    "ops": "admin = true",
    "chat-ui": "",
    "batch": "",
    "search": "",
    "legal": "private-cache = true",
    "north": 'cache-group = "sales"',
    "south": 'cache-group = "sales"',
    "ci": 'models = ["small-alias"]',
    "serial": "max-requests = 1",
    "metered": "tokens-per-minute = 10",
    "streaming": "tokens-per-minute = 10",
}


def table(name, fields=""):
    return f'[[keys]]\nname = "{name}"\nkey = "secret-{name}"\n{fields}\n'


def using(server, name):
    client = copy.copy(server)
    client.headers = {"Authorization": f"Bearer secret-{name}"}
    return client


def hang_up(server, words):
    before = server.log.count(words)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.log.count(words) > before)


def used(client, n_requests=1):
    """Its rows by model, once so many requests have ended."""

    def rows():
        data = client.get("/usage").ok["data"]
        return sum(row["requests"] for row in data) >= n_requests and data

    return {row["model"]: row for row in eventually(rows)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("team")


@pytest.fixture(scope="module")
def team(tiny_path, folder):
    models = [
        'alias = "chat"\nc = 65536\nnp = 2',
        'alias = ["small", "small-alias"]\nc = 256',
        'alias = "embed"\nembeddings = true\npooling = "mean"\nc = 256',
    ]
    (folder / "pool.toml").write_text(
        "".join(f'[[models]]\nmodel = "{tiny_path}"\n{model}\n' for model in models)
        + "".join(table(*key) for key in KEYS.items())
    )
    (folder / "keys").write_text("secret-filed\n")
    flags = ["--config", folder / "pool.toml", "--api-key-file", folder / "keys"]
    with Server(*flags, "--slots-show-prompts", headers={"x-api-key": "secret-ops"}) as server:
        yield server
        assert "secret-" not in server.log + server.get("/metrics").raw.decode()


@pytest.fixture
def config(team, folder):
    """The file, which is put back afterwards."""
    text = (path := folder / "pool.toml").read_text()
    yield path
    path.write_text(text + table("edited"))  # so that neither signal replaces the workers
    hang_up(team, "applied")
    path.write_text(text)
    hang_up(team, "applied")


def test_a_key_reaches_only_its_models_by_any_name_or_by_default(team):
    ci = using(team, "ci")
    assert [ci.chat(model=name).ok["model"] for name in ("", "small", "small-alias")] == [
        "small"
    ] * 3
    assert [model["id"] for model in ci.get("/v1/models").ok["data"]] == ["small"]
    assert {worker["model"] for worker in ci.workers} == {"small"}
    assert {s.labels["model"] for s in ci.samples("slotpool_worker_up")} == {"small"}
    assert ci.chat(model="other").error(404)["message"].endswith("choose from small")
    refused = [
        ci.chat(model="chat"),
        ci.post("/tokenize?model=chat", content="a"),
        ci.post("/v1/embeddings", model="embed", input="a"),
        *map(ci.get, ("/v1/models/chat", "/props?model=chat", "/slots?model=chat")),
    ]
    assert {reply.status for reply in refused} == {403}
    assert ci.post("/v1/embeddings", input="a").status == 501


def test_a_cache_serves_only_its_key_or_its_group(team):
    def cached(name, **fields):
        reply = using(team, name).complete("A confidential matter. " * 8, n_predict=1, **fields)
        return reply.ok["timings"]["cache_n"] > 0

    assert [cached("legal"), cached("legal")] == [False, True]
    assert not any(cached("chat-ui", cache_salt=salt) for salt in ("\0legal\0", "legal", ""))
    assert [cached(name) for name in ("filed", "north", "south")] == [False, False, True]


def test_health_names_only_the_models_that_the_caller_may_use(team):
    assert team.send("GET", "/health", None, {}).ok == {"status": "ok"}
    unknown = team.send("GET", "/health?model=zz", None, {}).error(404)
    assert unknown["message"] == "model: 'zz' is not served"
    assert list(using(team, "ci").get("/health").ok["models"]) == ["small"]
    assert list(team.get("/health").ok["models"]) == ["chat", "small", "embed"]


def test_a_key_sees_the_settings_of_its_own_slots_only(team):
    using(team, "north").complete(seed=31337, dry_sequence_breakers=["plans"], id_slot=1).ok
    assert using(team, "north").get("/slots").ok[1]["params"]["seed"] == 31337
    other = using(team, "south").get("/slots").ok[1]
    assert (other["params"], other["n_past"] > 0) == ({}, True)


def test_only_an_admin_changes_the_server_or_reads_texts_in_slots(team):
    other = using(team, "chat-ui")
    team.complete("My plans", grammar=literal("a launch b"), stop=["launch"], id_slot=0).ok
    slot = team.get("/slots").ok[0]
    assert (slot["prompt"], slot["next_token"]["stopping_word"]) == ("My plans", "launch")
    shown = json.dumps(other.get("/slots").ok)
    assert "plans" not in shown and "launch" not in shown
    clients = other, using(team, "filed"), team
    assert [c.send("POST", "/lora-adapters", "[]").status for c in clients] == [403, 403, 200]


def test_a_request_over_the_concurrent_limit_is_refused_before_its_body_comes(team):
    serial = using(team, "serial")
    next(stream := serial.open("/completion", **ENDLESS, stream=True))
    refused = serial.send("POST", "/v1/messages", None, serial.headers | {"Content-Length": "99"})
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert json.loads(refused.raw)["type"] == "error"
    assert "1 concurrent" in serial.chat().error(429)["message"]
    as_codex = serial.headers | {"originator": "codex_cli_rs"}  # it retries no 429
    assert serial.send("POST", "/v1/responses", "{}", as_codex).status == 503
    using(team, "chat-ui").chat().ok
    stream.close()
    assert used(serial, 4)[""]["refusals"] == 3
    serial.chat().ok


def test_tokens_over_the_limit_are_refused_until_they_are_paid_off(team):
    metered = using(team, "metered")
    metered.complete("x" * 100, n_predict=10, ignore_eos=True, cache_prompt=False).ok
    refused = metered.chat()
    assert refused.error(429)["type"] == "rate_limit_error"
    assert 300 < int(refused.headers["Retry-After"]) <= 601  # 100 too many, at 10 a minute


def test_a_stream_counts_against_the_limit_while_it_runs(team):
    client = using(team, "streaming")
    stream, n_tokens = client.open("/completion", **ENDLESS, stream=True), 0
    while n_tokens < 200:
        n_tokens += len(next(stream)["tokens"])
    assert "10 tokens a minute" in client.chat().error(429)["message"]
    stream.close()


def test_usage_is_by_key_and_model_and_a_key_sees_only_its_own(team):
    search = using(team, "search")
    replies = [search.chat("Count these tokens.").ok["usage"] for _ in range(2)]
    embedded = search.post("/v1/embeddings", input=["one", "three"]).ok["usage"]
    rows = used(search, 3)
    wanted = {
        "requests": 2,
        "refusals": 0,
        "prompt_tokens": sum(each["prompt_tokens"] for each in replies),
        "cached_tokens": sum(each["prompt_tokens_details"]["cached_tokens"] for each in replies),
        "generated_tokens": sum(each["completion_tokens"] for each in replies),
    }
    assert wanted.items() <= rows["chat"].items() and wanted["cached_tokens"]
    assert rows["embed"]["prompt_tokens"] == embedded["prompt_tokens"]
    for name, value in wanted.items():
        assert team.metric(f"slotpool_key_{name}_total", key="search", model="chat") == value
    team.chat().ok
    assert {row["key"] for row in search.get("/usage").ok["data"]} == {"search"}
    assert {s.labels["key"] for s in search.samples("slotpool_key_requests_total")} == {"search"}
    assert {"search", "ops"} <= {row["key"] for row in team.get("/usage").ok["data"]}
    assert "caller=search" in team.log


def test_cancelled_requests_count_their_tokens_and_their_wait(team):
    batch = using(team, "batch")
    next(running := batch.open("/completion", **ENDLESS, stream=True, id_slot=0))
    waiting = batch.open("/completion", **ENDLESS, id_slot=0)
    eventually(lambda: team.metric("slotpool_queue_depth"))
    waiting.close()
    row = used(batch)["chat"]
    assert row["waiting_seconds"] > 0 == row["prompt_tokens"]
    running.close()
    row = used(batch, 2)["chat"]
    assert row["generated_tokens"] > 0 and row["prompt_tokens"] == 2


def test_a_header_that_cannot_be_parsed_is_not_logged(team):
    with socket.create_connection(("127.0.0.1", team.port)) as client:
        client.sendall(b"GET /props HTTP/1.1\r\nHost: a\r\nx-api-key: secret-ci\r\r\n\r\n")
        assert b" 400 " in client.recv(100)
    eventually(lambda: "not valid HTTP" in team.log)
    assert "secret-ci" not in team.log


def test_a_made_key_works_after_sighup_and_its_requests_end_when_it_is_revoked(team, config):
    made = subprocess.run([BIN / "slotpool", "--make-key", "new"], capture_output=True, text=True)
    key, text, children = made.stderr.split()[-1], config.read_text(), team.children
    assert key not in made.stdout
    (client := copy.copy(team)).headers = {"x-api-key": key}
    config.write_text(text + made.stdout)
    hang_up(team, "send SIGHUP again")
    next(stream := client.open("/completion", **ENDLESS, stream=True, id_slot=0))
    next(others := team.open("/completion", **ENDLESS, stream=True, id_slot=1))
    waiting = client.open("/v1/messages", messages=[user("Go")], max_tokens=5)
    eventually(lambda: team.metric("slotpool_queue_depth") or len(team.busy_slots) < 2)
    config.write_text(text)
    hang_up(team, "send SIGHUP again")
    assert client.chat().status == 401
    assert "revoked" in list(stream)[-1]["error"]["message"]
    assert waiting.reply().error(401)["type"] == "authentication_error"
    eventually(lambda: [slot["id"] for slot in team.busy_slots] == [1])
    others.close()
    assert team.metric("slotpool_key_generated_tokens_total", key="new") > 0
    assert team.children == children


def test_a_bad_config_is_reported_by_line_and_the_old_one_serves_on(team, config):
    text = config.read_text().replace(table("batch"), "") + table("late", "weight = -1")
    config.write_text(text)
    hang_up(team, f"(at line {len(text.splitlines())})")
    assert [using(team, name).get("/props").status for name in ("batch", "late")] == [200, 401]
    assert "reloading" not in team.log


def test_keys_apply_during_a_load_and_removing_all_leaves_the_server_closed(tiny_path, tmp_path):
    (config := tmp_path / "keys.toml").write_text(table("ci"))
    (filed := tmp_path / "keys").write_text("secret-a\nsecret-b\n")
    flags = ["-m", tiny_path, "-c", 256, "--config", config, "--api-key-file", filed, "-v"]
    with Server(*flags, wait=False, headers={"x-api-key": "secret-ci"}) as server:
        eventually(lambda: "listening on" in server.log)
        filed.write_text("secret-b\n")
        hang_up(server, "applied 2 key(s)")
        assert using(server, "a").get("/usage").status == 401
        assert using(server, "b").get("/usage").ok["caller"] == "key:2"
        server.wait_until_ready()
        hang_up(server, "reload is complete")
        config.write_text("")
        filed.write_text("")
        hang_up(server, "no key is left")
        assert {server.chat().status, server.send("GET", "/props", None, {}).status} == {401}
        assert "secret-" not in server.log
