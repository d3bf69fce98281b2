"""What clients put in a history, in each dialect, and what of it the model is given."""

import base64
import json

import pytest

from gateway.chat.conversation import Message, ToolCall
from gateway.http.body import validate
from gateway.http.errors import ApiError
from gateway.routes.anthropic import request as anthropic
from gateway.routes.openai.history import read_history
from gateway.routes.openai.messages import ChatBody
from gateway.routes.openai.responses import request as responses
from tests.server import user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
DIALECTS = [CHAT, MESSAGES, RESPONSES]
COUNTERS = [f"{CHAT}/input_tokens", f"{MESSAGES}/count_tokens", f"{RESPONSES}/input_tokens"]
NOTE = "[{} left out: this model reads only text]".format
PNG = "data:image/png;base64,iVBORw0KGgo="
PEARS = base64.b64encode("Pêars".encode()).decode()
PDF = base64.b64encode(b"%PDF-1.4 ...").decode()


def body(route, history):
    return {"input" if RESPONSES in route else "messages": list(history)}


def read(route, *history):
    if route == CHAT:
        return read_history(validate(ChatBody, body(route, history)).messages)
    module, model = (
        (anthropic, anthropic.MessagesBody)
        if route == MESSAGES
        else (responses, responses.ResponsesBody)
    )
    return module.read_history(validate(model, body(route, history)))


def assistant(content=None, **fields):
    return {"role": "assistant", "content": content, **fields}


def text(text):
    return {"type": "text", "text": text}


def with_result(route, content):
    """A call, and this as its result."""
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "f"}
        return [
            user("Hi"),
            call,
            {"type": "function_call_output", "call_id": "a", "output": content},
        ]
    result = (
        {"role": "tool", "tool_call_id": "a", "content": content}
        if route == CHAT
        else user([{"type": "tool_result", "tool_use_id": "a", "content": content}])
    )
    return [user("Hi"), assistant([{"type": "tool_use", "id": "a", "name": "f"}]), result]


KIND = Message("assistant", "Hello.", "Be kind.")


@pytest.mark.parametrize("route", DIALECTS)
@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": "Be kind.", "signature": "theirs"},
        {"type": "thinking", "thinking": [text("Be kind.")]},
        {"type": "thinking", "text": "Be kind."},
        {"type": "reasoning", "text": "Be kind."},
        {"type": "reasoning", "reasoning": "Be kind."},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Be kind."}]},
        {"type": "reasoning_content", "reasoning_content": {"text": "Be kind."}},
        {"type": "reasoning_text", "text": "Be kind."},
    ],
)
def test_a_thinking_part_is_reasoning_and_a_redacted_one_is_nothing(route, thought):
    parts = [{"type": "redacted_thinking", "data": "secret"}, thought, text("Hello.")]
    assert read(route, assistant(parts)) == (KIND,)


DETAILS = [
    {"type": "reasoning.summary", "summary": "Kindness."},
    {"type": "reasoning.text", "text": "Be "},
    {"type": "reasoning.text", "text": "kind."},
    {"type": "reasoning.encrypted", "data": "secret"},
]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Be kind.", "reasoning_content": ""},
        {"reasoning_text": "Be kind.", "thinking": True},
        {"thinking": "Be kind."},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Be kind."}]},
        {"reasoning_details": DETAILS},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "Be kind."}]},
        {"reasoning": "Be kind.", "reasoning_details": DETAILS},
        {"reasoning": "Be kind.", "content": [{"type": "thinking", "text": "Be kind."}, "Hello."]},
    ],
)
def test_a_thought_beside_the_content_counts_once_under_any_name(fields):
    assert read(CHAT, assistant("Hello.") | fields) == (KIND,)


def test_a_reasoning_item_gives_its_content_or_else_its_summary():
    item = {"type": "reasoning", "summary": [text("Be kind.")], "encrypted_content": "secret"}
    for each in (item, item | {"summary": [text("Kindness.")], "content": [text("Be kind.")]}):
        assert read(RESPONSES, each, assistant("Hello.")) == (KIND,)


