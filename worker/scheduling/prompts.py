"""Chunked prefill: choose which prompts go in a batch, and how many tokens of each."""

from protocol.costs import Costs
from protocol.media import MediaSpan
from worker.engine.interface import Capabilities
from worker.engine.plan import Chunk, EncodedSpan, Plan
from worker.scheduling.sequence import Sequence
from worker.scheduling.shapes import BatchShape, batch_seconds

_MIN_SAVING = 1 / 16  # a further prompt joins a batch only if that saves this share of its time


def max_chunk_tokens(sequence: Sequence, capabilities: Capabilities) -> int:
    """Return the most tokens in a prompt's next chunk.

    A chunk stops at the prompt's end, at its next checkpoint, and at the edge of a media span.
    """
    ends = [len(sequence.tokens), *sequence.checkpoints_due]
    if span := next(iter(sequence.spans), None):
        ends.append(span.end if sequence.current_span else span.offset)
    limit = capabilities.n_batch
    if sequence.scores_prompt:
        limit = min(capabilities.n_outputs_each, capabilities.n_ubatch)
    return min(min(ends) - sequence.n_computed, limit)


def prompt_chunks(
    prompts: list[Sequence], budget: int, costs: Costs, capabilities: Capabilities
) -> list[Chunk]:
    """Return the first prompt's chunk, and those of others that cost less beside it than alone."""
    first = _next_chunk(prompts[0], min(max_chunk_tokens(prompts[0], capabilities), budget))
    chunks = [first]
    shape = BatchShape().with_chunks(chunks)
    n_outputs = first.n_outputs
    for sequence in prompts[1:]:
        if sequence.current_span:
            continue
        n_left = min(budget, capabilities.n_ubatch) - shape.n_tokens
        n_wanted = max_chunk_tokens(sequence, capabilities)
        if not capabilities.mixes_widths:
            n_wanted = min(n_wanted, shape.width)
        # Part of a tile is computed slowly, so it is taken only if nothing more is to come.
        if n_left <= 0 or n_left < min(n_wanted, capabilities.tile):
            break
        # With separate caches, a pass takes only consecutive ids.
        if not capabilities.unified and all(abs(c.sequence - sequence.id) != 1 for c in chunks):
            continue
        chunk = _next_chunk(sequence, min(n_wanted, n_left))
        together = shape.with_chunks([chunk])
        so_far = shape.seconds(costs, capabilities)
        alone = batch_seconds([chunk], costs, capabilities)
        saving = so_far + alone - together.seconds(costs, capabilities)
        if saving > _MIN_SAVING * so_far and n_outputs + chunk.n_outputs <= capabilities.n_outputs:
            chunks.append(chunk)
            shape = together
            n_outputs += chunk.n_outputs
    return chunks


def span_plan(sequence: Sequence, span: MediaSpan, budget: int, capabilities: Capabilities) -> Plan:
    """Return the plan for a media span, which is decoded alone, and whole unless it is causal."""
    encoded = sequence.spans[span]
    assert encoded
    n = min(max_chunk_tokens(sequence, capabilities), budget) if encoded.causal else span.n_cells
    media = (EncodedSpan(sequence.id, span.offset, encoded),)
    return Plan([_next_chunk(sequence, n)], sequence.key.scales, media)


def _next_chunk(sequence: Sequence, n: int) -> Chunk:
    start = sequence.n_computed
    is_last = n == sequence.n_pending
    n_outputs = n if sequence.scores_prompt else int(is_last)
    return Chunk(sequence.id, start, sequence.tokens[start : start + n].tolist(), n_outputs)
