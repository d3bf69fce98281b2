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


class Corrupted(Exception):
    pass


@dataclass
class Client:
    session: aiohttp.ClientSession
    random: Random
    vectors: dict[str, Any] = field(default_factory=dict)  # the first that each word was given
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
        """A stream's events, or the one reply."""
        async with self.session.post(path, json=body) as response:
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
    text, n = client.phrase(), client.random.choice((1, 1, 2))
    events = await client.post("/v1/chat/completions", client.chat(grammar=_literal(text), n=n))
    _expect([_content(events, index) for index in range(n)], [text] * n)


async def stopped_completion(client: Client) -> None:
    """The text comes close to the stop string once, and then spells it."""
    text = f"{client.phrase()} end of tale {client.phrase()} "
    body = {"prompt": client.phrase(), "grammar": _literal(f"{text}end of text, and more")}
    *partials, final = await client.post(
        "/completion", body | {"stop": ["end of text"], "stream": True}
    )
    _expect(
        ("".join(partial["content"] for partial in partials), final["stop_type"]), (text, "word")
    )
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


async def embeddings(client: Client) -> None:
    words = client.random.choices(_WORDS, k=client.random.randint(1, 40))
    [reply] = await client.post("/v1/embeddings", {"input": words})
    for word, entry in zip(words, reply["data"], strict=True):
        first = client.vectors.setdefault(word, entry["embedding"])
        _expect(np.dot(first, entry["embedding"]) > 0.999, True)


async def rerank(client: Client) -> None:
    words = client.random.sample(_WORDS, 6)
    [reply] = await client.post("/v1/rerank", {"query": "Which is a fruit?", "documents": words})
    _expect(len(reply["results"]), len(words))
    for result in reply["results"]:
        first = client.scores.setdefault(words[result["index"]], result["relevance_score"])
        _expect(abs(first - result["relevance_score"]) < 0.05, True)


async def disconnect(client: Client) -> None:
    """Leaves in the queue, in the prefill or in the stream, as chance has it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(client.random.expovariate(2)):
            await client.post("/v1/chat/completions", client.chat(ignore_eos=True, max_tokens=300))


KINDS: tuple[Callable[[Client], Awaitable[None]], ...] = (
    forced_chat,
    stopped_completion,
    structured,
    tool_call,
    embeddings,
    rerank,
    disconnect,
)