@pytest.mark.parametrize("route", DIALECTS)
@pytest.mark.parametrize(
    ("part", "lines"),
    [
        ({"type": "refusal", "refusal": "No."}, ["No."]),
        ({"type": "tool_reference", "name": "clock"}, ["clock"]),
        ({"type": "tool_reference", "tool_name": "clock"}, ["clock"]),
        (
            {
                "type": "document",
                "title": "T",
                "context": "C",
                "source": {"type": "text", "data": "D"},
            },
            ["T", "C", "D"],
        ),
        ({"type": "document", "source": {"type": "content", "content": [text("D")]}}, ["D"]),
        ({"type": "document", "source": {"media_type": "text/plain", "data": PEARS}}, ["Pêars"]),
        ({"type": "document", "source": {"type": "base64", "data": PDF}}, [NOTE("file")]),
        (
            {"type": "search_result", "source": "S", "title": "T", "content": [text("D")]},
            ["source: S", "title: T", "D"],
        ),
        ({"type": "file", "file": {"filename": "a.md", "file_data": PEARS}}, ["a.md", "Pêars"]),
        ({"type": "input_file", "file_data": f"data:text/csv;base64,{PEARS}"}, ["Pêars"]),
        ({"type": "input_file", "file_data": "data:text/plain,a%20b"}, ["a b"]),
        ({"type": "input_file", "file_id": "file-1"}, [NOTE("file")]),
        ({"type": "input_file", "file_data": PNG}, [NOTE("image")]),
        ({"type": "input_file", "file_data": "iVBORw0KGgo="}, [NOTE("image")]),
        ({"type": "input_file", "file_data": "data:;base64,ZkxhQwAA"}, [NOTE("audio")]),
        ({"type": "resource", "resource": {"uri": "file:///a", "text": "D"}}, ["file:///a", "D"]),
        ({"type": "compaction", "content": "So far."}, ["So far."]),
        ({"type": "next_years", "text": "D"}, ["D"]),
        ({"type": "image_url", "image_url": {"url": PNG}}, [NOTE("image")]),
        ({"type": "input_image", "image_url": PNG}, [NOTE("image")]),
        ({"type": "image", "source": {"type": "base64", "data": "AA=="}}, [NOTE("image")]),
        ({"type": "input_audio", "input_audio": {"data": "AA=="}}, [NOTE("audio")]),
        ({"type": "video_url", "video_url": {"url": "a.mp4"}}, [NOTE("video")]),
    ],
)
def test_a_part_is_text_or_a_note_in_a_message_and_in_a_result(route, part, lines):
    wanted = ("\n\n" if route == MESSAGES else "\n").join(lines)
    assert read(route, user([part]), assistant("Yes."), user("And?"))[0].content == wanted
    assert read(route, *with_result(route, [part]))[-1] == Message("tool", wanted, tool_call_id="a")


@pytest.mark.parametrize("route", DIALECTS)
@pytest.mark.parametrize("value", ['{"text":"a","size":3}', '{"type":"file","name":"a"}'])
def test_a_result_may_be_any_json(route, value):
    assert read(route, *with_result(route, json.loads(value)))[-1].content == value


@pytest.mark.parametrize(
    ("given", "arguments"),
    [(None, "{}"), ("", "{}"), ("null", "{}"), ({"a": 1}, '{"a":1}'), ('{"a":1,"b', '{"a":1}')],
)
def test_arguments_may_be_null_absent_an_object_or_cut_short(given, arguments):
    function = {"name": "f", "arguments": given}
    for route, message in (
        (CHAT, assistant(tool_calls=[{"id": "a", "function": function}])),
        (MESSAGES, assistant([{"type": "tool_use", "id": "a", "name": "f", "input": given}])),
        (RESPONSES, {"type": "function_call", "call_id": "a", **function}),
    ):
        assert read(route, message)[0].tool_calls == (ToolCall("a", "f", arguments),)


def test_a_legacy_call_is_paired_with_its_result_and_a_refusal_is_content():
    result = {"role": "function", "name": "f", "content": "Noon"}
    call, answer, refusal = read(
        CHAT, assistant(function_call={"name": "f"}), result, assistant(refusal="No.")
    )
    assert answer == Message("tool", "Noon", tool_call_id=call.tool_calls[0].id, name="f")
    assert (call.tool_calls[0].name, refusal.content) == ("f", "No.")


PAGE = {"type": "document", "source": {"type": "text", "data": "Ripe"}}


@pytest.mark.parametrize(
    ("kind", "content", "said"),
    [
        (
            "web_search",
            [{"type": "web_search_result", "title": "Ripe", "encrypted_content": "secret"}],
            "title: Ripe",
        ),
        ("web_fetch", {"type": "web_fetch_result", "url": "u", "content": PAGE}, "url: u\n\nRipe"),
        ("code_execution", {"stdout": "4", "return_code": 0}, "stdout: 4\n\nreturn_code: 0"),
        ("mcp", [text("Ripe")], "Ripe"),
    ],
)
def test_a_hosted_tools_blocks_are_a_call_and_its_result(kind, content, said):
    use = {"type": "server_tool_use", "id": "a", "name": kind, "input": {"q": 1}}
    result = {"type": f"{kind}_tool_result", "tool_use_id": "a", "content": content}
    assert read(MESSAGES, assistant([text("Wait."), use, result, text("Yes.")])) == (
        Message("assistant", "Wait.", tool_calls=(ToolCall("a", kind, '{"q":1}'),)),
        Message("tool", said, tool_call_id="a"),
        Message("assistant", "Yes."),
    )


