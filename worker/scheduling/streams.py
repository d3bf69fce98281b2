"""A batch of streams: which of them, and how many forced or drafted tokens each brings."""

from dataclasses import replace
from operator import attrgetter

from protocol.costs import Costs
from worker.engine.interface import Capabilities
from worker.engine.plan import Chunk
from worker.scheduling.sequence import Sequence
from worker.scheduling.shapes import BatchShape

_WIDTHS = (2, 4, 6, 8, 12, 16, 24, 32)  # few, so that graphs come round again
WIDEST = _WIDTHS[-1]
_FEW = 4  # streams, among which a long one is not slowed


def stream_chunks(
    streams: list[Sequence], costs: Costs, capabilities: Capabilities, n_free: int, n_last: int = 0
) -> list[Chunk]:
    """The batch that is expected to make the most tokens a second. No guess evicts a cache.

    `n_last` counts the tokens of the step before, whose graph may serve again.
    """
    streams = _in_one_pass(_of_like_length(streams, costs, capabilities), capabilities)
    wide = [s for s in streams if s.draft or len(s.tokens) - s.n_computed > 1]
    width, pads = (
        _best_width(streams, wide, costs, capabilities, n_free, n_last) if wide else (1, False)
    )
    if width == 1:
        return [
            Chunk(s.id, n := s.n_computed, [s.tokens[n]], int(n + 1 == len(s.tokens)))
            for s in streams
        ]
    chunks = []
    for s in streams:
        n_own, n_drafted = _parts(s, width, capabilities)
        tokens = s.tokens[s.n_computed : s.n_computed + n_own].tolist()
        tokens += s.draft.tokens[:n_drafted] if s.draft else []
        n_outputs = 1 + n_drafted if n_own == s.n_pending else 0
        chunks.append(Chunk(s.id, s.n_computed, tokens, n_outputs, (width - len(tokens)) * pads))
    return chunks


def wider_would_pay(
    streams: list[Sequence], costs: Costs, capabilities: Capabilities, n_free: int
) -> bool:
    """Than one token each, for streams of which some have yet to draw that."""
    wide = [_after_its_draw(s) for s in streams if s.draft or len(s.tokens) - s.n_computed > 1]
    if any(s.n_pending > WIDEST for s in wide):
        return True
    return bool(wide) and _best_width(streams, wide, costs, capabilities, n_free, 0)[0] > 1


def _after_its_draw(sequence: Sequence) -> Sequence:
    """A draft that was made before the draw begins with a guess at the token being drawn."""
    if sequence.n_pending or not (draft := sequence.draft):
        return sequence
    return replace(
        sequence, draft=draft._replace(tokens=draft.tokens[1:], chances=draft.chances[1:])
    )


def _of_like_length(
    streams: list[Sequence], costs: Costs, capabilities: Capabilities
) -> list[Sequence]:
    """Return the long streams or the short ones, if two passes are quicker than one for all.

    The group of the stream that has waited longest goes first.
    """
    if not (costs.cell_read and capabilities.unified and len(streams) > _FEW):
        return streams

    def seconds(group: list[Sequence]) -> float:
        n_cached = sum([s.n_computed for s in group])
        return (
            BatchShape()
            .plus(1, n_cached, len(group), group[0].n_computed)
            .seconds(costs, capabilities)
        )

    by_length = sorted(streams, key=attrgetter("n_computed"), reverse=True)
    n_long = sum([2 * s.n_computed > by_length[0].n_computed for s in streams])
    long, short = by_length[:n_long], by_length[n_long:]
    if not short or seconds(long) + seconds(short) + 2 * costs.reshape >= seconds(by_length):
        return streams
    return long if min(streams, key=attrgetter("last_step")) in long else short


def _in_one_pass(streams: list[Sequence], capabilities: Capabilities) -> list[Sequence]:
    """The one that has waited longest, and all that can go with it, by id."""
    most = min(capabilities.n_ubatch, capabilities.n_outputs)
    if not capabilities.unified:  # a pass takes only consecutive ids
        ids = {s.id for s in streams}
        low = high = min(streams, key=attrgetter("last_step")).id
        while high + 1 in ids and high + 1 - low < most:
            high += 1
        while low - 1 in ids and high + 1 - low < most:
            low -= 1
        streams = [s for s in streams if low <= s.id <= high]
    elif len(streams) > most:
        streams = sorted(streams, key=attrgetter("last_step"))[:most]
    return sorted(streams, key=attrgetter("id"))


def _parts(sequence: Sequence, width: int, capabilities: Capabilities) -> tuple[int, int]:
    """How many of its own tokens, and of its draft's, fit this width."""
    n_own, draft = min(sequence.n_pending or 1, width), sequence.draft
    n_drafted = (
        min(len(draft.tokens), min(width, capabilities.widest_guess) - n_own) if draft else 0
    )
    return n_own, n_drafted if draft and n_drafted >= draft.least else 0


def _best_width(
    streams: list[Sequence],
    wide: list[Sequence],
    costs: Costs,
    capabilities: Capabilities,
    n_free: int,
    n_last: int,
) -> tuple[int, bool]:
    """And whether narrower chunks are padded to it."""
    n, n_cached = len(streams), sum([s.n_computed for s in streams])
    longest = max([s.n_computed for s in streams])
    most_padded = min(capabilities.n_ctx - longest, capabilities.widest_guess)
    most_padded *= all(s.may_guess for s in streams)
    plain = BatchShape().plus(1, n_cached - sum(s.n_computed for s in wide), n - len(wide))
    best, choice = (
        n / BatchShape().plus(1, n_cached, n, longest).seconds(costs, capabilities),
        (1, False),
    )
    change = costs.reshape * (1 if n_last > n else 2)  # from plain steps, the way back counts too
    widest = max(sum(_parts(s, WIDEST, capabilities)) for s in wide)
    for width in [*(width for width in _WIDTHS if width < widest), widest]:
        gain, n_guesses, ragged = float(plain.n_tokens), 0, plain
        for s in wide:
            n_own, n_drafted = _parts(s, width, capabilities)
            gain += n_own + (sum(s.draft.chances[:n_drafted]) if s.draft else 0)
            n_guesses += n_drafted
            ragged = ragged.plus(n_own + n_drafted, s.n_computed)
        if n + n_guesses > capabilities.n_outputs:
            break
        shapes = {False: ragged}
        if width <= most_padded:
            shapes[True] = BatchShape().plus(width, n_cached, n, longest)
        for pads, shape in shapes.items():
            fits = shape.n_tokens <= (
                min(capabilities.n_ubatch, n_free) if pads or n_guesses else capabilities.n_ubatch
            )
            seconds = shape.seconds(costs, capabilities) + change * (shape.n_tokens != n_last)
            if fits and (rate := gain / seconds) > best:
                best, choice = rate, (width, pads)
    return choice
