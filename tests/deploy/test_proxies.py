"""HAProxy and nginx, each in front of two real nodes."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from threading import Event

import psutil
import pytest

from tests.deploy.programs import localised, wait_for_port
from tests.server import Command, Server, eventually, free_port, user

ONLY_A = {"logit_bias": [[ord("a"), 100]], "temperature": 0}
ENDLESS = {"prompt": "a", "n_predict": -1, **ONLY_A}
GENERATED = "slotpool_slot_generated_tokens_total"
NGINX = """
daemon off;
master_process off;
pid {folder}/nginx.pid;
load_module /usr/lib/nginx/modules/ngx_http_js_module.so;
events {{}}
http {{
    access_log off;
    client_body_temp_path {folder};
    include {site};
}}
"""


def haproxy(folder, port, addresses):
    changes = addresses | {"bind :8000": f"bind 127.0.0.1:{port}", "/run/haproxy": folder}
    return "haproxy", "-db", "-f", localised("haproxy/haproxy.cfg", folder, changes)


def nginx(folder, port, addresses):
    script = localised("nginx/conversation.js", folder)
    changes = {"listen 8000": f"listen 127.0.0.1:{port}", "/etc/nginx/conversation.js": script}
    site = localised("nginx/slotpool.conf", folder, addresses | changes)
    (folder / "nginx.conf").write_text(NGINX.format(folder=folder, site=site))
    return "nginx", "-e", "stderr", "-c", folder / "nginx.conf"


class Proxy(Server):
    def __init__(self, configure, folder, nodes):
        self.port, self.headers = free_port(), {}
        addresses = {f"192.0.2.{n}:8080": f"127.0.0.1:{it.port}" for n, it in enumerate(nodes, 1)}
        Command.__init__(self, *configure(folder, self.port, addresses))


@pytest.fixture(scope="module")
def start_node(tiny_path):
    """Each node answers under its own name, so a reply says who wrote it."""
    with ExitStack() as started:
        flags = "-m", tiny_path, "-c", 65536, "-np", 4, "--kv-unified"
        yield lambda name, port=None: started.enter_context(Server(*flags, "-a", name, port=port))


@pytest.fixture(scope="module")
def nodes(start_node):
    names = "left", "right"
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(start_node, names), strict=True))


@pytest.fixture(scope="module", params=[haproxy, nginx])
def proxy(request, nodes, tmp_path_factory):
    with Proxy(request.param, tmp_path_factory.mktemp("proxy"), nodes.values()) as proxy:
        wait_for_port(proxy, proxy.port)
        yield proxy


@contextmanager
def paused(node):
    worker = psutil.Process(node.workers[0]["pid"])
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def busy_node(nodes):
    return eventually(lambda: next((node for node in nodes.values() if node.busy_slots), None))


def wait_until_idle(nodes):
    eventually(lambda: not any(node.busy_slots for node in nodes.values()))


def test_no_token_waits_in_the_proxy_for_a_later_one(proxy, nodes):
    before = sum(node.metric(GENERATED) for node in nodes.values())
    with closing(proxy.open("/completion", stream=True, **ENDLESS)) as stream:
        node, received = busy_node(nodes), ""
        for _ in range(5):
            received += next(stream)["content"]
            with paused(node):  # so that nothing more comes to push a buffer out
                while len(received) < sum(n.metric(GENERATED) for n in nodes.values()) - before:
                    received += next(stream)["content"]
                assert node.busy_slots
    wait_until_idle(nodes)
    assert set(received) == {"a"}


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_slot(proxy, nodes, stream):
    with closing(proxy.open("/completion", stream=stream, **ENDLESS)):
        node = busy_node(nodes)
        left = node.metric("slotpool_requests_total", outcome="cancelled")
    assert eventually(lambda: node.metric("slotpool_requests_total", outcome="cancelled") > left)
    wait_until_idle(nodes)


def in_parts(text, kind="text"):
    return [{"type": kind, "text": text}]


SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = "/v1/chat/completions"
CLIENTS = {
    "plain": (CHAT, "messages", lambda text: [user(text)]),
    "system prompt": (CHAT, "messages", lambda text: [SYSTEM, user(text)]),
    "parts": (CHAT, "messages", lambda text: [SYSTEM, user(in_parts(text))]),
    "anthropic": ("/v1/messages", "messages", lambda text: [user(in_parts(text))]),
    "responses": ("/v1/responses", "input", lambda text: [user(in_parts(text, "input_text"))]),
}
SHORT = {"max_tokens": 1, "max_output_tokens": 16, "model": "any"}


def conversations(nodes, send):
    """Hold conversations until each node has had four, and give who answered their turns."""
    held = []
    while min(held.count({name}) for name in nodes) < 4 and len(held) < 60:
        held.append({send(len(held), turn) for turn in range(3)})
    return {" and ".join(sorted(names)) for names in held}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_conversation_stays_on_one_node_with_no_help_from_its_client(proxy, nodes, client):
    route, field, opening = CLIENTS[client]

    def send(number, turn):
        later = [{"role": "assistant", "content": "Yes."}, user("Go on.")] * turn
        turns = [*opening(f'Say "{number}" in 中文, in C:\\users.'), *later]
        return proxy.post(route, **SHORT, **{field: turns}).ok["model"]

    assert conversations(nodes, send) == set(nodes)


def test_a_conversation_goes_to_its_node_even_if_that_is_the_busier_one(proxy, nodes):
    with closing(proxy.open(CHAT, messages=[user("Hi.")], **ONLY_A)):
        busy = busy_node(nodes)
        assert {nodes[proxy.chat("Hi.", max_tokens=1).ok["model"]] for _ in range(12)} == {busy}
    wait_until_idle(nodes)


def test_a_node_with_no_key_answers_to_the_proxys_name_but_not_to_other_pages(proxy):
    headers, body = {"Host": "llm.example"}, json.dumps({"prompt": "a", **SHORT})
    assert proxy.send("POST", "/v1/completions", body, headers).status == 200
    headers["Origin"] = "https://page.example"
    assert proxy.send("POST", "/v1/completions", body, headers).status == 403


def test_a_session_header_keeps_raw_prompts_on_one_node(proxy, nodes):
    def send(number, turn):
        body = json.dumps({"prompt": "a" * (turn + 1), **SHORT})
        return proxy.send("POST", "/v1/completions", body, {"X-Session-Id": number}).ok["model"]

    assert conversations(nodes, send) == set(nodes)


@pytest.mark.parametrize(
    "header", ["X-Claude-Code-Session-Id", "session-id", "session_id", "x-session-affinity"]
)
def test_an_agents_sessions_are_told_apart_although_they_open_alike(proxy, nodes, header):
    def send(number, turn):
        body = json.dumps({"messages": [user("<reminder>"), *[user("Go on.")] * turn], **SHORT})
        return proxy.send("POST", CHAT, body, {header: number}).ok["model"]

    assert conversations(nodes, send) == set(nodes)


def test_a_conversation_stays_on_its_node_when_it_grows_to_a_megabyte(proxy, nodes):
    def send(number, turn):
        body = {"messages": [user(f"Say {number}.")], **SHORT, "padding": "x" * 1000**turn}
        return proxy.post(CHAT, **body).ok["model"]

    assert conversations(nodes, send) == set(nodes)


def test_haproxy_spreads_only_the_excess_of_a_popular_opening(nodes, tmp_path):
    def loads():
        names = "llamacpp:requests_processing", "llamacpp:requests_deferred"
        return sorted(sum(map(node.metric, names)) for node in nodes.values())

    def loads_with(total):
        for _ in range(total - int(sum(loads()))):
            stack.enter_context(closing(proxy.open(CHAT, messages=[user("Hi.")], **ONLY_A)))
        eventually(lambda: sum(loads()) == total)
        return loads()

    with Proxy(haproxy, tmp_path, nodes.values()) as proxy, ExitStack() as stack:
        wait_for_port(proxy, proxy.port)
        for node in nodes.values():
            stack.enter_context(paused(node))
        assert loads_with(8) == [0, 8]
        assert min(loads_with(40)) > 0
    wait_until_idle(nodes)


def test_requests_that_are_no_conversation_are_spread(proxy, nodes):
    assert {proxy.complete(n_predict=1).ok["model"] for _ in range(40)} == set(nodes)


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xfe", b'{"messages": [null, 7]}', b"null"])
def test_a_malformed_body_gets_the_error_of_a_node(proxy, body):
    assert proxy.send("POST", CHAT, body).error(400)["message"]


def test_draining_a_node_under_load_fails_no_request_and_it_is_used_again(proxy, nodes, start_node):
    answered, enough, numbers = [], Event(), count()

    def ask_again_and_again(stream):
        while not enough.is_set():
            reply = proxy.chat(f"Say {next(numbers)}.", stream=stream, **ONLY_A)
            chunks = reply.events if stream else [reply.ok]
            parts = [chunk["choices"][0]["delta" if stream else "message"] for chunk in chunks]
            assert "".join(part.get("content") or "" for part in parts) == "a" * 16
            answered.append(chunks[0]["model"])

    def wait_for_answers(name):
        goal = Counter(answered)[name] + 20
        eventually(lambda: Counter(answered)[name] >= goal or any(c.done() for c in clients))

    leaving = nodes["left"]
    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(ask_again_and_again, stream) for stream in [True, False] * 2]
        try:
            wait_for_answers("left")
            with closing(leaving.open("/completion", **ENDLESS)):  # holds the drain open
                with paused(leaving):  # so that the signal finds requests under way
                    eventually(lambda: len(leaving.busy_slots) > 1)
                    leaving.process.terminate()
                    eventually(lambda: leaving.get("/health").status == 503)
                wait_for_answers("right")
            assert leaving.wait() == 0
            wait_for_answers("right")
            nodes["left"] = start_node("left", leaving.port)
            wait_for_answers("left")
        finally:
            enough.set()
        assert [client.result() for client in clients] == [None] * 4
