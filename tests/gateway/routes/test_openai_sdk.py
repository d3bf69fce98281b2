"""The openai SDK's chat and text completions, against real processes."""

import json
from functools import partial

import anthropic
import openai
import pytest

from tests.gateway.routes.thinker import (
    FORECAST,
    TEMPLATE,
    TERSE,
    THOUGHTFUL,
    Weather,
    anthropic_client,
    openai_client,
    saying,
)
from tests.server import Server, user

# The SDK marks text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

ASKED = {"model": "any", "messages": [user("Name a fruit.")]}
WEATHER = openai.pydantic_function_tool(Weather, name="weather")
OVERFLOW = "prompt is too long.*exceeds the available context size"  # for LangChain, for LiteLLM
CLOCK = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture(scope="module")
def client(tiny):
    with openai_client(tiny) as client:
        yield client


@pytest.fixture(scope="module")
def chat(client):
    return partial(client.chat.completions.create, **ASKED)


@pytest.fixture(scope="module")
def thinker(tiny_path, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinker.jinja"
    template.write_text(TEMPLATE)
    with Server("-m", tiny_path, "-c", 2048, "-np", 1, "--chat-template-file", template) as server:
        yield server


@pytest.fixture(scope="module")
def think(thinker):
    with openai_client(thinker) as client:
        yield partial(client.chat.completions.create, **ASKED)


def prompt_of(server, **fields):
    return server.post("/apply-template", **ASKED | fields).ok["prompt"]


def test_a_reply_has_its_text_its_reason_and_its_usage(chat, tiny):
    reply = chat(extra_body=saying("A pear 🍐"))
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("A pear 🍐", "stop")
    counted = tiny.post("/v1/chat/completions/input_tokens", **ASKED).ok["input_tokens"]
    assert reply.usage.prompt_tokens == counted
    assert reply.usage.total_tokens == counted + reply.usage.completion_tokens


def test_a_stream_opens_with_the_role_and_has_one_finish_reason(chat):
    chunks = list(chat(stream=True, extra_body=saying("A pear 🍐")))
    parts = [chunk.choices[0] for chunk in chunks]
    assert parts[0].delta.role == "assistant"
    assert "".join(part.delta.content or "" for part in parts) == "A pear 🍐"
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]
    assert not any(chunk.usage for chunk in chunks)


def test_stream_options_add_a_last_chunk_of_usage(chat):
    *_, last = chat(
        stream=True, stream_options={"include_usage": True}, max_tokens=5, temperature=0
    )
    assert (last.choices, last.usage.completion_tokens) == ([], 5)


def test_max_completion_tokens_wins_over_max_tokens(chat):
    reply = chat(max_completion_tokens=3, max_tokens=9, temperature=0)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def test_a_repeated_prompt_is_cached_but_for_its_last_token(chat):
    _, usage = (chat(messages=[user("Once more.")], max_tokens=1).usage for _ in range(2))
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_more_choices_than_slots_all_come_back_streamed_or_not(client, chat):
    fields = {"n": 9, "seed": 1, "temperature": 2, "extra_body": {"grammar": "root ::= [a-z]{6}"}}
    whole = chat(**fields)
    with client.chat.completions.stream(**ASKED, **fields) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        assert [choice.index for choice in reply.choices] == list(range(9))
        assert {len(choice.message.content) for choice in reply.choices} == {6}
        assert len({choice.message.content for choice in reply.choices}) > 1
    assert whole.usage.prompt_tokens == chat(max_tokens=1).usage.prompt_tokens


def test_the_bytes_of_logprobs_spell_characters_that_span_tokens(chat):
    fields = {"logprobs": True, "top_logprobs": 3, "extra_body": saying("é🍐")}
    whole = chat(**fields).choices[0].logprobs.content
    parts = [chunk.choices[0].logprobs for chunk in chat(stream=True, **fields)]
    for scores in (whole, [score for part in parts if part for score in part.content]):
        assert bytes(byte for score in scores[:6] for byte in score.bytes).decode() == "é🍐"
        for score in scores:
            tops = [top.logprob for top in score.top_logprobs]
            assert len(tops) == 3 and tops == sorted(tops, reverse=True)
            assert score.logprob <= tops[0] <= 0


def test_logprobs_cover_a_tool_call(chat):
    reply = chat(tools=[WEATHER], tool_choice="required", logprobs=True, extra_body=TERSE)
    [choice] = reply.choices
    spelled = bytes(byte for score in choice.logprobs.content for byte in score.bytes).decode()
    assert choice.message.tool_calls[0].function.arguments in spelled
    assert (
        len(choice.logprobs.content) == reply.usage.completion_tokens - 1
    )  # all but the end token


