"""Background responses whose node dies: two nodes on PostgreSQL, behind the shipped HAProxy."""

import http.client
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import psycopg
import pytest

from tests.deploy.programs import wait_for_port
from tests.deploy.test_proxies import Proxy, haproxy
from tests.dying.faults import TEXT, FaultyServer
from tests.gateway.routes.responses.checks import (
    NO_THOUGHT,
    RESPONSES,
    assert_continues,
    deltas,
    follow,
    read_until,
    say,
    text_of,
)
from tests.gateway.routes.responses.test_background import ASKED, begin, holding
from tests.gateway.routes.test_responses_sdk import WEATHER
from tests.gateway.routes.thinker import FORECAST, TEMPLATE, TERSE, Weather, saying
from tests.postgres import Postgres
from tests.server import EXACT, eventually

THINKING = {"reasoning": {"effort": "low"}} | saying(f"{TEXT * 2}</think>\n\nA pear.")
CALLING = TERSE | {"grammar": "", "tools": [WEATHER], "tool_choice": "required"}
SAMPLED = {"grammar": "root ::= [a-z]{160}", "temperature": 1.5, "mirostat": 2}
PADDED = 800


class Cluster:
    def __init__(self, model, folder, started):
        self.postgres = started.enter_context(Postgres())
        self.url = self.postgres.new_database()
        self._flags = "-m", model, "-c", 4096, "-np", 4, "--chat-template", TEMPLATE, *EXACT
        self._started = started
        with ThreadPoolExecutor() as threads:
            self.nodes = list(threads.map(self.start_node, [None, None]))
        self.proxy = started.enter_context(Proxy(haproxy, folder, self.nodes))
        wait_for_port(self.proxy, self.proxy.port)

    def start_node(self, port):
        node = FaultyServer(*self._flags, "--store", self.url, port=port)
        return self._started.enter_context(node)

    def sql(self, statement, *values):
        with psycopg.connect(self.url) as connection:
            cursor = connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else None


@pytest.fixture(scope="module")
def started_cluster(tiny_path, tmp_path_factory):
    with ExitStack() as started:
        yield Cluster(tiny_path, tmp_path_factory.mktemp("proxy"), started)


@pytest.fixture
def cluster(started_cluster):
    nodes = started_cluster.nodes
    for index, node in enumerate(nodes):
        if node.process.poll() is not None:
            nodes[index] = started_cluster.start_node(node.port)
    yield started_cluster
    assert not any("Traceback" in node.log for node in nodes), [node.log for node in nodes]


@contextmanager
def held_together(node, requests):
    """Open streams whose prompts are padded to one length, and hold them at their 55th token."""
    with ExitStack() as stack:
        stack.enter_context(node.fault("hold-at", 1))
        opened = {}
        for name, fields in requests.items():
            n_tokens = node.post(f"{RESPONSES}/input_tokens", **ASKED | fields).ok["input_tokens"]
            padded = ASKED | fields | {"input": "Hi" + "+" * (PADDED - n_tokens)}
            opened[name] = stack.enter_context(closing(node.open(RESPONSES, stream=True, **padded)))
        eventually(lambda: len(node.busy_slots) == len(requests))
        node.arm("hold-at", PADDED + 55)
        yield opened


def test_a_reader_gets_the_whole_text_though_the_node_that_streams_is_killed(cluster):
    proxy, nodes = cluster.proxy, cluster.nodes
    with holding(nodes[0]), holding(nodes[1]):
        stream = proxy.open(RESPONSES, stream=True, **ASKED)
        had = read_until(stream, deltas)
        [victim] = [node for node in nodes if node.busy_slots]
        victim.process.kill()
        victim.wait()
        with closing(stream), suppress(http.client.HTTPException, OSError):
            for event in stream:
                had.append(event)
    assert deltas(had) != TEXT
    id = had[0]["response"]["id"]
    events = assert_continues(proxy, id, had)
    response = events[-1]["response"]
    assert (response["status"], text_of(response), deltas(events)) == ("completed", TEXT, TEXT)
    assert response["usage"]["output_tokens"] == say(proxy, TEXT)["usage"]["output_tokens"]
    assert say(proxy, previous_response_id=id)["status"] == "completed"


