"""Keys, origins, TLS, request ids and the log."""

import json
import re
import ssl
import subprocess
import urllib.request

import pytest
from aiohttp.test_utils import make_mocked_request

from gateway.config.settings import ServerSettings
from gateway.http.origins import PagePolicy
from gateway.routes.table import ROUTES
from tests.server import BIN, Command, Server, eventually

FOREIGN = {"Origin": "https://elsewhere.example"}


@pytest.fixture(scope="module")
def guarded(tiny_path, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_bytes(
        b"\xef\xbb\xbffiled\r\n# not this\r\n\r\n"
    )
    flags = [
        "--api-key",
        "one,two",
        "--api-key-file",
        keys,
        "--admin-key",
        "root",
        "--log-format",
        "json",
    ]
    flags += ["--cors-origins", "https://app.example/"]
    with Server("-m", tiny_path, "-c", 512, *flags, headers={"x-api-key": "one"}) as server:
        yield server


def test_only_health_and_the_console_are_open(guarded):
    paths = [(r.method, re.sub("{.*}", "0", path)) for r in ROUTES for path in r.paths]
    opened = {path for method, path in paths if guarded.send(method, path, "{}", {}).status != 401}
    assert {path for path in opened if "console" not in path} - {"/", ""} == {
        "/health",
        "/v1/health",
        "/livez",
        "/readyz",
    }


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer two"}, 200),
        ({"Authorization": "bearer  filed"}, 200),
        ({"x-api-key": "root"}, 200),
        ({"Authorization": "Bearer on"}, 401),
        ({"Authorization": "Bearer "}, 401),
        ({"x-api-key": "# not this"}, 401),
        ({"x-api-key": "oné"}, 401),
    ],
)
def test_a_key_is_a_bearer_token_or_in_x_api_key(guarded, headers, status):
    assert guarded.send("GET", "/props", None, headers).status == status


@pytest.mark.parametrize(
    ("path", "body"), [("/slots/0?action=erase", None), ("/lora-adapters", "[]")]
)
def test_routes_that_change_the_server_need_the_admin_key_and_no_foreign_page(
    guarded, tiny, path, body
):
    assert [
        guarded.send("POST", path, body, {"x-api-key": key}).status for key in ("no", "one", "root")
    ] == [401, 403, 200]
    assert (
        guarded.send(
            "POST", path, body, {"x-api-key": "root", "Origin": "https://app.example"}
        ).status
        == 200
    )
    assert [
        tiny.send("POST", path, body, {"Origin": o}).status
        for o in (FOREIGN["Origin"], "null", tiny.url)
    ] == [403, 403, 200]


def test_a_page_is_refused_and_not_only_kept_from_reading_the_reply(guarded, tiny):
    assert guarded.send("POST", "/tokenize", "{}", FOREIGN | {"x-api-key": "one"}).status == 403
    assert "--cors-origins" in tiny.send("POST", "/tokenize", "{}", FOREIGN).error(403)["message"]
    rebound = {"Host": "elsewhere.example", "Origin": "http://elsewhere.example"}
    assert tiny.send("POST", "/lora-adapters", "[]", rebound).status == 403


def test_cors_allows_local_pages_by_default_and_only_those_listed_otherwise(guarded, tiny):
    def allowed(server, method, origin):
        asking = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
        return server.send(method, "/v1/chat/completions", None, asking).headers

    assert "Access-Control-Allow-Origin" not in allowed(tiny, "OPTIONS", FOREIGN["Origin"])
    preflight = allowed(tiny, "OPTIONS", "http://localhost:3000")
    assert (
        preflight["Access-Control-Allow-Origin"],
        preflight["Access-Control-Allow-Headers"],
    ) == ("http://localhost:3000", "authorization")
    assert "Access-Control-Allow-Credentials" not in preflight
    assert (
        allowed(guarded, "POST", "https://app.example")["Access-Control-Allow-Origin"]
        == "https://app.example"
    )
    assert "Access-Control-Allow-Origin" not in allowed(guarded, "OPTIONS", FOREIGN["Origin"])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Origin": "https://127.0.0.1"}, 200),
        ({"Origin": "vscode-webview://abc"}, 200),
        ({"Origin": "tauri://localhost"}, 200),
        ({"Host": "host.docker.internal:8080"}, 200),
        ({"Host": "llm.example", "Via": "1.1 nginx"}, 200),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://localhost.page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.example"}, 403),
        ({"Host": "page.example", "X-Forwarded-For": "127.0.0.1"}, 403),
        ({"Host": "page.example:8080", "Origin": "http://page.example:8080"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
    ],
)
def test_with_no_key_only_local_pages_apps_and_plain_clients_are_served(tiny, headers, status):
    assert tiny.send("GET", "/props", None, headers).status == status
    assert tiny.send("POST", "/tokenize", "{}", headers).status == status


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "127.0.0.1,0.0.0.0"])
def test_a_wide_address_with_no_key_does_not_start(tiny_path, host):
    with Command(BIN / "slotpool", "-m", tiny_path, "--port", 0, "--host", host) as command:
        assert command.wait() == 1
        assert "--api-key" in command.log and "--allow-unauthenticated" in command.log


