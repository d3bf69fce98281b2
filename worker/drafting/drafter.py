"""Ask a worker's sources, and leave the best draft of each stream for the scheduler."""

import math
from collections import deque
from collections.abc import Iterable

from protocol.drafts import PastReply
from worker.drafting.proposer import DraftedStream, Proposer
from worker.engine.plan import Plan
from worker.scheduling.prices import Prices
from worker.scheduling.sequence import Sequence

_FULL = 0.9  # where a guess must be likelier than this to pay, none is made
_PREFERENCE = 1.25  # how much more a later source must promise
_LOOKS_A_STEP = 8  # streams with nothing to copy take turns at the lookups, so many at a time
_LEARNT_A_STEP = 16  # replies
_UNLEARNT = 256  # of which no more wait


class Drafter:
    def __init__(self, sources: list[Proposer]) -> None:
        """In order of preference. There may be none."""
        self._sources = sources
        self.uses_device = any(source.uses_device for source in sources)
        self._unlearnt = deque[PastReply](maxlen=_UNLEARNT)

    def draft(self, streams: list[DraftedStream], prices: Prices) -> None:
        period = math.ceil(prices.n_streams / _LOOKS_A_STEP)
        able = [stream for stream in streams if stream.longest >= max(stream.least, 1)]
        looking = [stream for stream in able if _looks(stream, period)]
        for stream in streams:
            stream.sequence.draft = None
        for source in self._sources if prices.least_chance < _FULL else ():
            asked = able if source.uses_device else looking
            for stream, draft in zip(asked, source.draft(asked, prices), strict=True):
                if draft and len(draft.tokens) >= draft.least:
                    held = stream.sequence.draft
                    if not held or sum(draft.chances) > _PREFERENCE * sum(held.chances):
                        stream.sequence.draft = draft

    def follow(self, plan: Plan, sequences: list[Sequence]) -> None:
        for source in self._sources:
            source.follow(plan, sequences)

    def hear(self, replies: Iterable[PastReply]) -> None:
        self._unlearnt += replies

    def study(self) -> None:
        """A little at a time, while the device works. The latest replies are wanted first."""
        if self._unlearnt:
            latest = [self._unlearnt.pop() for _ in range(min(_LEARNT_A_STEP, len(self._unlearnt)))]
            for source in self._sources:
                source.learn(latest[::-1])

    def forget(self) -> None:
        self._unlearnt.clear()
        for source in self._sources:
            source.forget()


def _looks(stream: DraftedStream, period: int) -> bool:
    """Always at its first token, and while it has something to copy."""
    sequence, n = stream.sequence, stream.drafted_at
    return bool(sequence.draft) or n <= 1 or not (n + sequence.slot) % period