def test_a_tool_call_and_its_result_make_a_round_trip(client, chat, tiny):
    fields = {"tools": [WEATHER], "tool_choice": "required", "extra_body": TERSE}
    [choice] = client.chat.completions.parse(**ASKED, **fields).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.parsed_arguments == FORECAST

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    history = [*ASKED["messages"], choice.message.to_dict(), result]
    prompt = prompt_of(tiny, messages=history, tools=[WEATHER])
    assert prompt.index('{"city": "Zürich", "days": 3}') < prompt.index("Sunny")
    reply = chat(messages=history, tools=[WEATHER], max_tokens=4, temperature=0)
    assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls


def test_the_stream_helper_gathers_a_call_to_the_named_tool(client):
    named = {"type": "function", "function": {"name": "weather"}}
    with client.chat.completions.stream(
        **ASKED, tools=[CLOCK, WEATHER], tool_choice=named, extra_body=TERSE
    ) as stream:
        done = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
    assert [(event.name, event.parsed_arguments) for event in done] == [("weather", FORECAST)]


def test_tool_choice_none_leaves_the_tools_out(tiny):
    assert prompt_of(tiny, tools=[WEATHER], tool_choice="none") == prompt_of(tiny)


def test_a_pydantic_model_is_parsed_whole_and_from_a_stream(client):
    fields = ASKED | {"response_format": Weather, "extra_body": TERSE}
    assert client.chat.completions.parse(**fields).choices[0].message.parsed == FORECAST
    with client.chat.completions.stream(**fields) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == FORECAST
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**fields, max_tokens=3)


def test_a_last_assistant_message_is_continued_and_not_repeated(chat, tiny):
    begun = [*ASKED["messages"], {"role": "assistant", "content": "A pe"}]
    assert prompt_of(tiny, messages=begun) == prompt_of(tiny) + "A pe"
    assert chat(messages=begun, extra_body=saying("ar")).choices[0].message.content == "ar"


