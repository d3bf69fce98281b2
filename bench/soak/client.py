"""A caller in the soak, and the ways in which its request can fail."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from random import Random
from typing import Any

import aiohttp

from bench.soak.nodes import Gateway, Nodes
from bench.soak.pool import CHAT, HYBRID

WORDS = (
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
_LONG_WORDS = {CHAT: 20, HYBRID: 200}  # each model takes a second or more for so many


class Corrupted(Exception):
    """A reply differs from the only right one."""


class CutOff(Exception):
    """A request lost its connection, and the soak had killed the gateway at its other end."""


@dataclass(frozen=True)
class Client:
    """One caller, with its key, its random numbers and the results that it has seen.

    Each request gets a copy, which names the gateway and the model that it goes to.
    """

    session: aiohttp.ClientSession
    nodes: Nodes
    random: Random
    key: str
    gateway: Gateway
    model: str = CHAT
    vectors: dict[str, Any] = field(default_factory=dict)  # each word's first embedding
    scores: dict[str, float] = field(default_factory=dict)

    def phrase(self) -> str:
        return " ".join(self.random.choices(WORDS, k=self.random.randint(3, 12)))

    def long_text(self) -> str:
        return " ".join(self.random.choices(WORDS, k=_LONG_WORDS[self.model]))

    def chat(self, **fields: Any) -> dict[str, Any]:
        messages = [
            {"role": "system", "content": _SYSTEM},
            {"role": "user", "content": self.phrase()},
        ]
        return {"messages": messages, "stream": self.random.random() < 0.7, **fields}

    @asynccontextmanager
    async def request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request. An error status is a failure even from a gateway that is then killed."""
        url = self.gateway.server.url + path
        headers = {"Authorization": f"Bearer {self.key}"}
        try:
            async with self.session.request(method, url, headers=headers, **options) as response:
                if response.status != 200:
                    raise aiohttp.ClientError(f"{response.status}: {(await response.text())[:200]}")
                yield response
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            if self.gateway.was_killed:
                raise CutOff from error
            raise

    async def get(self, path: str) -> Any:
        async with self.request("GET", path) as response:
            return await response.json()

    async def post(self, path: str, body: dict[str, Any]) -> list[Any]:
        """Send a request, and return its stream's events or a list of the one reply."""
        async with self.request("POST", path, json={"model": self.model} | body) as response:
            if body.get("stream"):
                return [event async for event in read_events(response)]
            return [_parse(await response.read())]


async def read_events(response: aiohttp.ClientResponse) -> AsyncIterator[Any]:
    async for line in response.content:
        if line.startswith(b"data: {"):
            yield _parse(line.removeprefix(b"data: "))


def _parse(data: bytes) -> Any:
    reply = json.loads(data)
    if reply.get("error"):
        raise aiohttp.ClientError(str(reply))
    return reply


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise Corrupted(f"got {got!r}, wanted {wanted!r}")


def literal(text: str) -> str:
    """Return a grammar that forces exactly this text."""
    return "root ::= " + json.dumps(text, ensure_ascii=False)
