"""For any output and any split of it, a dialect's stream folds to its unstreamed reply."""

import json
import re
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import orjson
import pydantic_core
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.chat.chat import Chat
from gateway.chat.conversation import Conversation, Message, Tool
from gateway.chat.parser import Parser
from gateway.generation.choices import Choice
from gateway.http.errors import ApiError
from gateway.pool.request import JobOutput, Request
from gateway.pool.shares import Share
from gateway.routes.anthropic.reply import MessageRenderer
from gateway.routes.anthropic.request import MessagesBody
from gateway.routes.llamacpp.completion import NativeBody, NativeRenderer
from gateway.routes.openai.chat import ChatRenderer
from gateway.routes.openai.completions import TextBody, TextRenderer
from gateway.routes.openai.messages import ChatBody
from gateway.routes.openai.responses.envelope import make_envelope
from gateway.routes.openai.responses.reply import ResponseRenderer
from gateway.routes.openai.responses.request import ResponsesBody
from gateway.routes.openai.responses.tools import ResponseTool, Toolbox
from protocol.model import VocabularyInfo
from protocol.params import Params
from protocol.results import Candidate, Final, Score, StopType
from protocol.tasks import Completion
from protocol.tokens import pack
from tests.gateway.routes.thinker import TEMPLATE
from tests.server import user

SERVED = SimpleNamespace(
    name="model", pool=SimpleNamespace(workers=SimpleNamespace(fingerprint="f" * 16))
)
USAGE = {"stream_options": {"include_usage": True}}
TOOLS = [ResponseTool(name="look"), ResponseTool(type="custom", name="patch")]
RANDOM = re.compile(rb'"(?:call|msg|resp|rs|fc|chatcmpl|cmpl)[-_][0-9a-f]{24,}"|(?<="created":)\d+')
CLOCK = re.compile(rb'(?<="created_at":)\d+|(?<="completed_at":)\d+')

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)
calls = st.builds(
    lambda name, value, ascii: (
        "<tool_call>\n%s\n</tool_call>"  # noqa: UP031
        % json.dumps({"name": name, "arguments": {"a": 1, "input": value}}, ensure_ascii=ascii)
    ),
    st.sampled_from(["look", "patch", "unknown"]),
    values,
    st.booleans(),
)
markup = st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", "\n", " ", "}"])


@st.composite
def outputs(draw):
    """A thought, text, calls and stray markup, which may be cut short anywhere."""
    thought = draw(st.text(max_size=6)) + draw(st.sampled_from(["</think>\n\n"] * 4 + [""]))
    text = thought + "".join(draw(st.lists(calls | markup | st.text(max_size=6), max_size=5)))
    text = text[: len(text) - draw(st.just(0) | st.integers(0, min(len(text), 40)))]
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=12)))
    chunks = draw(st.sampled_from([[text[a:b] for a, b in pairwise([0, *cuts, None])], list(text)]))
    return chunks, draw(st.sampled_from([StopType.EOS, StopType.WORD, StopType.LIMIT]))


@cache
def chat_parser():
    vocabulary = VocabularyInfo(256, 2, (), 0, 0, -1, "", "", False, False, False, None)
    tools = tuple(Tool(tool.name, parameters={"type": "object"}) for tool in TOOLS)
    return Chat(TEMPLATE, vocabulary).prepare(Conversation((Message("user", "Hi"),), tools)).parser


def play(renderer, parser, chunks, stop_type):
    """Each character is a token. Returns the stream, and the choice that it came from."""
    task = Completion(tokens=pack([1, 2, 3]), params=Params(), score_output=True)
    [job] = Request([task], Share(), 0.0, None, False).jobs
    job.cache.n_cached, job.result = 2, Final(0, stop_type, "END", False, 0.0)
    choice = Choice(job, parser())
    data = renderer.opening([choice])
    for chunk in chunks:
        tokens = pack([ord(character) for character in chunk])
        job.generated += tokens
        scores = [Score(Candidate(ord(c), c.encode(), -1.0), ()) for c in chunk]
        data += renderer.delta(choice, choice.add_output(JobOutput(job, tokens, chunk, scores)))
    data += renderer.delta(choice, choice.add_output(JobOutput(job, ended=True)))
    return data + renderer.closing([choice]), choice


def decoded(data):
    return json.loads(CLOCK.sub(b"0", RANDOM.sub(b"0", data)))


def events_in(stream):
    *frames, rest = stream.split(b"\n\n")
    assert rest == b""
    for frame in frames:
        *names, data = frame.split(b"\n")
        if data != b"data: [DONE]":
            event = decoded(data.removeprefix(b"data: "))
            assert names == ([b"event: " + event["type"].encode()] if "type" in event else [])
            yield event


def extend(whole, change):
    """Text and lists grow, objects merge, and null says nothing."""
    for key, value in change.items():
        if whole.get(key) is None:
            whole[key] = value
        elif isinstance(value, dict):
            extend(whole[key], value)
        elif isinstance(value, str | list):
            whole[key] += value


def fold_native(events):
    *partials, final = events
    assert final["stop"] and not any(partial["stop"] for partial in partials)
    for partial in partials:
        growing = ("content", "tokens", "completion_probabilities")
        extend(final, {key: partial[key] for key in growing if key in partial})
    return final


