"""The soak's ordinary requests. Each knows its one right reply, and raises on any other."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np
from PIL import Image

from bench.prompts import data_url, random_words
from bench.soak.client import WORDS, Client, expect, literal

_N_LOGS, _LOG_WORDS = 16, 280  # more than a block each, and together more than the host tier
_COLOURS = {"Red": (230, 0, 0), "Green": (0, 160, 0), "Blue": (0, 0, 230)}
_N_SHADES = 8
_HYBRID_WORDS = 120  # several blocks, and more than the distance between two checkpoints
_QUESTIONS = ("", " Who came?", " What was the weather?")


def _messages(events: list[Any], index: int) -> list[Any]:
    choices = [
        choice for event in events for choice in event["choices"] if choice["index"] == index
    ]
    expect(sum(bool(choice["finish_reason"]) for choice in choices), 1)
    return [choice.get("delta") or choice.get("message") or {} for choice in choices]


def _content(events: list[Any], index: int = 0) -> str:
    return "".join(message.get("content") or "" for message in _messages(events, index))


async def forced_chat(client: Client) -> None:
    text = client.phrase()
    n = client.random.choice((1, 1, 2))
    events = await client.post("/v1/chat/completions", client.chat(grammar=literal(text), n=n))
    expect([_content(events, index) for index in range(n)], [text] * n)


async def long_chat(client: Client) -> None:
    """Force a reply that lasts long enough for a kill to interrupt it."""
    text = client.long_text()
    events = await client.post("/v1/chat/completions", client.chat(grammar=literal(text)))
    expect(_content(events), text)


async def stopped_completion(client: Client) -> None:
    """Force a text that nearly matches the stop string once, and then contains it."""
    text = f"{client.phrase()} end of tale {client.phrase()} "
    body = {"prompt": client.phrase(), "grammar": literal(f"{text}end of text, and more")}
    *partials, final = await client.post(
        "/completion", body | {"stop": ["end of text"], "stream": True}
    )
    expect("".join(partial["content"] for partial in partials), text)
    expect(final["stop_type"], "word")
    expect(sum(len(partial["tokens"]) for partial in partials), final["tokens_predicted"])


async def structured(client: Client) -> None:
    value = {"entry": client.phrase(), "count": client.random.randrange(1000)}
    shape = {"type": "json_schema", "json_schema": {"schema": {"const": value}}}
    events = await client.post("/v1/chat/completions", client.chat(response_format=shape))
    expect(json.loads(_content(events)), value)


async def tool_call(client: Client) -> None:
    text = client.phrase()
    parameters = {"type": "object", "properties": {"text": {"const": text}}, "required": ["text"]}
    tool = {"type": "function", "function": {"name": "note", "parameters": parameters}}
    events = await client.post("/v1/chat/completions", client.chat(tools=[tool], tool_choice=tool))
    calls = [call for message in _messages(events, 0) for call in message.get("tool_calls", ())]
    expect(json.loads("".join(call["function"]["arguments"] for call in calls)), {"text": text})


async def recall(client: Client) -> None:
    """Ask for a code from far back in the prompt. Only the right cache gives the right reply."""
    random = Random(client.random.randrange(_N_LOGS))
    code = f" {random.randrange(1000, 10_000)}"
    lead = "The secret code of the harbour is"
    prompt = f"{lead}{code}. Remember it.\n\n{random_words(random, _LOG_WORDS)}\n\n{lead}"
    body = {"prompt": prompt, "temperature": 0, "grammar": 'root ::= " " [0-9]{4}'}
    [reply] = await client.post("/completion", body)
    expect(reply["content"], code)


async def cached_state(client: Client) -> None:
    """Compare a greedy reply with one that uses no cache. A wrong recurrent state would change it.

    The prompts are the same in every run, so that no run meets a new tie between two tokens.
    """
    log = random_words(Random(client.random.randrange(_N_LOGS)), _HYBRID_WORDS)
    prompt = log + client.random.choice(_QUESTIONS)
    body = {"prompt": prompt, "temperature": 0, "n_predict": 12, "return_tokens": True}
    [cached] = await client.post("/completion", body)
    steady = replace(client, gateway=client.nodes.steady)
    [computed] = await steady.post("/completion", body | {"cache_prompt": False})
    expect(cached["tokens"], computed["tokens"])


async def picture(client: Client) -> None:
    """Ask for an image's colour. The cache of another image would give another reply."""
    name = client.random.choice(list(_COLOURS))
    shade = client.random.randrange(_N_SHADES)
    red, green, blue = (value + shade for value in _COLOURS[name])
    url = data_url(Image.new("RGB", (64, 64), (red, green, blue)))
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is this image? Answer with one word."},
    ]
    grammar = f'root ::= " " ({" | ".join(map(json.dumps, _COLOURS))})'
    messages = [{"role": "user", "content": parts}]
    body = client.chat(messages=messages, grammar=grammar, temperature=0)
    expect(_content(await client.post("/v1/chat/completions", body)).strip(), name)


async def embeddings(client: Client) -> None:
    texts = client.random.choices(WORDS, k=client.random.randint(1, 40))
    [reply] = await client.post("/v1/embeddings", {"input": texts})
    for word, entry in zip(texts, reply["data"], strict=True):
        first = client.vectors.setdefault(word, entry["embedding"])
        expect(np.dot(first, entry["embedding"]) > 0.999, True)


async def rerank(client: Client) -> None:
    texts = client.random.sample(WORDS, 6)
    body = {"query": "Which is a fruit?", "documents": texts}
    [reply] = await client.post("/v1/rerank", body)
    expect(len(reply["results"]), len(texts))
    for result in reply["results"]:
        first = client.scores.setdefault(texts[result["index"]], result["relevance_score"])
        expect(abs(first - result["relevance_score"]) < 0.05, True)


async def disconnect(client: Client) -> None:
    """Disconnect at a random time: in the queue, in the prefill or in the stream."""
    with suppress(TimeoutError):
        async with asyncio.timeout(client.random.expovariate(2)):
            await client.post("/v1/chat/completions", client.chat(ignore_eos=True, max_tokens=300))
