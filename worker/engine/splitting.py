"""When a step on a CPU is quicker as several batches than as one.

In a shared cache, llama.cpp lets each sequence attend to its own cells only if all bring equally
many tokens. In any other batch, every token is also checked against the cells of all the others.
"""

from collections.abc import Sequence

from worker.engine.plan import Chunk

_WEIGHTS_A_CHECK = 10  # a batch reads this many weights in the time that one head checks one cell


def checks_worth_a_batch(n_params: int, n_heads: int, n_layers: int) -> int:
    return n_params // (_WEIGHTS_A_CHECK * max(n_heads * n_layers, 1))


def split(chunks: Sequence[Chunk], most_checks: int) -> list[list[Chunk]]:
    """Chunks of one length stay together. Lengths share a batch while that takes few checks."""
    by_length: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        by_length.setdefault(len(chunk.tokens), []).append(chunk)
    batches: list[list[Chunk]] = []
    for length in sorted(by_length):
        if batches and _checks(batches[-1] + by_length[length]) <= most_checks:
            batches[-1] += by_length[length]
        else:
            batches.append(by_length[length])
    return batches


def _checks(chunks: Sequence[Chunk]) -> int:
    sizes = [(len(chunk.tokens), chunk.position + len(chunk.tokens)) for chunk in chunks]
    n_cells = sum(own for _, own in sizes)
    return sum(n_tokens * (n_cells - own) for n_tokens, own in sizes)
