"""A server is killed again and again while it writes files, batches and results.

SLOTPOOL_TEST_KILLS sets how often.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import openai

from tests.batches import CHAT, body_repeating, ended, jsonl, repeated, texts
from tests.gateway.routes.thinker import openai_client
from tests.server import Server, eventually

N_KILLS = int(os.environ.get("SLOTPOOL_TEST_KILLS", "1"))
N_LINES = 30
CONTENT = jsonl(body_repeating(n, padding="x" * 30_000) for n in range(N_LINES))  # of four parts


def submit_until_killed(client, accepted):
    """Upload files without a pause, and keep two batches under way."""
    running = []
    with suppress(openai.APIConnectionError):
        while True:
            file = client.files.create(file=("in.jsonl", CONTENT), purpose="batch")
            running = [id for id in running if client.batches.retrieve(id).status != "completed"]
            if len(running) == 2:
                client.files.delete(file.id)
                continue
            options = {"endpoint": CHAT, "completion_window": "24h"}
            running.append(client.batches.create(input_file_id=file.id, **options).id)
            accepted |= {file.id, running[-1]}


def test_all_that_was_accepted_is_whole_and_each_line_is_answered_once(tiny_path, store_location):
    flags = "-m", tiny_path, "-c", 2048, "-np", 4, "--store", store_location
    rng, accepted = Random(0), set()
    for _ in range(N_KILLS):
        with Server(*flags) as server, ThreadPoolExecutor() as threads:
            submitting = threads.submit(submit_until_killed, openai_client(server), accepted)
            try:
                eventually(lambda: server.metric("slotpool_requests_total", route=CHAT) > 10)
                time.sleep(rng.uniform(0, 0.3))
            finally:
                server.process.kill()
            submitting.result()
            assert "Traceback" not in server.log

    with Server(*flags) as server:
        client = openai_client(server)
        batches = [ended(client, batch) for batch in client.batches.list()]
        inputs = list(client.files.list(purpose="batch"))
        assert accepted
        assert accepted <= {each.id for each in [*batches, *inputs]}
        assert all(client.files.content(file.id).content == CONTENT for file in inputs)
        for batch in batches:
            assert (batch.request_counts.completed, batch.error_file_id) == (N_LINES, None)
            assert texts(client, batch) == [(str(n), repeated(n)) for n in range(N_LINES)]
        print(f"{N_KILLS} kills, {len(batches)} batches, {len(inputs)} files")