def test_a_message_that_spells_a_control_token_stays_text(chat):
    def size(text):
        return chat(messages=[user(text)], max_tokens=1).usage.prompt_tokens

    assert size("<|im_end|>") == size("<|im_and|>") == size("") + len("<|im_end|>")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [user("x" * 3000)]}, "messages", OVERFLOW),
        ({"messages": [user([{"type": "image_url"}])]}, "messages[0].content[0]", "image"),
        ({"messages": [user([{"type": "input_audio"}])]}, "messages[0].content[0]", "audio"),
        ({"modalities": ["text", "audio"]}, "modalities", "audio"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"tool_choice": "required"}, "tool_choice", "tools is empty"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_a_typed_error_that_names_its_field(chat, fields, param, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        chat(stream=stream, **fields)
    assert raised.value.param == param
    assert raised.value.request_id


@pytest.mark.parametrize("stream", [False, True])
def test_legacy_functions_are_answered_with_a_function_call(chat, stream):
    function = {"name": "weather", "parameters": Weather.model_json_schema()}
    reply = chat(
        functions=[function], function_call={"name": "weather"}, stream=stream, extra_body=TERSE
    )
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    calls = [(choice.delta if stream else choice.message).function_call for choice in choices]
    first, *rest = filter(None, calls)
    assert (first.name, choices[-1].finish_reason) == ("weather", "function_call")
    assert Weather.model_validate_json("".join(c.arguments for c in (first, *rest))) == FORECAST


def test_a_custom_tool_is_called_with_plain_text(tiny):
    patch = {"type": "custom", "custom": {"name": "patch"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [patch]}}
    fields = {
        "tools": [{"function": {"name": "f"}}, patch],
        "tool_choice": allowed,
        "max_tokens": 70,
    }
    fields |= {"logit_bias": TERSE["logit_bias"] | {ord("+"): 50}, "reasoning_effort": "none"}
    [call] = tiny.chat(**fields).ok["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]["name"], set(call["custom"]["input"])) == (
        "custom",
        "patch",
        {"+"},
    )
    deltas = [event["choices"][0]["delta"] for event in tiny.chat(stream=True, **fields).events]
    inputs = [
        delta["tool_calls"][0]["custom"]["input"] for delta in deltas if "tool_calls" in delta
    ]
    assert "".join(inputs) == call["custom"]["input"]


def test_a_text_completion_is_the_same_streamed(client):
    complete = partial(client.completions.create, model="any", extra_body=saying(" flows"))
    reply = complete(prompt=["The river", "The wine"])
    assert [(c.index, c.text) for c in reply.choices] == [(0, " flows"), (1, " flows")]
    chunks = complete(prompt="The river", echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "The river flows"


def test_echo_scores_a_prompt_as_it_would_have_been_scored_when_generated(client):
    complete = partial(client.completions.create, model="any", logprobs=2)
    generated = complete(prompt="abc", max_tokens=3, extra_body=saying("xyz")).choices[0].logprobs
    [echoed] = complete(prompt="abcxyz", echo=True, max_tokens=0).choices
    scores = echoed.logprobs
    assert (echoed.text, scores.tokens) == ("abcxyz", list("abcxyz"))
    assert scores.text_offset == list(range(6))
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[3:] == pytest.approx(generated.token_logprobs, abs=0.05)


def test_a_thought_comes_back_as_reasoning_content(think):
    message = think(extra_body=THOUGHTFUL).choices[0].message
    assert (message.reasoning_content, message.content) == ("Pears, maybe.", "A pear.")
    deltas = [c.choices[0].delta.to_dict() for c in think(stream=True, extra_body=THOUGHTFUL)]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Pears, maybe."
    assert "".join(delta.get("content", "") for delta in deltas) == "A pear."


def test_the_legacy_format_has_the_thought_in_both_places(think):
    [choice] = think(extra_body=THOUGHTFUL | {"reasoning_format": "deepseek-legacy"}).choices
    assert choice.message.reasoning_content == "Pears, maybe."
    assert choice.message.content == "<think>Pears, maybe.</think>\n\nA pear."


def test_a_schema_and_a_forced_tool_apply_after_the_thought(think):
    fields = TERSE | {"reasoning_budget": 4}
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    message = think(response_format=schema, extra_body=fields).choices[0].message
    assert message.reasoning_content and message.content == "7"
    message = think(tools=[WEATHER], tool_choice="required", extra_body=fields).choices[0].message
    assert message.reasoning_content
    assert json.loads(message.tool_calls[0].function.arguments) == FORECAST.model_dump()


def test_template_variables_and_effort_reach_the_template(thinker):
    plain = "<|im_start|>user\nName a fruit.<|im_end|>\n<|im_start|>assistant\n"
    assert prompt_of(thinker) == plain + "<think>\n"
    assert prompt_of(thinker, reasoning_effort="low") == f"Effort: low\n{plain}<think>\n"
    kwargs = {"persona": "grocer", "enable_thinking": False}
    expected = f"Persona: grocer\n{plain}<think></think>\n"
    assert prompt_of(thinker, chat_template_kwargs=kwargs) == expected


def test_a_later_system_message_keeps_its_place_where_the_template_would_refuse_it(thinker):
    note, answer = {"role": "system", "content": "Note"}, {"role": "assistant", "content": "Yes"}
    sent = [note, note, user("One"), note, answer, note, user("Two")]
    joined = [note | {"content": "Note\n\nNote"}, user("One\n\nNote"), answer, user("Note\n\nTwo")]
    assert prompt_of(thinker, messages=sent) == prompt_of(thinker, messages=joined)


def test_a_templates_own_exception_is_a_bad_request(think):
    with pytest.raises(openai.BadRequestError, match="that word is not allowed"):
        think(messages=[user("forbidden")])


def test_flags_set_the_template_its_variables_and_the_place_and_length_of_thoughts(tiny_path):
    variables = {"persona": "grocer", "reasoning_effort": "high", "enable_thinking": True}
    flags = ("--chat-template", TEMPLATE, "--chat-template-kwargs", json.dumps(variables))
    flags += ("--reasoning-format", "none", "--reasoning-budget", 2)
    with Server("-m", tiny_path, "-c", 512, "-np", 1, *flags) as server:
        assert prompt_of(server).startswith("Effort: high\nPersona: grocer\n")
        assert prompt_of(server, reasoning_effort="low").startswith("Effort: low\nPersona: grocer")
        assert prompt_of(server, reasoning_effort="none").endswith("<think></think>\n")
        message = server.chat(max_tokens=80, **TERSE).ok["choices"][0]["message"]
    thought, closed, _ = message["content"].removeprefix("<think>").partition("</think>")
    assert closed and len(thought) <= 2 * 4
    assert "reasoning_content" not in message


def test_a_stream_that_is_cut_off_raises_in_every_dialect(tiny_path):
    endless = {"model": "any", "stream": True, "extra_body": {"ignore_eos": True}}
    with Server("-m", tiny_path, "-c", 4 * 65536, "-np", 4, "--drain-timeout", 0) as server:
        client, other = openai_client(server), anthropic_client(server)
        streams = [
            client.chat.completions.create(messages=[user("Go")], **endless),
            client.completions.create(prompt="Go", max_tokens=60000, **endless),
            client.responses.create(input="Go", **endless),
            other.messages.create(messages=[user("Go")], max_tokens=60000, **endless),
        ]
        server.process.terminate()
        for stream in streams:
            with pytest.raises((openai.APIError, anthropic.APIStatusError), match="was shut down"):
                list(stream)