def test_thoughts_calls_and_samples_go_on_elsewhere_and_a_paused_node_adds_nothing(cluster):
    paused, other = cluster.nodes
    kinds = {
        "reasoning_summary_text": THINKING,
        "function_call_arguments": CALLING,
        "output_text": SAMPLED | {"seed": 7},
    }
    with held_together(paused, kinds) as opened:
        had = {
            kind: read_until(stream, partial(deltas, kind=kind)) for kind, stream in opened.items()
        }
        paused.process.send_signal(signal.SIGSTOP)
        try:
            whole = {
                kind: assert_continues(other, events[0]["response"]["id"], events)
                for kind, events in had.items()
            }
        finally:
            paused.process.send_signal(signal.SIGCONT)
        assert {kind: had[kind] + list(stream) for kind, stream in opened.items()} == whole

    for events in whole.values():
        assert f"taking over the background response {events[0]['response']['id']}" in other.log
    thought, call, sampled = (deltas(events, kind) for kind, events in whole.items())
    assert (thought, Weather.model_validate_json(call)) == (TEXT * 2, FORECAST)
    items = [event["item"] for event in whole["function_call_arguments"] if "item" in event]
    assert len({(item["id"], item["call_id"]) for item in items}) == 1
    id = whole["output_text"][0]["response"]["id"]
    given = other.get(f"{RESPONSES}/{id}/input_items").ok["data"]
    unbroken = other.post(RESPONSES, input=given, **NO_THOUGHT | kinds["output_text"]).ok
    assert sampled == text_of(unbroken)
    eventually(lambda: not paused.busy_slots)


def test_another_node_cancels_a_response(cluster):
    holder, other = cluster.nodes
    with holding(holder):
        id, had = begin(holder)
        reader = follow(holder, id)
        assert other.post(f"{RESPONSES}/{id}/cancel").ok["status"] == "cancelled"
        assert reader.reply().events == assert_continues(other, id, had)
    eventually(lambda: not holder.busy_slots)


def test_while_the_database_is_down_replies_go_on_and_readers_wait(cluster):
    holder, other = cluster.nodes
    with holding(holder):
        id, had = begin(holder)
        reader = follow(other, id)
        first = next(reader)
        cluster.postgres.stop()
    try:
        eventually(lambda: not holder.busy_slots)
        assert say(holder)["store"] is False
        for fields in ({"store": True}, {"background": True}, {"previous_response_id": id}):
            assert holder.post(RESPONSES, input="Hi", **fields).status == 503
    finally:
        cluster.postgres.start()
    events = [first, *reader]
    eventually(lambda: say(holder)["store"])
    assert (deltas(events), events) == (TEXT, assert_continues(holder, id, had))


def test_a_response_that_cannot_go_on_fails_with_its_cause_or_waits_for_a_node_that_can(cluster):
    """The holder is killed, and each row is changed to what another cluster would have left."""
    holder, other = cluster.nodes
    changes = {
        "weights": "UPDATE background SET fingerprint = 'x' || fingerprint WHERE id = %s",
        "template": "UPDATE background SET fingerprint = fingerprint || 'x' WHERE id = %s",
        "died 4 times": "UPDATE background SET n_crashes = 3 WHERE id = %s",
        "model": "UPDATE background SET model = 'another' WHERE id = %s",
    }
    with held_together(holder, dict.fromkeys(changes, saying(TEXT * 2))) as opened:
        read = {cause: read_until(stream, deltas) for cause, stream in opened.items()}
        holder.process.kill()
        holder.wait()
    begun = {cause: (had[0]["response"]["id"], had) for cause, had in read.items()}
    for cause, change in changes.items():
        cluster.sql(change, begun[cause][0])
    for cause in ("weights", "template", "died 4 times"):
        events = assert_continues(other, *begun[cause])
        failed = events[-1]["response"]
        assert cause in failed["error"]["message"]
        assert text_of(failed) == deltas(events)

    id, had = begun["model"]
    assert other.get(f"{RESPONSES}/{id}").ok["status"] == "in_progress"
    cluster.sql("UPDATE objects SET created_at = created_at - 90000 WHERE id = %s", id)
    assert "no server has" in assert_continues(other, id, had)[-1]["response"]["error"]["message"]