@pytest.mark.parametrize(
    ("name", "call", "output", "arguments", "said"),
    [
        ("local_shell", {"action": {"command": ["ls"]}}, "a.py", '{"command":["ls"]}', "a.py"),
        ("shell", {"action": {"commands": []}}, [{"stdout": "a"}], '{"commands":[]}', "stdout: a"),
        ("apply_patch", {"operation": {"diff": "+a"}}, "Done", '{"diff":"+a"}', "Done"),
        (
            "computer",
            {"action": {"x": 1}},
            {"type": "computer_screenshot"},
            '{"x":1}',
            NOTE("image"),
        ),
        (
            "file_search",
            {"queries": ["q"], "results": [{"text": "R"}]},
            None,
            '{"queries":["q"]}',
            "R",
        ),
        (
            "web_search",
            {"action": {"query": "q"}, "status": "failed"},
            None,
            '{"query":"q"}',
            "failed",
        ),
        (
            "code_interpreter",
            {"code": "1", "outputs": [{"logs": "1"}]},
            None,
            '{"code":"1"}',
            "logs: 1",
        ),
        ("image_generation", {"result": "AA=="}, None, "{}", NOTE("image")),
        ("mcp", {"name": "mcp", "arguments": "{}", "error": "Down"}, None, "{}", "error: Down"),
    ],
)
def test_a_built_in_tools_items_are_a_call_and_its_result(name, call, output, arguments, said):
    items = [{"type": f"{name}_call", "call_id": "a", **call}]
    items += [{"type": f"{name}_call_output", "call_id": "a", "output": output}] * bool(output)
    assert read(RESPONSES, *items) == (
        Message("assistant", tool_calls=(ToolCall("a", name, arguments),)),
        Message("tool", said, tool_call_id="a"),
    )


def test_a_summary_is_the_users_and_an_encrypted_one_is_a_note():
    block = {"type": "compaction", "content": "So far."}
    assert read(MESSAGES, assistant([block])) == (Message("user", "So far."),)
    [message] = read(RESPONSES, {"type": "compaction", "encrypted_content": "secret"})
    assert "cannot be read" in message.content


@pytest.mark.parametrize("route", DIALECTS)
@pytest.mark.parametrize(
    ("part", "ending"),
    [
        ({"type": "hologram"}, "[1].content[0]: content of the type hologram"),
        ({"type": "text", "text": 5}, "[1].content[0].text: "),
        ({"type": "tool_use"}, "[1].content[0].name: Field required"),
    ],
)
def test_what_cannot_be_read_is_named(route, part, ending):
    with pytest.raises(ApiError) as raised:
        read(route, user("Hi"), assistant([part]))
    assert ending in raised.value.message


@pytest.mark.parametrize("route", DIALECTS + COUNTERS)
def test_an_image_is_refused_only_in_the_opening_question(tiny, route):
    def send(*history):
        return tiny.post(route, max_tokens=1, max_output_tokens=1, **body(route, history))

    asked = user([{"type": "image_url", "image_url": PNG}, text("What is it?")])
    error = send(asked, {"role": "system", "content": "Be brief."}).error()
    assert "[0].content[0]: image input is not supported" in error["message"]
    assert "Could not process image" in error["message"]
    assert send(asked, user("Never mind.")).ok
    assert send(*with_result(route.rsplit("/", route.endswith("_tokens"))[0], "Read."), asked).ok


@pytest.mark.parametrize("route", COUNTERS)
def test_a_hosted_tool_is_passed_over_beside_a_function_and_refused_alone(tiny, route):
    function = {"name": "f", "function": {"name": "f"}}
    hosted = {"type": "web_search", "name": "web_search"}

    def count(**fields):
        return tiny.post(route, store=True, **body(route, [user("Hi")]), **fields)

    assert count(tools=[hosted, function]).ok == count(tools=[function]).ok != count().ok
    assert "tools[0]: the built-in tool web_search" in count(tools=[hosted]).error()["message"]
    forced = hosted | {"type": "tool"} if MESSAGES in route else hosted
    error = count(tools=[hosted, function], tool_choice=forced).error()
    assert "tool_choice: the built-in tool web_search" in error["message"]


def test_tools_that_the_history_brings_are_offered(tiny):
    def count(route, *history, **fields):
        return tiny.post(route, **body(route, [user("Hi"), *history]), **fields).ok

    _, messages, items = COUNTERS
    tool = {"name": "f"}
    added = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [tool, {"type": "tool_search"}],
    }
    assert count(items, added, added) == count(items, tools=[tool])
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    assert count(messages, user([addition])) == count(messages, tools=[tool])
