"""Stored and background responses of a server that is stopped, or killed while it writes.

STORE_KILLS in the environment sets how often it is killed on each database.
"""

import http.client
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sqlalchemy import delete

from gateway.store import nodes
from gateway.store.engine import open_engine
from tests.dying.faults import TEXT, FaultyServer
from tests.gateway.routes.responses.checks import (
    RESPONSES,
    assert_continues,
    deltas,
    follow,
    say,
)
from tests.gateway.routes.responses.test_background import ASKED, begin, holding
from tests.gateway.routes.thinker import saying
from tests.projectors import picture, seeing_model
from tests.server import eventually, user

N_KILLS = int(os.environ.get("STORE_KILLS", "1"))
LONG = TEXT * 6
_CUT_OFF = OSError, http.client.HTTPException, ValueError


def test_a_response_goes_on_after_a_restart_with_other_defaults_and_counts_once(
    tiny_path, tmp_path
):
    flags = "-m", tiny_path, "-c", 512, "--store", tmp_path / "store.sqlite"
    with FaultyServer(*flags) as server:
        with holding(server):
            id, had = begin(server)
            server.process.terminate()
            eventually(lambda: "draining" in server.log)
            eventually(lambda: not _is_listening(server))
        assert server.wait() == 0
    with FaultyServer(*flags, "--n-predict", 3) as server:
        events = assert_continues(server, id, had)
        assert "taking over" in server.log

        def generated():
            return sum(row["generated_tokens"] for row in server.get("/usage").ok["data"])

        n_tokens = events[-1]["response"]["usage"]["output_tokens"]
        assert (deltas(events), eventually(generated)) == (TEXT, n_tokens)


def test_a_response_goes_on_with_its_image_but_not_with_another_at_that_url(tmp_path):
    file = tmp_path / "image.png"
    file.write_bytes(picture(1))
    fields = {"input": [user([{"type": "input_image", "image_url": "file://image.png"}])]}
    model, projector = seeing_model(tmp_path, "tiles")
    flags = "-m", model, "-mm", projector, "-c", 2048, "--media-path", tmp_path
    flags += "--store", tmp_path / "store.sqlite"
    with FaultyServer(*flags) as server:
        n_prompt = server.post(f"{RESPONSES}/input_tokens", **ASKED | fields).ok["input_tokens"]
        with server.fault("hold-at", n_prompt + 30):
            id, had = begin(server, **fields)
            server.process.terminate()
            eventually(lambda: not _is_listening(server) and "draining" in server.log)
    file.write_bytes(picture(2))
    with FaultyServer(*flags) as server:
        eventually(lambda: "will be tried again (status 409)" in server.log)
        file.write_bytes(picture(1))
        assert deltas(assert_continues(server, id, had)) == TEXT
        assert "Traceback" not in server.log


def _is_listening(server):
    with suppress(*_CUT_OFF):
        return bool(server.get("/health"))
    return False


def _read_until_cut_off(stream, events):
    with suppress(*_CUT_OFF):
        for event in stream:
            events.append(event)
    stream.close()


def _extend_until_cut_off(server, conversation, answered):
    with suppress(*_CUT_OFF):
        while len(answered) < 49:  # so that their items fit one page
            answered.append(say(server, conversation=conversation))


def _write_until_killed(server, streams, answered, seconds):
    """Resume the unfinished streams, begin others, and kill the server once all are writing."""
    conversation = server.post("/v1/conversations").ok["id"]
    answered[conversation] = []
    running = [
        (follow(server, events[0]["response"]["id"], len(events) - 1), events)
        for events in streams
        if events[-1]["type"] != "response.completed"
    ]
    while len(running) < 5:
        streams.append([])
        running.append((server.open(RESPONSES, stream=True, **ASKED | saying(LONG)), streams[-1]))
    before = [(events, deltas(events)) for _, events in running]
    with ThreadPoolExecutor(8) as threads:
        try:
            work = [threads.submit(_read_until_cut_off, *each) for each in running]
            eventually(
                lambda: all(
                    deltas(events) != text or (events and "timings" in events[-1])
                    for events, text in before
                )
            )
            work.append(
                threads.submit(_extend_until_cut_off, server, conversation, answered[conversation])
            )
            eventually(lambda: answered[conversation] or work[-1].done())
            time.sleep(seconds)
        finally:
            server.process.kill()
    for each in work:
        each.result()


def test_kills_during_writes_lose_and_repeat_nothing(tiny_path, store_location):
    flags = "-m", tiny_path, "-c", 16384, "-np", 8, "--store", store_location
    moments = random.Random(0)
    streams, answered = [], {}
    for _ in range(N_KILLS):
        with FaultyServer(*flags, faults={"seconds-a-token": 0.001}) as server:
            _write_until_killed(server, streams, answered, moments.uniform(0, 0.3))
        engine = open_engine(store_location)
        with engine.begin() as connection:  # in place of waiting for the lease to end
            connection.execute(delete(nodes.nodes))
        engine.dispose()

    with FaultyServer(*flags) as server:
        for had in streams:
            assert deltas(assert_continues(server, had[0]["response"]["id"], had)) == LONG
        for conversation, replies in answered.items():
            for response in replies:
                assert server.get(f"{RESPONSES}/{response['id']}").ok == response
            items = server.get(f"/v1/conversations/{conversation}/items?order=asc&limit=100").ok
            outputs = [response["output"][0] for response in replies]
            assert items["data"][1::2][: len(replies)] == outputs
            assert len(items["data"]) - 2 * len(replies) in (0, 2)  # the last may be unconfirmed
    print(f"{N_KILLS} kills, {len(streams)} streams, {sum(map(len, answered.values()))} replies")
