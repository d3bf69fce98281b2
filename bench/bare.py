"""The baseline: the engine in a plain loop, with no server and no sampling beyond argmax."""

import time
from collections.abc import Generator, Sequence
from typing import NamedTuple

from protocol.launch.spec import WorkerSpec
from worker.engine.engine import Engine
from worker.engine.plan import Chunk, Plan


class BareRequest(NamedTuple):
    """A prompt, and how many tokens to generate for it."""

    prompt: str
    n_tokens: int


def decode(spec: WorkerSpec, clients: Sequence[Sequence[BareRequest]]) -> float:
    """Return the seconds taken to answer all clients. Each sends its requests one after another."""
    engine = Engine(spec, spec.path, drafts=True)  # whole rows, in a batch of any shape
    engine.warm_up()
    # Clients that end first get the last sequence ids, so that no batch has a gap in its ids.
    ordered = sorted(clients, key=lambda requests: -sum(request.n_tokens for request in requests))
    streams = [_chunks(engine, sequence, requests) for sequence, requests in enumerate(ordered)]
    started = time.perf_counter()
    chunks = [next(stream) for stream in streams]
    while chunks:
        engine.launch(Plan(chunks, ()))
        outputs = engine.collect()
        following = (
            streams[chunk.sequence].send(int(outputs.row(row).argmax()))
            for row, chunk in enumerate(chunks)
        )
        chunks = [chunk for chunk in following if chunk.tokens]
    return time.perf_counter() - started


def _chunks(
    engine: Engine, sequence: int, requests: Sequence[BareRequest]
) -> Generator[Chunk, int, None]:
    """Yield one client's chunks, and receive the token sampled from each. The last is empty."""
    for prompt, n_tokens in requests:
        engine.cache.clear(sequence)
        position = 0
        tokens = engine.vocabulary.tokenize(prompt, add_special=True)
        for _ in range(n_tokens):
            token = yield Chunk(sequence, position, tokens, 1)
            position += len(tokens)
            tokens = [token]
    yield Chunk(sequence, 0, [], 0)
