"""Background responses on a server that stays up."""

import sqlite3
from contextlib import closing

import openai
import pytest

from tests.dying.faults import TEXT
from tests.gateway.routes.responses.checks import (
    NO_THOUGHT,
    RESPONSES,
    assert_continues,
    assert_same_prompt,
    deltas,
    follow,
    read_until,
    say,
    text_of,
    using,
    valid,
)
from tests.gateway.routes.thinker import saying
from tests.server import eventually, user

ASKED = {"input": "Hi", "background": True} | NO_THOUGHT | saying(TEXT)


def holding(client):
    """Stops the worker in the middle of TEXT."""
    n_prompt = client.post(f"{RESPONSES}/input_tokens", **ASKED).ok["input_tokens"]
    return client.fault("hold-at", n_prompt + 30)


def begin(client, **fields):
    """Start a background stream, and leave it after its first text."""
    with closing(client.open(RESPONSES, stream=True, **ASKED | fields)) as stream:
        had = read_until(stream, deltas)
    return had[0]["response"]["id"], had


def test_a_stream_outlives_its_connection_and_resumes_after_any_event(ann):
    with holding(ann):
        id, had = begin(ann)
        assert valid(ann.get(f"{RESPONSES}/{id}").ok)["status"] == "in_progress"
        early = ann.post(RESPONSES, input="Hi", previous_response_id=id)
        assert "still in_progress" in early.error(400)["message"]
        ahead = follow(ann, id, len(had) + 1)
    events = assert_continues(ann, id, had)
    assert [event["type"] for event in events[:3]] == [
        f"response.{kind}" for kind in ("created", "queued", "in_progress")
    ]
    assert deltas(events) == text_of(events[-1]["response"]) == TEXT
    assert ahead.reply().events == events[len(had) + 2 :]
    for after in range(len(events) + 1):
        assert follow(ann, id, after).reply().events == events[after + 1 :]


def test_its_events_count_towards_the_stores_size_once_it_may_be_evicted(on_sqlite, store_folder):
    def size_and_pin():
        with closing(sqlite3.connect(store_folder / "store.sqlite")) as database:
            query = "SELECT n_bytes, is_pinned FROM objects WHERE id = ?"
            return database.execute(query, [id]).fetchone()

    with holding(on_sqlite):
        id, _ = begin(on_sqlite)
        assert size_and_pin()[1]
    events = follow(on_sqlite, id).reply().raw
    n_bytes, is_pinned = size_and_pin()
    assert n_bytes > len(events) and not is_pinned


def test_the_sdk_polls_a_response_which_then_extends_its_conversation(ann):
    with openai.OpenAI(base_url=f"{ann.url}/v1", api_key="secret-ann") as sdk:
        talk = sdk.conversations.create(items=[user("First")]).id
        queued = sdk.responses.create(model="any", conversation=talk, extra_body=ASKED)
        assert (queued.status, queued.background) == ("queued", True)
        eventually(lambda: sdk.responses.retrieve(queued.id).status == "completed")
        assert sdk.responses.cancel(queued.id).output_text == TEXT
        with sdk.responses.stream(response_id=queued.id, starting_after=2) as stream:
            assert stream.get_final_response().output_text == TEXT
    said = {"role": "assistant", "content": TEXT}
    after = say(ann, input="And?", conversation=talk)
    assert_same_prompt(ann, after, [user("First"), user("Hi"), said, user("And?")])


def test_cancelling_frees_the_slot_and_keeps_what_readers_were_sent(ann):
    with holding(ann):
        id, had = begin(ann)
        reader = follow(ann, id)
        cancelled = valid(ann.post(f"{RESPONSES}/{id}/cancel").ok)
        events = reader.reply().events
    assert events == assert_continues(ann, id, had)
    assert (cancelled["status"], cancelled["output"][0]["status"]) == ("cancelled", "incomplete")
    assert text_of(cancelled) == deltas(events) != TEXT
    assert ann.post(f"{RESPONSES}/{id}/cancel").ok == cancelled
    eventually(lambda: not ann.busy_slots)


def test_deleting_stops_a_response_and_tells_its_reader(ann):
    with holding(ann):
        id, _ = begin(ann)
        reader = follow(ann, id)
        next(reader)
        assert ann.send("DELETE", f"{RESPONSES}/{id}").ok["deleted"]
        *_, last = reader
    assert (last["type"], last["error"]["type"]) == ("error", "not_found_error")
    eventually(lambda: not ann.busy_slots)


def test_a_response_that_breaks_its_schema_fails_after_its_text(ann):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    id, had = begin(ann, guided_json=schema | {"uniqueItems": True}, grammar="")
    *events, error, failed = assert_continues(ann, id, had)
    assert (error["type"], failed["response"]["status"]) == ("error", "failed")
    assert "".join(deltas(events).split()) == "[1,1]"


@pytest.mark.parametrize(
    ("fields", "param"), [({"input": "x" * 5000}, "input"), ({"grammar": "root ::= ("}, "grammar")]
)
def test_a_fault_in_the_request_is_an_http_status(on_sqlite, fields, param):
    assert on_sqlite.post(RESPONSES, **ASKED | fields).error(400)["param"] == param


def test_another_response_cannot_be_cancelled_or_streamed_again(ann):
    id = say(ann)["id"]
    for reply in (ann.post(f"{RESPONSES}/{id}/cancel"), follow(ann, id).reply()):
        assert "background: true" in reply.error(400)["message"]


def test_a_client_that_did_not_ask_for_it_cancels_by_leaving(on_sqlite):
    before = on_sqlite.metric("slotpool_requests_total", outcome="cancelled")
    with holding(on_sqlite):
        id, _ = begin(on_sqlite, background=False)
        eventually(
            lambda: on_sqlite.metric("slotpool_requests_total", outcome="cancelled") > before
        )
    eventually(lambda: not on_sqlite.busy_slots)
    assert on_sqlite.get(f"{RESPONSES}/{id}").status == 404


def test_it_counts_against_its_keys_limits_and_usage_once(on_sqlite):
    serial = using(on_sqlite, "serial")
    with holding(serial):
        id, had = begin(serial)
        assert serial.post(RESPONSES, **ASKED).status == 429
        assert serial.get(f"{RESPONSES}/{id}").status == 200
    usage = assert_continues(serial, id, had)[-1]["response"]["usage"]

    def generated():
        return sum(row["generated_tokens"] for row in serial.get("/usage").ok["data"])

    assert eventually(generated) == usage["output_tokens"]
    assert eventually(lambda: serial.post(RESPONSES, input="Hi", n_predict=0).status == 200)