def fold_text(events):
    *chunks, last = events
    parts = [chunk["choices"][0] for chunk in chunks]
    assert [bool(part["finish_reason"]) for part in parts] == [False] * (len(parts) - 1) + [True]
    folded = {}
    for part in parts:
        extend(folded, part)
    return last | {"choices": [folded]}


def fold_chat(events):
    calls = {}
    for chunk in events[:-1]:
        for call in chunk["choices"][0]["delta"].pop("tool_calls", ()):
            assert call["index"] in calls or (call["index"] == len(calls) and "id" in call)
            extend(calls.setdefault(call.pop("index"), {}), call)
    reply = fold_text(events) | {"object": "chat.completion"}
    [choice] = reply["choices"]
    message = choice["message"] = choice.pop("delta")
    choice.setdefault("logprobs", {"content": []})
    if calls:
        message |= {"tool_calls": list(calls.values()), "content": message["content"] or None}
    return reply


def fold_messages(events):
    start, *middle, ending, stop = events
    assert (start["type"], stop["type"]) == ("message_start", "message_stop")
    message, block = start["message"], None
    for event in middle:
        assert event["index"] == len(message["content"])
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            extend(block, event["delta"] | {"type": None})
        else:
            if arguments := block.pop("partial_json", ""):
                block["input"] = pydantic_core.from_json(arguments, allow_partial=True)
            message["content"].append(block)
            block = None
    assert block is None
    return message | ending["delta"] | {"usage": ending["usage"]}


def fold_responses(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, _, *middle, last = events
    output = created["response"]["output"]
    for event in middle:
        kind = event["type"].removeprefix("response.")
        if kind == "output_item.added":
            output.append(event["item"])
        assert event["output_index"] == len(output) - 1
        item = output[-1]
        if kind == "content_part.added":
            item["content"].append(event["part"])
        elif kind == "reasoning_summary_part.added":
            item["summary"].append(event["part"])
        elif kind == "reasoning_summary_text.delta":
            item["summary"][event["summary_index"]]["text"] += event["delta"]
            item["content"] = [part | {"type": "reasoning_text"} for part in item["summary"]]
        elif kind == "output_text.delta":
            item["content"][event["content_index"]]["text"] += event["delta"]
        elif kind.endswith(".delta"):
            item["arguments" if "arguments" in item else "input"] += event["delta"]
        elif kind == "output_item.done":
            item["status"] = event["item"]["status"]
            assert item == event["item"]
    assert last["response"]["output"] == output
    return last["response"]


def messages_renderer(display):
    fields = {"messages": [user("Hi")], "stop_sequences": ["END"], "thinking": {"display": display}}
    return lambda: MessageRenderer(MessagesBody(**fields), "model")


def responses_renderer():
    return ResponseRenderer(make_envelope(ResponsesBody(), {}, Params(), "model"), Toolbox(TOOLS))


DIALECTS = {
    "native": (
        lambda: NativeRenderer(NativeBody(return_tokens=True), SERVED, [b"Hi"]),
        fold_native,
    ),
    "text": (lambda: TextRenderer(TextBody(prompt="Hi", **USAGE), SERVED, ["Hi"]), fold_text),
    "chat": (lambda: ChatRenderer(ChatBody(messages=[user("Hi")], **USAGE), SERVED), fold_chat),
    "responses": (responses_renderer, fold_responses),
    "messages": (messages_renderer("summarized"), fold_messages),
    "messages without thoughts": (messages_renderer("omitted"), fold_messages),
}


def assert_folds(chunks, stop_type):
    for name, (renderer, fold) in DIALECTS.items():
        parser = Parser if name in ("native", "text") else chat_parser()
        stream, _ = play(renderer(), parser, chunks, stop_type)
        _, unsplit = play(renderer(), parser, ["".join(chunks)], stop_type)
        whole = decoded(orjson.dumps(renderer().whole([unsplit])))
        assert fold(list(events_in(stream))) == whole, name


@settings(max_examples=120)
@given(outputs())
def test_a_stream_folds_to_the_unstreamed_reply_in_every_dialect(output):
    assert_folds(*output)


@pytest.mark.parametrize("name", ["look", "patch"])
def test_so_does_a_call_that_is_cut_short_anywhere(name):
    opening = f'Hm</think>So<tool_call>{{"name": "{name}", "arguments": '
    rest = '{"a": [-1.5e3, true], "input": "\\ud83c\\udf50\\n"}}</tool_call>'
    for length in range(len(rest)):
        assert_folds([opening, *rest[:length]], StopType.LIMIT)


@pytest.mark.parametrize(
    ("dialect", "kinds"), [("messages", ["error"]), ("responses", ["error", "response.failed"])]
)
def test_a_failure_ends_a_stream_with_the_dialects_own_events(dialect, kinds):
    renderer, _ = DIALECTS[dialect]
    events = list(events_in(renderer().failure(ApiError(503, "no worker"))))
    assert [event["type"] for event in events] == kinds
    assert {event.get("response", event)["error"]["message"] for event in events} == {"no worker"}