def test_several_plain_keys_share_no_cache_and_none_is_an_admin(tiny_path, tmp_path):
    def n_cached(server, key):
        server.headers = {"x-api-key": key}
        return server.complete("A secret. " * 10).ok["timings"]["cache_n"]

    flags = "-m", tiny_path, "-c", 512, "--slot-save-path", tmp_path, "--cache-dir", tmp_path
    with Server(*flags, "--api-key", "alice,bob", headers={"x-api-key": "bob"}) as server:
        assert [n_cached(server, key) for key in ("alice", "alice", "bob")] == [0, 99, 0]
        refusal = server.post("/slots/0?action=save", filename="a").error(403)
        assert "--admin-key" in refusal["message"]
        assert server.send("POST", "/tokenize", "{}", server.headers | FOREIGN).status == 200
    with Server(*flags, "--api-key", "eve,alice", headers={"x-api-key": "eve"}) as server:
        assert [n_cached(server, key) for key in ("eve", "alice")] == [0, 99]
    sharing = "--api-key", "alice,bob", "--keys-share-cache"
    with Server(*flags, *sharing, headers={"x-api-key": "bob"}) as server:
        assert [n_cached(server, key) for key in ("alice", "bob")] == [0, 99]


@pytest.fixture(scope="module")
def local(tiny_path):
    flags = ["--cors-origins", "localhost", "--timeout", 0, "--chat-template", "Llama3"]
    with Server("-m", tiny_path, "-c", 512, *flags) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "127.0.0.1.elsewhere.example"}, 403),
    ],
)
def test_localhost_as_the_origins_keeps_out_every_other_page(local, headers, status):
    assert local.send("GET", "/props", None, headers).status == status
    assert local.send("GET", "/", None, headers).status == 200


def test_a_built_in_template_and_no_timeout(local):
    prompt = local.post("/apply-template", messages=[{"role": "user", "content": "Hi"}]).ok[
        "prompt"
    ]
    assert prompt.startswith("<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>")
    assert local.chat(stream=True).events[-1]["choices"][0]["finish_reason"] == "length"


def test_flags_set_what_a_preflight_allows(tiny_path, guarded):
    def allowed(server, origin):
        asking = {"Origin": origin, "Access-Control-Request-Headers": "x-other"}
        headers = server.send("OPTIONS", "/completion", None, asking).headers
        return [headers[f"Access-Control-Allow-{n}"] for n in ("Methods", "Headers", "Credentials")]

    flags = ["--cors-methods", "get,post", "--cors-headers", "X-A, X-B", "--cors-credentials"]
    flags += ["--cors-origins", "*"]
    with Server("-m", tiny_path, "-c", 512, *flags) as server:
        assert allowed(server, FOREIGN["Origin"]) == ["GET, POST", "X-A, X-B", "true"]
    by_default = ["GET, POST, DELETE, OPTIONS", "x-other", "true"]
    assert allowed(guarded, "https://app.example") == by_default


def test_credentials_can_be_denied_to_listed_origins_too():
    request = make_mocked_request("GET", "/props", FOREIGN)
    settings = ServerSettings(cors_origins=(FOREIGN["Origin"],), cors_credentials=False)
    assert "Access-Control-Allow-Credentials" not in PagePolicy(settings, needs_key=False).headers(
        request
    )


def test_a_request_has_one_log_line_with_its_id_and_figures(guarded):
    body = json.dumps({"prompt": "0123456789", "n_predict": 3, "stream": True})
    reply = guarded.send(
        "POST", "/completion", body, {"x-api-key": "one", "X-Request-Id": 'trace"7'}
    )
    assert (reply.headers["X-Request-Id"], reply.headers["X-Accel-Buffering"]) == ('trace"7', "no")
    [line] = eventually(
        lambda: [json.loads(line) for line in guarded.log.splitlines() if "trace" in line]
    )
    wanted = {
        "id": 'trace"7',
        "status": 200,
        "worker": "0",
        "prompt_tokens": 10,
        "cached_tokens": 0,
        "generated_tokens": 3,
    }
    assert wanted.items() <= line.items()
    assert line["queue_ms"] <= line["first_token_ms"] <= line["total_ms"]
    assert "0123456789" not in guarded.log


@pytest.mark.parametrize("given", ["two words", "caf\xe9", "x" * 200])
def test_an_id_that_is_not_plain_is_replaced(tiny, given):
    assert (
        len(
            bytes.fromhex(
                tiny.send("GET", "/nothing", None, {"X-Request-Id": given}).headers["X-Request-Id"]
            )
        )
        == 8
    )


def test_openapi_describes_the_routes_from_their_models(tiny):
    document = tiny.get("/openapi.json").ok
    parts = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"][
        "application/json"
    ]["schema"]["allOf"]
    schemas = [document["components"]["schemas"][part["$ref"].rpartition("/")[2]] for part in parts]
    assert {"messages", "tools", "temperature", "n_predict"} <= {
        name for schema in schemas for name in schema["properties"]
    }
    assert {"/completion", "/v1/messages", "/slots/{id}", "/health"} <= document["paths"].keys()


def test_tls_under_a_prefix_and_a_warning_when_open_to_all(tiny_path, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    make += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    flags = [
        "--ssl-cert-file",
        certificate,
        "--ssl-key-file",
        key,
        "--host",
        "0.0.0.0",
        "--allow-unauthenticated",
        "--api-prefix",
        "llm/",
    ]
    with Server("-m", tiny_path, "-c", 256, *flags) as server:
        trusting = ssl.create_default_context(cafile=certificate)
        with urllib.request.urlopen(
            f"https://127.0.0.1:{server.port}/llm/health", context=trusting
        ) as response:
            assert json.load(response) == {"status": "ok"}
        assert "with no --api-key" in server.log
