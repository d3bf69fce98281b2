"""The floor: the engine in a plain loop, with no server and no sampling beyond argmax."""

import time
from collections.abc import Generator, Sequence
from typing import NamedTuple

from protocol.launch.spec import Spec
from worker.engine.engine import Engine
from worker.engine.plan import Chunk, Plan


class Ask(NamedTuple):
    prompt: str
    n_tokens: int


def decode(spec: Spec, clients: Sequence[Sequence[Ask]]) -> float:
    """Seconds to answer all clients, each of which asks again as soon as it has its answer."""
    engine = Engine(spec, spec.path, drafts=True)  # whole rows, in a batch of any shape
    engine.warm_up()
    # Those that end first get the last sequence ids, so that no batch has a gap in its ids.
    ordered = sorted(clients, key=lambda asks: -sum(ask.n_tokens for ask in asks))
    streams = [_chunks(engine, sequence, asks) for sequence, asks in enumerate(ordered)]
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


def _chunks(engine: Engine, sequence: int, asks: Sequence[Ask]) -> Generator[Chunk, int, None]:
    """It is sent the token that follows each chunk. Its last chunk is empty."""
    for prompt, n_tokens in asks:
        engine.cache.clear(sequence)
        position, tokens = 0, engine.vocabulary.tokenize(prompt, add_special=True)
        for _ in range(n_tokens):
            token = yield Chunk(sequence, position, tokens, 1)
            position, tokens = position + len(tokens), [token]
    yield Chunk(sequence, 0, [], 0)
