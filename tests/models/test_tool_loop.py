"""A checkpoint that only llama.cpp's converter knows calls a tool, and answers from its result."""

import json

import anthropic
import openai
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.server import Server, user

GRANITE = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the weather in Boston?"
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RESULT = json.dumps({"temperature_celsius": 17, "sky": "cloudy"})


@pytest.fixture(scope="module")
def granite():
    with Server("-hf", GRANITE, "-c", 2048, "-np", 1, "--temp", 0) as server:
        yield server


def test_it_was_converted_and_tokenizes_as_the_checkpoint_does(granite):
    assert "Converting with llama.cpp: 100%" in granite.log
    text = "It's 1234567 o'clock,\n\n  naïve 世界! <tool_call>"
    expected = Tokenizer.from_file(hf_hub_download(GRANITE, "tokenizer.json")).encode(text).ids
    assert granite.post("/tokenize", content=text).ok["tokens"] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_sdk(granite, stream):
    completions = openai.OpenAI(base_url=f"{granite.url}/v1", api_key="none").chat.completions
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]

    def ask(*messages):
        request = {"model": GRANITE, "messages": messages, "tools": tools, "max_tokens": 100}
        if not stream:
            return completions.create(**request).choices[0]
        with completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    calling = ask(user(QUESTION))
    (call,) = calling.message.tool_calls
    assert (calling.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Boston"}

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    answer = ask(user(QUESTION), calling.message, result)
    assert answer.finish_reason == "stop" and "17" in answer.message.content


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_sdk(granite, stream):
    client = anthropic.Anthropic(base_url=granite.url, api_key="none")
    tools = [TOOL | {"input_schema": SCHEMA}]

    def ask(*messages):
        request = {"model": GRANITE, "messages": messages, "tools": tools, "max_tokens": 100}
        if not stream:
            return client.messages.create(**request)
        with client.messages.stream(**request) as events:
            return events.get_final_message()

    calling = ask(user(QUESTION))
    (call,) = calling.content
    assert (calling.stop_reason, call.name) == ("tool_use", "get_weather")
    assert call.input == {"city": "Boston"}

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    answer = ask(user(QUESTION), {"role": "assistant", "content": calling.content}, user([result]))
    assert answer.stop_reason == "end_turn" and "17" in answer.content[0].text
