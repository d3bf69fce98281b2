"""Choose which streams go in a decode batch, and how many forced or draft tokens each brings.

A stream is *wide* if it could bring more than one token. This module runs in every step, so its
loops over all streams spell `n_pending` out, and sum lists rather than generators.
"""

from dataclasses import replace
from operator import attrgetter

from protocol.costs import Costs
from worker.engine.interface import Capabilities
from worker.engine.plan import Chunk
from worker.scheduling.sequence import Sequence
from worker.scheduling.shapes import BatchShape

_WIDTHS = (2, 4, 6, 8, 12, 16, 24, 32)  # they are few, so that graphs can be used again
MAX_WIDTH = _WIDTHS[-1]
_FEW_STREAMS = 4  # among this many, a long stream is not slowed by the short ones


def stream_chunks(
    streams: list[Sequence], costs: Costs, capabilities: Capabilities, n_free: int, n_last: int
) -> list[Chunk]:
    """Return the batch that is expected to make the most tokens a second.

    Drafts and padding must fit the `n_free` cells, so they never evict a cache. `n_last` counts
    the tokens of the step before, whose graph may serve again.
    """
    streams = _select_by_length(streams, costs, capabilities)
    streams = _select_for_one_pass(streams, capabilities)
    wide = [s for s in streams if s.draft or len(s.tokens) - s.n_computed > 1]
    width, pads = _best_width(streams, wide, costs, capabilities, n_free, n_last)
    chunks = []
    if width == 1:
        for s in streams:
            n = s.n_computed
            chunks.append(Chunk(s.id, n, [s.tokens[n]], 1 if n + 1 == len(s.tokens) else 0))
        return chunks
    for s in streams:
        n_known, n_drafted = _split_width(s, width, capabilities)
        tokens = s.tokens[s.n_computed : s.n_computed + n_known].tolist()
        if s.draft:
            tokens += s.draft.tokens[:n_drafted]
        n_outputs = 1 + n_drafted if n_known == s.n_pending else 0
        n_padding = width - len(tokens) if pads else 0
        chunks.append(Chunk(s.id, s.n_computed, tokens, n_outputs, n_padding))
    return chunks


def wider_would_pay(
    streams: list[Sequence], costs: Costs, capabilities: Capabilities, n_free: int
) -> bool:
    """Return whether a wider batch beats one token a stream. Some may have yet to sample theirs."""
    wide = [_after_sampling(s) for s in streams if s.draft or len(s.tokens) - s.n_computed > 1]
    if any(s.n_pending > MAX_WIDTH for s in wide):
        return True
    width, _ = _best_width(streams, wide, costs, capabilities, n_free, n_last=0)
    return width > 1


def _after_sampling(sequence: Sequence) -> Sequence:
    """Return the sequence without its first draft token, if that one is being sampled now."""
    draft = sequence.draft
    if sequence.n_pending or not draft:
        return sequence
    rest = draft._replace(tokens=draft.tokens[1:], chances=draft.chances[1:])
    return replace(sequence, draft=rest)


def _select_by_length(
    streams: list[Sequence], costs: Costs, capabilities: Capabilities
) -> list[Sequence]:
    """Return the long streams or the short ones, if two passes are quicker than one for all.

    The group of the stream that has waited longest goes first.
    """
    if not (costs.cell_read and capabilities.unified and len(streams) > _FEW_STREAMS):
        return streams

    def seconds(group: list[Sequence]) -> float:
        n_cached = sum([s.n_computed for s in group])
        shape = BatchShape().plus(1, n_cached, len(group), group[0].n_computed)
        return shape.seconds(costs, capabilities)

    by_length = sorted(streams, key=attrgetter("n_computed"), reverse=True)
    long = [s for s in by_length if 2 * s.n_computed > by_length[0].n_computed]
    short = by_length[len(long) :]
    if not short or seconds(long) + seconds(short) + 2 * costs.reshape >= seconds(by_length):
        return streams
    return long if min(streams, key=attrgetter("last_step")) in long else short


def _select_for_one_pass(streams: list[Sequence], capabilities: Capabilities) -> list[Sequence]:
    """Return the stream that has waited longest and all that fit in its pass, sorted by id."""
    limit = min(capabilities.n_ubatch, capabilities.n_outputs)
    if not capabilities.unified:  # a pass takes only consecutive ids
        ids = {s.id for s in streams}
        low = high = min(streams, key=attrgetter("last_step")).id
        while high + 1 in ids and high + 1 - low < limit:
            high += 1
        while low - 1 in ids and high + 1 - low < limit:
            low -= 1
        streams = [s for s in streams if low <= s.id <= high]
    elif len(streams) > limit:
        streams = sorted(streams, key=attrgetter("last_step"))[:limit]
    return sorted(streams, key=attrgetter("id"))


def _split_width(sequence: Sequence, width: int, capabilities: Capabilities) -> tuple[int, int]:
    """Return how many known tokens, and how many draft tokens, a chunk of this width takes."""
    n_known = min(sequence.n_pending or 1, width)
    draft = sequence.draft
    if not draft:
        return n_known, 0
    n_drafted = min(len(draft.tokens), min(width, capabilities.max_draft_width) - n_known)
    return n_known, n_drafted if n_drafted >= draft.min_tokens else 0


def _best_width(
    streams: list[Sequence],
    wide: list[Sequence],
    costs: Costs,
    capabilities: Capabilities,
    n_free: int,
    n_last: int,
) -> tuple[int, bool]:
    """Return the width that makes the most tokens a second, and whether to pad chunks to it."""
    best = (1, False)
    if not wide:
        return best
    n = len(streams)
    n_cached = sum([s.n_computed for s in streams])
    longest = max([s.n_computed for s in streams])
    best_rate = n / BatchShape().plus(1, n_cached, n, longest).seconds(costs, capabilities)

    may_pad = all(s.may_draft for s in streams)
    max_padded = min(capabilities.n_ctx - longest, capabilities.max_draft_width)
    narrow = BatchShape().plus(1, n_cached - sum(s.n_computed for s in wide), n - len(wide))
    # After plain steps, a wide one changes the graph's shape twice: there and back.
    reshape_seconds = costs.reshape if n_last > n else 2 * costs.reshape
    widest = max(sum(_split_width(s, MAX_WIDTH, capabilities)) for s in wide)
    for width in [width for width in _WIDTHS if width < widest] + [widest]:
        n_expected = float(narrow.n_tokens)
        n_all_drafted = 0
        unpadded = narrow
        for s in wide:
            n_known, n_drafted = _split_width(s, width, capabilities)
            n_expected += n_known + (sum(s.draft.chances[:n_drafted]) if s.draft else 0)
            n_all_drafted += n_drafted
            unpadded = unpadded.plus(n_known + n_drafted, s.n_computed)
        if n + n_all_drafted > capabilities.n_outputs:
            break
        shapes = [(False, unpadded)]
        if may_pad and width <= max_padded:
            shapes.append((True, BatchShape().plus(width, n_cached, n, longest)))
        for pads, shape in shapes:
            would_evict = (pads or n_all_drafted > 0) and shape.n_tokens > n_free
            if would_evict or shape.n_tokens > capabilities.n_ubatch:
                continue
            seconds = shape.seconds(costs, capabilities)
            if shape.n_tokens != n_last:
                seconds += reshape_seconds
            if n_expected / seconds > best_rate:
                best_rate = n_expected / seconds
                best = (width, pads)
    return best
