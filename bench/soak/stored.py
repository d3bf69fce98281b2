"""The soak's work that must outlive its gateway: background responses and batches.

Once a gateway has accepted such work, no kill excuses it. So no check here raises `CutOff`.
"""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from bench.soak.client import Client, CutOff, expect, literal, read_events

_BATCH_LINES = 120
_BATCH_SECONDS = 900
_ENDPOINT = "/v1/chat/completions"
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


def _on_steady(client: Client) -> Client:
    return replace(client, gateway=client.nodes.steady)


class BackgroundResponse:
    """A background response that a gateway has accepted, and the events that its reader has had."""

    def __init__(self, client: Client, id: str, text: str) -> None:
        self._client = client
        self._path = f"/v1/responses/{id}"
        self._text = text
        self._events: list[Any] = []

    @classmethod
    async def start(cls, client: Client, text: str) -> "BackgroundResponse":
        body = {"input": client.phrase(), "grammar": literal(text), "background": True}
        [queued] = await client.post("/v1/responses", body)
        return cls(client, queued["id"], text)

    @property
    def text_so_far(self) -> str:
        deltas = (each for each in self._events if each["type"] == "response.output_text.delta")
        return "".join(event["delta"] for event in deltas)

    async def fetch(self) -> Any:
        return await _on_steady(self._client).get(self._path)

    async def check(self) -> None:
        """Read the events on the other node if it is up, and require each of them exactly once."""
        client = self._client
        others = [gateway for gateway in client.nodes.living if gateway is not client.gateway]
        reader = replace(client, gateway=others[0] if others else client.nodes.steady)
        with suppress(CutOff):
            await self._read_rest(reader)
        if reader.gateway.was_killed:
            await self._read_rest(_on_steady(client))

        events = self._events
        expect([event["sequence_number"] for event in events], list(range(len(events))))
        expect([e["type"] for e in events if e["type"] in _ENDINGS], ["response.completed"])
        expect(self.text_so_far, self._text)
        response = await self.fetch()
        expect(events[-1]["response"], response)
        texts = [part["text"] for item in response["output"] for part in item["content"]]
        expect(texts, [self._text])

    async def _read_rest(self, reader: Client) -> None:
        query = {"stream": "true"}
        if self._events:
            query["starting_after"] = str(self._events[-1]["sequence_number"])
        async with reader.request("GET", self._path, params=query) as response:
            async for event in read_events(response):
                self._events.append(event)


@dataclass(frozen=True)
class Batch:
    """A batch that a gateway has accepted, and the reply that each of its lines must get."""

    client: Client
    id: str
    texts: list[str]

    @classmethod
    async def start(cls, client: Client) -> "Batch":
        texts = [f"{number} {client.phrase()}" for number in range(_BATCH_LINES)]
        messages = [{"role": "user", "content": "Go on."}]
        common = {"model": client.model, "messages": messages}
        lines = (
            json.dumps({"custom_id": str(number), "body": common | {"grammar": literal(text)}})
            for number, text in enumerate(texts)
        )
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", "\n".join(lines), filename="batch.jsonl")
        async with client.request("POST", "/v1/files", data=form) as response:
            file = await response.json()
        body = {"input_file_id": file["id"], "endpoint": _ENDPOINT}
        async with client.request("POST", "/v1/batches", json=body) as response:
            return cls(_on_steady(client), (await response.json())["id"], texts)

    async def fetch(self) -> Any:
        return await self.client.get(f"/v1/batches/{self.id}")

    async def check(self) -> None:
        """Wait for the batch's end, and require one right result for each line."""
        async with asyncio.timeout(_BATCH_SECONDS):
            while (batch := await self.fetch())["status"] == "in_progress":  # noqa: ASYNC110
                await asyncio.sleep(0.5)
        expect((batch["status"], batch["error_file_id"]), ("completed", None))
        n_lines = len(self.texts)
        expect(batch["request_counts"], {"total": n_lines, "completed": n_lines, "failed": 0})
        path = f"/v1/files/{batch['output_file_id']}/content"
        async with self.client.request("GET", path) as response:
            lines = [json.loads(line) async for line in response.content]
        results = [
            (int(line["custom_id"]), line["response"]["body"]["choices"][0]["message"]["content"])
            for line in lines
        ]
        expect(results, list(enumerate(self.texts)))


async def background(client: Client) -> None:
    response = await BackgroundResponse.start(client, client.phrase())
    await response.check()
