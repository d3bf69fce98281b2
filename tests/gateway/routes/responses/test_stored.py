"""Stored responses, conversations and compaction, on SQLite and on PostgreSQL."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
from openresponses_types import types

from tests.gateway.routes.responses.checks import (
    NO_THOUGHT,
    RESPONSES,
    assert_same_prompt,
    deltas,
    is_in_files,
    say,
    text_of,
    valid,
    valid_events,
)
from tests.gateway.routes.test_responses_sdk import WEATHER
from tests.gateway.routes.thinker import TERSE, THOUGHTFUL, saying
from tests.server import Server, eventually, user

CONVERSATIONS = "/v1/conversations"
CALLING = TERSE | NO_THOUGHT | {"tools": [WEATHER], "tool_choice": "required"}
SYSTEM = {"role": "developer", "content": "Be brief."}


@pytest.fixture
def sdk(ann):
    with openai.OpenAI(base_url=f"{ann.url}/v1", api_key="secret-ann", max_retries=0) as client:
        yield client


def texts_in(listed):
    return [item.content[0].text for item in listed]


@pytest.mark.parametrize(
    "fields",
    [
        THOUGHTFUL,
        CALLING,
        saying("Cut short") | {"max_output_tokens": 2, "reasoning": {"summary": "auto"}},
        CALLING | {"tool_choice": {"type": "allowed_tools", "tools": [WEATHER]}, "n_predict": 2},
        {"tools": [{"name": "bare"}], "text": {"verbosity": "low"}, "max_output_tokens": 2},
    ],
)
def test_replies_and_events_fit_the_open_responses_schema(on_sqlite, fields):
    valid(on_sqlite.post(RESPONSES, input="Hi", **fields).ok)
    valid_events(on_sqlite.post(RESPONSES, input="Hi", stream=True, **fields).events)


def test_a_reply_echoes_its_request(on_sqlite):
    fields = {
        "instructions": "Be brief.",
        "truncation": "auto",
        "presence_penalty": 0.5,
        "frequency_penalty": 0.25,
        "max_tool_calls": 3,
        "safety_identifier": "someone",
        "prompt_cache_key": "thread",
        "metadata": {"for": "lunch"},
    }
    assert say(on_sqlite, **fields).items() >= fields.items()
    huge = on_sqlite.post(RESPONSES, input="Hi", max_tool_calls="9" * 30)
    assert huge.error(400)["param"] == "max_tool_calls"
    format = {"type": "json_schema", "name": "n", "schema": {"type": "boolean"}}
    reply = on_sqlite.post(RESPONSES, input="Hi", text={"format": format}, max_output_tokens=1).ok
    assert reply["text"]["format"] == format | {"description": None, "strict": False}


@pytest.mark.parametrize(("headers", "n_copies"), [({}, 2), ({"originator": "codex_cli_rs"}, 1)])
def test_reasoning_streams_once_as_a_summary(on_sqlite, headers, n_copies):
    body = json.dumps({"input": "Hi", "stream": True} | THOUGHTFUL)
    events = on_sqlite.send("POST", RESPONSES, body, on_sqlite.headers | headers).events
    assert deltas(events, "reasoning_summary_text") == "Pears, maybe."
    assert "".join(event.get("delta", "") for event in events) == "Pears, maybe.A pear."
    assert json.dumps(events[-1]["response"]["output"]).count("Pears, maybe.") == n_copies


def test_a_response_is_stored_when_its_client_sees_it_complete(ann):
    with closing(ann.open(RESPONSES, input="Hi\0", stream=True, **THOUGHTFUL)) as stream:
        response = next(e for e in stream if e["type"] == "response.completed")["response"]
        assert ann.get(f"{RESPONSES}/{response['id']}").ok == response
    assert response["store"]


def test_a_chain_has_earlier_input_and_output_but_not_instructions(ann):
    first = ann.post(RESPONSES, input="Hi", instructions="Only once.", **CALLING).ok
    [call] = first["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"}
    second = say(ann, "Wet.", input=[result], previous_response_id=first["id"])
    asked = {"input": "And?", "previous_response_id": second["id"]}
    third = say(ann, **asked)
    assert_same_prompt(ann, third, [user("Hi"), call, result, *second["output"], user("And?")])
    counted = ann.post(f"{RESPONSES}/input_tokens", **asked, **NO_THOUGHT).ok
    assert counted["input_tokens"] == third["usage"]["input_tokens"]
    assert third["previous_response_id"] == second["id"]

    stray = ann.post(
        RESPONSES, input=[result | {"call_id": "other"}], previous_response_id=first["id"]
    )
    assert stray.error(400)["param"] == "input[0].call_id"


@pytest.mark.parametrize("form", [{"type": "item_reference"}, {}])
def test_an_item_reference_stands_for_its_item(ann, form):
    output = ann.post(RESPONSES, input="Hi", **THOUGHTFUL).ok["output"]
    references = [form | {"id": item["id"]} for item in output]
    second = say(ann, input=[user("Hi"), *references, user("Go on.")])
    assert_same_prompt(ann, second, [user("Hi"), *output, user("Go on.")])
    assert ann.get(f"{RESPONSES}/{second['id']}/input_items").ok["data"][1] == output[1]


def test_a_large_history_is_read_whole(ann):
    padded = user("Hi") | {"padding": "x" * 2**20}
    second = say(ann, input="And?", previous_response_id=say(ann, input=[padded])["id"])
    assert_same_prompt(ann, second, [user("Hi"), *say(ann)["output"], user("And?")])


def test_references_cannot_make_a_request_larger_than_a_body(ann):
    say(ann, input=[user("Hi") | {"id": "large", "padding": "x" * 2**20}])
    assert "64 MiB" in ann.post(RESPONSES, input=[{"id": "large"}] * 65).error(400)["message"]


def test_input_items_are_listed_in_pages_whatever_ids_they_came_with(ann, sdk):
    given = [user(f"{n}") | {"id": id} for n, id in enumerate(["a", "a", "\0", None, "b"])]
    id = say(ann, input=given)["id"]
    assert texts_in(sdk.responses.input_items.list(id, limit=2)) == list("43210")
    assert texts_in(sdk.responses.input_items.list(id, limit=2, order="asc")) == list("01234")
    for item in ann.get(f"{RESPONSES}/{id}/input_items").ok["data"]:
        types.Message.model_validate(item)
    assert ann.get(f"{RESPONSES}/{id}/input_items?limit=0").error(400)["param"] == "limit"
    assert ann.get(f"{RESPONSES}/{id}/input_items?after=z").error(404)["param"] == "after"


def test_all_is_missing_for_another_key_as_for_a_wrong_id(ann, bob):
    conversation = ann.post(CONVERSATIONS).ok["id"]
    response = say(ann, conversation=conversation)
    known = response["id"], conversation, response["output"][0]["id"]
    for client, (id, talk, item) in [(bob, known), (ann, ["a%00b"] * 3)]:
        replies = [
            *(client.get(f"{RESPONSES}/{id}{end}") for end in ("", "/input_items", "?stream=true")),
            *(client.get(f"{CONVERSATIONS}/{talk}{e}") for e in ("", "/items", f"/items/{item}")),
            client.post(f"{RESPONSES}/{id}/cancel"),
            client.post(f"{CONVERSATIONS}/{talk}", metadata={}),
            client.post(f"{CONVERSATIONS}/{talk}/items", items=[user("Hi")]),
            client.post(CONVERSATIONS, items=[{"id": item}]),
            client.post(RESPONSES, input="Hi", previous_response_id=id.replace("%00", "\0")),
            client.post(RESPONSES, input="Hi", conversation=talk.replace("%00", "\0")),
            client.post(RESPONSES, input=[{"id": item.replace("%00", "\0")}]),
            client.send("DELETE", f"{RESPONSES}/{id}"),
            client.send("DELETE", f"{CONVERSATIONS}/{talk}/items/{item}"),
            client.send("DELETE", f"{CONVERSATIONS}/{talk}"),
        ]
        assert [reply.status for reply in replies] == [404] * len(replies)
    assert len(ann.get(f"{CONVERSATIONS}/{conversation}/items").ok["data"]) == 2
    assert ann.get(f"{RESPONSES}/{response['id']}").ok == response


def test_a_chain_with_a_deleted_response_is_refused_and_not_shortened(ann, sdk):
    first = say(ann)
    second = say(ann, previous_response_id=first["id"])
    sdk.responses.delete(first["id"])
    for response in (first, second):
        error = ann.post(RESPONSES, input="Hi", previous_response_id=response["id"]).error(404)
        assert error["code"] == "previous_response_not_found"


def test_what_is_deleted_or_not_stored_is_in_no_file(on_sqlite, store_folder):
    conversation = on_sqlite.post(CONVERSATIONS).ok["id"]
    unstored = say(on_sqlite, "Hush.", input="Whisper", store=False, conversation=conversation)
    assert (unstored["store"], on_sqlite.get(f"{RESPONSES}/{unstored['id']}").status) == (
        False,
        404,
    )
    stored = say(on_sqlite, "Aloud.", input="Shout")
    added = on_sqlite.post(f"{CONVERSATIONS}/{conversation}/items", items=[user("Mutter")]).ok
    words = "Hush.", "Whisper", "Aloud.", "Shout", "Mutter"
    assert [word for word in words if is_in_files(store_folder, word)] == list(words[2:])
    assert on_sqlite.send("DELETE", f"{RESPONSES}/{stored['id']}").ok["deleted"]
    assert on_sqlite.send("DELETE", f"{CONVERSATIONS}/{conversation}/items/{added['last_id']}").ok
    assert not any(is_in_files(store_folder, word) for word in words)


def test_a_conversation_precedes_the_input_and_grows_by_each_response(ann, sdk):
    id = sdk.conversations.create(items=[user("One")], metadata={"a": "b"}).id
    [wrong] = sdk.conversations.items.create(id, items=[user("Wrong")]).data
    assert sdk.conversations.items.retrieve(wrong.id, conversation_id=id) == wrong
    assert sdk.conversations.items.delete(wrong.id, conversation_id=id).metadata == {"a": "b"}
    assert sdk.conversations.update(id, metadata={"c": "d"}).metadata == {"c": "d"}
    first = say(ann, "Three", input="Two", conversation=id)
    second = say(ann, "Five", input="Four", conversation={"id": id})
    history = [user("One"), user("Two"), *first["output"]]
    assert_same_prompt(ann, second, [*history, user("Four")])
    listed = sdk.conversations.items.list(id, order="asc", limit=2)
    assert texts_in(listed) == ["One", "Two", "Three", "Four", "Five"]

    branch = say(ann, input="Or else", previous_response_id=first["id"])
    assert_same_prompt(ann, branch, [*history, user("Or else")])
    assert sdk.conversations.delete(id).deleted
    assert ann.post(RESPONSES, input="Hi", previous_response_id=first["id"]).status == 404


def test_items_that_are_added_at_once_are_all_kept(ann, sdk):
    id = ann.send("POST", CONVERSATIONS).ok["id"]
    with ThreadPoolExecutor(8) as threads:
        for reply in threads.map(
            lambda n: ann.post(f"{CONVERSATIONS}/{id}/items", items=[user(f"{n}")] * 2), range(8)
        ):
            assert reply.status == 200
    texts = texts_in(sdk.conversations.items.list(id))
    assert (texts[::2], sorted(texts[::2])) == (texts[1::2], list("01234567"))


def test_large_items_are_referenced_and_listed_one_a_page(ann):
    large = user("Hi") | {"id": "heavy", "padding": "x" * 2**20}
    ann.post(CONVERSATIONS, items=[large])
    id = ann.post(CONVERSATIONS, items=[{"id": "heavy"}] * 2).ok["id"]
    page = ann.get(f"{CONVERSATIONS}/{id}/items").ok
    assert [item["padding"] for item in page["data"]] == [large["padding"]]
    assert page["has_more"]


def test_a_conversation_refuses_an_item_that_no_response_could_read(on_sqlite):
    reply = on_sqlite.post(CONVERSATIONS, items=[user("Hi"), {"type": "hologram"}])
    assert reply.error(400)["param"] == "items[1]"


def test_a_reply_does_not_wait_long_for_a_store_that_it_did_not_ask_for(on_sqlite, store_folder):
    say(on_sqlite)
    with closing(sqlite3.connect(store_folder / "store.sqlite")) as other:
        other.execute("BEGIN IMMEDIATE")
        late = say(on_sqlite, "Too late.")
    assert (text_of(late), late["store"]) == ("Too late.", False)
    assert eventually(lambda: say(on_sqlite)["store"])
    assert eventually(lambda: on_sqlite.get(f"{RESPONSES}/{late['id']}").status == 404)


def test_with_no_store_only_what_needs_it_is_refused(tiny_path):
    with Server("-m", tiny_path, "-c", 256, "--store", "off") as server:
        assert say(server)["store"] is False
        needs = {"store": True}, {"background": True}, {"previous_response_id": "resp_1"}
        for fields in (*needs, {"conversation": "conv_1"}, {"input": [{"id": "msg_1"}]}):
            reply = server.post(RESPONSES, **{"input": "Hi"} | fields)
            assert "--store off" in reply.error(501)["message"]


def test_a_compaction_replaces_a_history_on_any_server(on_sqlite, on_postgresql):
    last = say(on_sqlite, input=[SYSTEM, user("x" * 1100), user("The word is slate.")])
    fields = {"previous_response_id": last["id"]} | saying("The word: slate 🪨")
    compaction = on_sqlite.post(f"{RESPONSES}/compact", model="any", **fields).ok
    types.CompactResource.model_validate(compaction)
    assert [item["type"] for item in compaction["output"]] == ["message", "message", "compaction"]
    after = say(on_postgresql, input=[*compaction["output"], user("Which?")])
    summary = user("This is a summary of the conversation so far:\n\nThe word: slate 🪨")
    kept = [SYSTEM, user("The word is slate.")]
    assert_same_prompt(on_postgresql, after, [*kept, summary, user("Which?")])
    assert on_sqlite.post(f"{RESPONSES}/compact", **fields).error(400)["param"] == "model"


def test_a_history_that_leaves_no_room_for_its_summary_is_cut_only_on_request(on_sqlite):
    fields = {"model": "any", "input": "x" * 1600} | saying("y" * 400)
    error = on_sqlite.post(f"{RESPONSES}/compact", **fields).error(400)
    assert error["code"] == "context_length_exceeded"
    assert on_sqlite.post(f"{RESPONSES}/compact", truncation="auto", **fields).ok["output"]
