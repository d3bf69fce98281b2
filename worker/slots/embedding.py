"""The main loop of a worker that embeds, reranks or classifies."""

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
from worker.engine.plan import EncodedSpan, SpanEmbeddings
from worker.link import IDLE_SECONDS, GatewayLink
from worker.scheduling.sequence import token_array
from worker.slots.background import Background
from worker.slots.media import MediaEncoder
from worker.slots.spans import strip_spans


class _Input(NamedTuple):
    task: Embedding | Rerank
    tokens: list[int]
    spans: dict[MediaSpan, SpanEmbeddings]


class EmbeddingLoop:
    """Runs embedding and rerank tasks. Each input is decoded whole, beside as many as fit."""

    def __init__(
        self,
        link: GatewayLink,
        engine: Engine,
        info: ModelInfo,
        batch_tokens: int,
        encoder: MediaEncoder | None = None,
    ) -> None:
        self._link = link
        self._engine = engine
        self._info = info
        self._batch_tokens = batch_tokens
        self._waiting: dict[int, _Input] = {}  # by task id
        self._encoder = encoder
        self._background = Background(1)

    def step(self) -> None:
        """Take in new tasks, run one batch, and send the results."""
        tasks = self._link.receive(0 if self._waiting else IDLE_SECONDS, self._background.wakeup_fd)
        results = [result for task in tasks for result in self._admit(task)]
        results += self._queue_encoded()
        batch = self._take_batch()
        started_at = time.monotonic()
        if batch:
            results += self._run_batch(batch)
        if results:
            n_tokens = sum(len(item.tokens) for item in batch)
            seconds = time.monotonic() - started_at
            self._link.send(Step(tuple(results), n_tokens=n_tokens, seconds=seconds))

    def _run_batch(self, batch: list[_Input]) -> list[Result]:
        media = tuple(
            EncodedSpan(sequence, span.offset, encoded)
            for sequence, item in enumerate(batch)
            for span, encoded in item.spans.items()
        )
        with self._encoder.turns.for_loop() if self._encoder else nullcontext():
            outputs = self._engine.embed(
                [item.tokens for item in batch], batch[0].task.scales, media
            )
        return [_to_result(item.task, out) for item, out in zip(batch, outputs, strict=True)]

    def _admit(self, task: Task) -> list[Result]:
        """Queue or cancel an input, and return the results that are known at once."""
        if isinstance(task, Cancel):
            self._waiting = {id: item for id, item in self._waiting.items() if not task.ends(id)}
            self._background.cancel(task.ends)
            return [Cancelled(task.id)]
        try:
            if not isinstance(task, Embedding | Rerank):
                raise ValueError(f"a worker that embeds takes no {type(task).__name__} task")
            tokens = token_array(task.tokens)
            self._engine.vocabulary.check(strip_spans(tokens, task.media, self._info.projector))
            if not 0 < len(tokens) <= self._info.n_ctx:
                raise ValueError(f"an input must have 1 to {self._info.n_ctx} tokens")
        except ValueError as error:
            return [Failure(task.id, str(error), bad_input=True)]
        item = _Input(task, tokens.tolist(), {})
        if task.media:
            self._background.start(task.id, partial(self._encode_media, item), self._enqueue)
        else:
            self._enqueue(item)
        return []

    def _enqueue(self, item: _Input) -> None:
        self._waiting[item.task.id] = item

    def _encode_media(self, item: _Input) -> _Input:
        assert self._encoder
        for file in item.task.media:
            item.spans.update(self._encoder.encode(file, file.spans, item.task.salt, lambda: True))
        return item

    def _queue_encoded(self) -> list[Result]:
        """Queue the inputs whose media are encoded, and return any failures."""
        failures: list[Result] = []
        for id, apply in self._background.take_finished():
            try:
                apply()
            except (ValueError, OSError) as error:
                failures.append(Failure(id, str(error), bad_input=isinstance(error, ValueError)))
        return failures

    def _take_batch(self) -> list[_Input]:
        """Take the oldest input, and the later ones that fit and use the same adapters."""
        batch: list[_Input] = []
        budget = self._batch_tokens
        for item in self._waiting.values():
            if batch and (len(item.tokens) > budget or item.task.scales != batch[0].task.scales):
                continue
            batch.append(item)
            budget -= len(item.tokens)
        for item in batch:
            del self._waiting[item.task.id]
        return batch


def _to_result(task: Embedding | Rerank, output: bytes) -> Result:
    if isinstance(task, Embedding):
        return Embedded(task.id, output)
    outputs = struct.unpack(f"<{len(output) // 4}f", output)
    return Ranked(task.id, outputs[0], outputs)
