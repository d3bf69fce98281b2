"""Ask a worker's draft sources, and leave the best draft of each stream for the scheduler."""

import math
from collections import deque
from collections.abc import Iterable

from protocol.drafts import PastReply
from worker.drafting.proposer import DraftedStream, Proposer
from worker.engine.plan import Plan
from worker.scheduling.prices import Prices
from worker.scheduling.sequence import Sequence

_BUSY_CHANCE = 0.9  # nothing is drafted where a token must be likelier than this to pay
_PREFERENCE = 1.25  # a later source must promise this many times the tokens of an earlier one
_LOOKUPS_A_STEP = 8  # streams with nothing to copy take turns at the lookups, this many at a time
_REPLIES_A_STEP = 16  # how many past replies a step indexes
_MAX_QUEUED_REPLIES = 256


class Drafter:
    """All of a worker's draft sources, in order of preference. There may be none."""

    def __init__(self, proposers: list[Proposer]) -> None:
        self._proposers = proposers
        self.uses_device = any(proposer.uses_device for proposer in proposers)
        self._replies = deque[PastReply](maxlen=_MAX_QUEUED_REPLIES)

    def draft(self, streams: list[DraftedStream], prices: Prices) -> None:
        """Set each sequence's `draft` to the one that promises the most tokens, or to None."""
        period = math.ceil(prices.n_streams / _LOOKUPS_A_STEP)
        eligible = [stream for stream in streams if stream.max_tokens >= max(stream.min_tokens, 1)]
        due_for_lookup = [stream for stream in eligible if _is_lookup_due(stream, period)]
        for stream in streams:
            stream.sequence.draft = None
        if prices.min_chance >= _BUSY_CHANCE:
            return
        for proposer in self._proposers:
            asked = eligible if proposer.uses_device else due_for_lookup
            for stream, draft in zip(asked, proposer.propose(asked, prices), strict=True):
                if draft and len(draft.tokens) >= draft.min_tokens:
                    best = stream.sequence.draft
                    if not best or sum(draft.chances) > _PREFERENCE * sum(best.chances):
                        stream.sequence.draft = draft

    def observe_step(self, plan: Plan, sequences: list[Sequence]) -> None:
        for proposer in self._proposers:
            proposer.observe_step(plan, sequences)

    def queue_replies(self, replies: Iterable[PastReply]) -> None:
        self._replies += replies

    def index_replies(self) -> None:
        """Index a few of the queued replies, the latest ones. Call it while the device works."""
        if not self._replies:
            return
        n = min(_REPLIES_A_STEP, len(self._replies))
        latest = [self._replies.pop() for _ in range(n)]
        latest.reverse()
        for proposer in self._proposers:
            proposer.index_replies(latest)

    def clear(self) -> None:
        """Drop all that is held of tasks that have ended."""
        self._replies.clear()
        for proposer in self._proposers:
            proposer.clear()


def _is_lookup_due(stream: DraftedStream, period: int) -> bool:
    """Return True at a stream's first token, while it has a draft, and otherwise once a period."""
    if stream.sequence.draft or stream.n_generated <= 1:
        return True
    return (stream.n_generated + stream.sequence.slot) % period == 0
