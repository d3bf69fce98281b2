"""Batches on two nodes that share a PostgreSQL, behind HAProxy."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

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
    repeated,
    start_batch,
    texts,
)
from tests.deploy.programs import wait_for_port
from tests.deploy.test_proxies import Proxy, haproxy
from tests.postgres import Postgres
from tests.server import PATIENCE, Server, eventually

OPTIONS = {"api_key": "none", "timeout": PATIENCE, "max_retries": 8}


@pytest.fixture(scope="module")
def database():
    """A server of its own, since a test stops it."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def nodes(tiny_path, database):
    flags = "-m", tiny_path, "-c", 2048, "-np", 4, "--store", database.new_database()
    with ExitStack() as started, ThreadPoolExecutor() as threads:
        yield list(threads.map(lambda _: started.enter_context(Server(*flags)), range(2)))


@pytest.fixture(scope="module")
def url(nodes, tmp_path_factory):
    with Proxy(haproxy, tmp_path_factory.mktemp("proxy"), nodes) as proxy:
        wait_for_port(proxy, proxy.port)
        yield f"http://127.0.0.1:{proxy.port}"


def count_answered(node):
    return node.metric("slotpool_requests_total", route="/v1/chat/completions", outcome="ok")


def test_a_message_batchs_results_are_fetched_through_the_proxy(url):
    client = anthropic.Anthropic(base_url=url, **OPTIONS)
    requests = [{"custom_id": "a", "params": body_saying("A pear.")}]
    batch = ended_message_batch(client, client.messages.batches.create(requests=requests))
    [line] = client.messages.batches.results(batch.id)
    assert line.result.message.content[0].text == "A pear."


def test_each_line_is_answered_once_though_the_database_stops_and_a_node_is_killed(
    url, nodes, database
):
    client = openai.OpenAI(base_url=f"{url}/v1", **OPTIONS)
    batch = start_batch(client, jsonl(map(body_repeating, range(1000))))
    left, right = nodes
    eventually(lambda: min(map(count_answered, nodes)) >= 30)

    database.stop()
    assert left.get(f"/v1/batches/{batch.id}").status == 503
    assert left.get("/v1/messages/batches").error(503)["type"] == "overloaded_error"
    assert left.chat().ok
    database.start()

    before = count_answered(left)
    eventually(lambda: count_answered(left) >= before + 30)
    left.process.kill()
    batch = poll(lambda: client.batches.retrieve(batch.id), bool)
    assert batch.status == "in_progress"
    batch = ended(client, batch)
    counts = batch.request_counts
    assert (batch.status, counts.completed, counts.failed) == ("completed", 1000, 0)
    assert texts(client, batch) == [(str(n), repeated(n)) for n in range(1000)]
    assert count_answered(right) < 1000  # what the dead node had stored was not run again
    assert "Traceback" not in right.log
