"""A batch of prompts: how much of which."""

from protocol.costs import Costs
from protocol.media import MediaSpan
from worker.engine.interface import Capabilities
from worker.engine.plan import Chunk, EncodedSpan, Plan
from worker.scheduling.sequence import Sequence
from worker.scheduling.shapes import BatchShape

_LEAST_SAVING = 1 / 16  # of a step; for less, a prompt does not wait for the one after it


def tokens_within(seconds: float, first: Sequence, costs: Costs) -> int:
    return int(seconds / costs.computing(first.n_computed, first.n_computed + 1))


def in_whole_units(n: int, capabilities: Capabilities) -> int:
    """Rounded down to passes or tiles, and up to one tile."""
    unit = capabilities.n_ubatch if n >= capabilities.n_ubatch else capabilities.tile
    return max(n // unit, 1) * unit


def ahead(sequence: Sequence, capabilities: Capabilities) -> int:
    """How far a prompt may go in one chunk: to its end, its next checkpoint, or a span's edge."""
    ends = [len(sequence.tokens), *sequence.marks]
    if span := next(iter(sequence.spans), None):
        ends.append(span.end if sequence.span_due else span.offset)
    most = (
        min(capabilities.n_outputs_each, capabilities.n_ubatch)
        if sequence.scores_prompt
        else capabilities.n_batch
    )
    return min(min(ends) - sequence.n_computed, most)


def prompt_chunks(
    prompts: list[Sequence], budget: int, costs: Costs, capabilities: Capabilities
) -> list[Chunk]:
    """As much of the first as may be, and those after it that are cheaper beside it than alone."""
    chunks = [_chunk(prompts[0], min(ahead(prompts[0], capabilities), budget))]
    shape, n_outputs = BatchShape().with_chunks(chunks), chunks[0].n_outputs
    for sequence in (s for s in prompts[1:] if not s.span_due):
        left, wanted = (
            min(budget, capabilities.n_ubatch) - shape.n_tokens,
            ahead(sequence, capabilities),
        )
        wanted = wanted if capabilities.mixes_widths else min(wanted, shape.width)
        # Part of a tile is computed slowly, unless nothing more is to come.
        if left <= 0 or left < min(wanted, capabilities.tile):
            break
        chunk = _chunk(sequence, min(wanted, left))
        if not (
            capabilities.unified or any(abs(other.sequence - sequence.id) == 1 for other in chunks)
        ):
            continue
        together, alone = (own.with_chunks([chunk]) for own in (shape, BatchShape()))
        so_far = shape.seconds(costs, capabilities)
        saving = so_far + alone.seconds(costs, capabilities) - together.seconds(costs, capabilities)
        if (
            saving > _LEAST_SAVING * so_far
            and n_outputs + chunk.n_outputs <= capabilities.n_outputs
        ):
            chunks.append(chunk)
            shape, n_outputs = together, n_outputs + chunk.n_outputs
    return chunks


def awaits_encoding(sequence: Sequence) -> bool:
    return (span := sequence.span_due) is not None and not sequence.spans[span]


def span_plan(sequence: Sequence, span: MediaSpan, budget: int, capabilities: Capabilities) -> Plan:
    """Media are decoded alone."""
    encoded = sequence.spans[span]
    assert encoded
    n = min(ahead(sequence, capabilities), budget) if encoded.causal else span.n_cells
    media = (EncodedSpan(sequence.id, span.offset, encoded),)
    return Plan([_chunk(sequence, n)], sequence.key.scales, media)


def _chunk(sequence: Sequence, n: int) -> Chunk:
    start = sequence.n_computed
    n_outputs = n if sequence.scores_prompt else int(n == sequence.n_pending)
    return Chunk(sequence.id, start, sequence.tokens[start : start + n].tolist(), n_outputs)
