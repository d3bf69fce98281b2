"""The kinds of request in a soak. Each knows its one right reply, and raises on any other."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from typing import Any

import aiohttp
import numpy as np
from PIL import Image

from bench.prompts import data_url, random_words

_WORDS = (
    "river",
    "pear",
    "naïve",
    "鷲",
    "🦩",
    "stone",
    "seven",
    "über",
    "lamp",
    "north",
    "42",
    "sea",
)
_SYSTEM = "You keep the log of a small harbour, and you answer in as few words as you can. " * 3
_N_LOGS, _LOG_WORDS = 16, 280  # more than a block each, and together more than the host tier
_COLOURS = {"Red": (230, 0, 0), "Green": (0, 160, 0), "Blue": (0, 0, 230)}
_N_SHADES = 8


class Corrupted(Exception):
    """A reply differs from the only right one."""


@dataclass
class Client:
    """One caller, with its key, its random numbers and the results that it has seen."""

    session: aiohttp.ClientSession
    random: Random
    key: str
    vectors: dict[str, Any] = field(default_factory=dict)  # each word's first embedding
    scores: dict[str, float] = field(default_factory=dict)

    def phrase(self) -> str:
        return " ".join(self.random.choices(_WORDS, k=self.random.randint(3, 12)))

    def chat(self, **fields: Any) -> dict[str, Any]:
        messages = [
            {"role": "system", "content": _SYSTEM},
            {"role": "user", "content": self.phrase()},
        ]
        return {"messages": messages, "stream": self.random.random() < 0.7, **fields}

    async def post(self, path: str, body: dict[str, Any]) -> list[Any]:
        """Send a request, and return its stream's events or a list of the one reply."""
        headers = {"Authorization": f"Bearer {self.key}"}
        body = {"model": "chat"} | body
        async with self.session.post(path, json=body, headers=headers) as response:
            text = await response.text()
        if response.status != 200:
            raise aiohttp.ClientError(f"{response.status}: {text[:200]}")
        lines = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
        events = [json.loads(line) for line in (lines if body.get("stream") else [text])]
        if "error" in events[-1]:
            raise aiohttp.ClientError(str(events[-1]))
        return events


def _expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise Corrupted(f"got {got!r}, wanted {wanted!r}")


def _literal(text: str) -> str:
    return "root ::= " + json.dumps(text, ensure_ascii=False)


def _messages(events: list[Any], index: int) -> list[Any]:
    choices = [
        choice for event in events for choice in event["choices"] if choice["index"] == index
    ]
    _expect(sum(bool(choice["finish_reason"]) for choice in choices), 1)
    return [choice.get("delta") or choice.get("message") or {} for choice in choices]


def _content(events: list[Any], index: int = 0) -> str:
    return "".join(message.get("content") or "" for message in _messages(events, index))


async def forced_chat(client: Client) -> None:
    text = client.phrase()
    n = client.random.choice((1, 1, 2))
    events = await client.post("/v1/chat/completions", client.chat(grammar=_literal(text), n=n))
    _expect([_content(events, index) for index in range(n)], [text] * n)


async def stopped_completion(client: Client) -> None:
    """Force a text that nearly matches the stop string once, and then contains it."""
    text = f"{client.phrase()} end of tale {client.phrase()} "
    body = {"prompt": client.phrase(), "grammar": _literal(f"{text}end of text, and more")}
    *partials, final = await client.post(
        "/completion", body | {"stop": ["end of text"], "stream": True}
    )
    _expect("".join(partial["content"] for partial in partials), text)
    _expect(final["stop_type"], "word")
    _expect(sum(len(partial["tokens"]) for partial in partials), final["tokens_predicted"])


async def structured(client: Client) -> None:
    value = {"entry": client.phrase(), "count": client.random.randrange(1000)}
    shape = {"type": "json_schema", "json_schema": {"schema": {"const": value}}}
    events = await client.post("/v1/chat/completions", client.chat(response_format=shape))
    _expect(json.loads(_content(events)), value)


async def tool_call(client: Client) -> None:
    text = client.phrase()
    parameters = {"type": "object", "properties": {"text": {"const": text}}, "required": ["text"]}
    tool = {"type": "function", "function": {"name": "note", "parameters": parameters}}
    events = await client.post("/v1/chat/completions", client.chat(tools=[tool], tool_choice=tool))
    calls = [call for message in _messages(events, 0) for call in message.get("tool_calls", ())]
    _expect(json.loads("".join(call["function"]["arguments"] for call in calls)), {"text": text})


async def recall(client: Client) -> None:
    """Ask for a code from far back in the prompt. Only the right cache gives the right reply."""
    random = Random(client.random.randrange(_N_LOGS))
    code = f" {random.randrange(1000, 10_000)}"
    lead = "The secret code of the harbour is"
    prompt = f"{lead}{code}. Remember it.\n\n{random_words(random, _LOG_WORDS)}\n\n{lead}"
    body = {"prompt": prompt, "temperature": 0, "grammar": 'root ::= " " [0-9]{4}'}
    [reply] = await client.post("/completion", body)
    _expect(reply["content"], code)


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
    body = client.chat(model="vision", messages=messages, grammar=grammar, temperature=0)
    _expect(_content(await client.post("/v1/chat/completions", body)).strip(), name)


async def embeddings(client: Client) -> None:
    texts = client.random.choices(_WORDS, k=client.random.randint(1, 40))
    [reply] = await client.post("/v1/embeddings", {"model": "embedder", "input": texts})
    for word, entry in zip(texts, reply["data"], strict=True):
        first = client.vectors.setdefault(word, entry["embedding"])
        _expect(np.dot(first, entry["embedding"]) > 0.999, True)


async def rerank(client: Client) -> None:
    texts = client.random.sample(_WORDS, 6)
    body = {"model": "reranker", "query": "Which is a fruit?", "documents": texts}
    [reply] = await client.post("/v1/rerank", body)
    _expect(len(reply["results"]), len(texts))
    for result in reply["results"]:
        first = client.scores.setdefault(texts[result["index"]], result["relevance_score"])
        _expect(abs(first - result["relevance_score"]) < 0.05, True)


async def disconnect(client: Client) -> None:
    """Disconnect at a random time: in the queue, in the prefill or in the stream."""
    with suppress(TimeoutError):
        async with asyncio.timeout(client.random.expovariate(2)):
            await client.post("/v1/chat/completions", client.chat(ignore_eos=True, max_tokens=300))


# Each kind of request, with its relative frequency.
KINDS: dict[Callable[[Client], Awaitable[None]], int] = {
    forced_chat: 4,
    stopped_completion: 4,
    structured: 4,
    tool_call: 4,
    recall: 4,
    picture: 1,
    embeddings: 2,
    rerank: 2,
    disconnect: 4,
}
