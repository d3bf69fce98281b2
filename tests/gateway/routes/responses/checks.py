"""What the tests of Responses share: the published schema, and a client for each key."""

import copy
import json
from functools import reduce
from operator import or_

from openresponses_types import types
from pydantic import TypeAdapter

from tests.gateway.routes.thinker import saying

RESPONSES = "/v1/responses"
NO_THOUGHT = {"reasoning": {"effort": "none"}}
_EVENTS = TypeAdapter(
    reduce(or_, [kind for name, kind in vars(types).items() if name.endswith("StreamingEvent")])
)


def valid(response):
    types.ResponseResource.model_validate(response)
    return response


def valid_events(events):
    """All events of one response, which are numbered without a gap."""
    for event in events:
        _EVENTS.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def using(server, name):
    client = copy.copy(server)
    client.headers = {"Authorization": f"Bearer secret-{name}"}
    return client


def key_table(name, fields=""):
    return f'[[keys]]\nname = "{name}"\nkey = "secret-{name}"\n{fields}\n'


def say(client, text="Yes.", **fields):
    """A response with this text."""
    return client.post(RESPONSES, **{"input": "Hi"} | NO_THOUGHT | saying(text) | fields).ok


def deltas(events, kind="output_text"):
    return "".join(e["delta"] for e in events if e["type"] == f"response.{kind}.delta")


def text_of(response):
    return "".join(part["text"] for part in response["output"][-1]["content"])


def follow(client, id, after=None):
    query = "" if after is None else f"&starting_after={after}"
    return client.begin("GET", f"{RESPONSES}/{id}?stream=true{query}")


def read_until(stream, condition):
    events = []
    while not condition(events):
        events.append(next(stream))
    return events


def assert_continues(client, id, had):
    """The rest of a response's events follow those that a reader had. Return them all."""
    events = valid_events(had + follow(client, id, len(had) - 1).reply().events)
    assert events == follow(client, id).reply().events
    assert events[-1]["response"] == client.get(f"{RESPONSES}/{id}").ok
    return events


def assert_same_prompt(client, response, items):
    """A slot's cache tells whether these items give the very prompt that the response had."""
    size = response["usage"]["input_tokens"]
    usage = say(client, input=items, store=False)["usage"]
    assert usage["input_tokens"] == size
    assert usage["input_tokens_details"]["cached_tokens"] >= size - 1


def is_in_files(folder, text):
    return any(json.dumps(text)[1:-1].encode() in path.read_bytes() for path in folder.iterdir())
