"""The loop of a worker that embeds or reranks. An input is decoded whole, beside as many as fit."""

import struct
import time
from typing import NamedTuple

from protocol.messages import Step
from protocol.model import ModelInfo
from protocol.results import Cancelled, Embedded, Failure, Ranked, Result
from protocol.tasks import Cancel, Embedding, Rerank, Task
from protocol.tokens import unpack
from worker.engine.engine import Engine
from worker.link import IDLE_SECONDS, GatewayLink


class _Input(NamedTuple):
    task: Embedding | Rerank
    tokens: list[int]


class EncoderLoop:
    def __init__(
        self, link: GatewayLink, engine: Engine, info: ModelInfo, batch_tokens: int
    ) -> None:
        self._link, self._engine, self._info, self._batch_tokens = link, engine, info, batch_tokens
        self._waiting: dict[int, _Input] = {}

    def step(self) -> None:
        tasks = self._link.receive(0 if self._waiting else IDLE_SECONDS)
        results = [result for task in tasks for result in self._admit(task)]
        batch, started = self._take_batch(), time.monotonic()
        if batch:
            outputs = self._engine.embed([tokens for _, tokens in batch], batch[0].task.scales)
            results += [
                _result(task, output) for (task, _), output in zip(batch, outputs, strict=True)
            ]
        if results:
            n_tokens = sum(len(tokens) for _, tokens in batch)
            self._link.send(
                Step(tuple(results), n_tokens=n_tokens, seconds=time.monotonic() - started)
            )

    def _admit(self, task: Task) -> list[Result]:
        if isinstance(task, Cancel):
            self._waiting = {id: own for id, own in self._waiting.items() if not task.ends(id)}
            return [Cancelled(task.id)]
        try:
            if not isinstance(task, Embedding | Rerank):
                raise ValueError(f"a worker that embeds takes no {type(task).__name__} task")
            tokens = unpack(task.tokens)
            self._engine.vocabulary.check(tokens)
            if not 0 < len(tokens) <= self._info.n_ctx:
                raise ValueError(f"an input must have 1 to {self._info.n_ctx} tokens")
        except ValueError as error:
            return [Failure(task.id, str(error), bad_input=True)]
        self._waiting[task.id] = _Input(task, tokens)
        return []

    def _take_batch(self) -> list[_Input]:
        """The oldest input, and the later ones that fit and use the same adapters."""
        batch: list[_Input] = []
        room = self._batch_tokens
        for waiting in self._waiting.values():
            if not batch or (
                len(waiting.tokens) <= room and waiting.task.scales == batch[0].task.scales
            ):
                batch.append(waiting)
                room -= len(waiting.tokens)
        for task, _ in batch:
            del self._waiting[task.id]
        return batch


def _result(task: Embedding | Rerank, output: bytes) -> Result:
    if isinstance(task, Embedding):
        return Embedded(task.id, output)
    return Ranked(task.id, struct.unpack("<f", output)[0])
