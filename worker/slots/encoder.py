"""The loop of a worker that embeds or reranks. An input is decoded whole, beside as many as fit."""

import struct
import time
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from protocol.media import MediaSpan
from protocol.messages import Step
from protocol.model import ModelInfo
from protocol.results import Cancelled, Embedded, Failure, Ranked, Result
from protocol.tasks import Cancel, Embedding, Rerank, Task
from worker.engine.engine import Engine
from worker.engine.plan import Encoded, EncodedSpan
from worker.link import IDLE_SECONDS, GatewayLink
from worker.scheduling.sequence import token_array
from worker.slots.background import Background
from worker.slots.media import MediaEncoder
from worker.slots.spans import text_of


class _Input(NamedTuple):
    task: Embedding | Rerank
    tokens: list[int]
    spans: dict[MediaSpan, Encoded]


class EncoderLoop:
    def __init__(
        self,
        link: GatewayLink,
        engine: Engine,
        info: ModelInfo,
        batch_tokens: int,
        encoder: MediaEncoder | None = None,
    ) -> None:
        self._link, self._engine, self._info, self._batch_tokens = link, engine, info, batch_tokens
        self._waiting: dict[int, _Input] = {}
        self._encoder = encoder
        self._background = Background(1)

    def step(self) -> None:
        tasks = self._link.receive(0 if self._waiting else IDLE_SECONDS, self._background.bell)
        results = [result for task in tasks for result in self._admit(task)]
        results += self._take_encoded()
        batch, started = self._take_batch(), time.monotonic()
        if batch:
            media = tuple(
                EncodedSpan(sequence, span.offset, encoded)
                for sequence, own in enumerate(batch)
                for span, encoded in own.spans.items()
            )
            inputs = [own.tokens for own in batch]
            with self._encoder.turns.for_loop() if self._encoder else nullcontext():
                outputs = self._engine.embed(inputs, batch[0].task.scales, media)
            results += [_result(own.task, out) for own, out in zip(batch, outputs, strict=True)]
        if results:
            n_tokens = sum(len(own.tokens) for own in batch)
            self._link.send(
                Step(tuple(results), n_tokens=n_tokens, seconds=time.monotonic() - started)
            )

    def _admit(self, task: Task) -> list[Result]:
        if isinstance(task, Cancel):
            self._waiting = {id: own for id, own in self._waiting.items() if not task.ends(id)}
            self._background.abandon(task.ends)
            return [Cancelled(task.id)]
        try:
            if not isinstance(task, Embedding | Rerank):
                raise ValueError(f"a worker that embeds takes no {type(task).__name__} task")
            tokens = token_array(task.tokens)
            self._engine.vocabulary.check(text_of(tokens, task.media, self._info.projector))
            if not 0 < len(tokens) <= self._info.n_ctx:
                raise ValueError(f"an input must have 1 to {self._info.n_ctx} tokens")
        except ValueError as error:
            return [Failure(task.id, str(error), bad_input=True)]
        own = _Input(task, tokens.tolist(), {})
        if task.media:
            self._background.start(task.id, partial(self._encode, own), self._enqueue)
        else:
            self._enqueue(own)
        return []

    def _enqueue(self, own: _Input) -> None:
        self._waiting[own.task.id] = own

    def _encode(self, own: _Input) -> _Input:
        assert self._encoder
        for file in own.task.media:
            own.spans.update(self._encoder.encode(file, file.spans, own.task.salt, lambda: True))
        return own

    def _take_encoded(self) -> list[Result]:
        failures: list[Result] = []
        for id, apply in self._background.finished():
            try:
                apply()
            except (ValueError, OSError) as error:
                failures.append(Failure(id, str(error), bad_input=isinstance(error, ValueError)))
        return failures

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
        for own in batch:
            del self._waiting[own.task.id]
        return batch


def _result(task: Embedding | Rerank, output: bytes) -> Result:
    if isinstance(task, Embedding):
        return Embedded(task.id, output)
    return Ranked(task.id, struct.unpack("<f", output)[0])
