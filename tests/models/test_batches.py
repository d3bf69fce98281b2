"""Both SDKs' batch calls, on a real model with default settings."""

import anthropic
import openai
import pytest

from tests.batches import ended, ended_message_batch, jsonl, start_batch, texts
from tests.server import Server, user

GRANITE = "ibm-granite/granite-4.0-350m"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}
BODIES = [
    {
        "model": GRANITE,
        "messages": [user(f"What is the capital of {country}?")],
        "max_tokens": 30,
        "temperature": 0,
    }
    for country in CAPITALS
]


@pytest.fixture(scope="module")
def granite():
    with Server("-hf", GRANITE) as server:
        yield server


def test_the_openai_sdk(granite):
    client = openai.OpenAI(base_url=f"{granite.url}/v1", api_key="none")
    batch = ended(client, start_batch(client, jsonl(BODIES)))
    assert (batch.status, batch.error_file_id) == ("completed", None)
    for (_, text), capital in zip(texts(client, batch), CAPITALS.values(), strict=True):
        assert capital in text


def test_the_anthropic_sdk(granite):
    client = anthropic.Anthropic(base_url=granite.url, api_key="none")
    requests = [
        {"custom_id": country, "params": body}
        for country, body in zip(CAPITALS, BODIES, strict=True)
    ]
    batch = ended_message_batch(client, client.messages.batches.create(requests=requests))
    assert batch.request_counts.succeeded == len(CAPITALS)
    for line in client.messages.batches.results(batch.id):
        assert CAPITALS[line.custom_id] in line.result.message.content[0].text
