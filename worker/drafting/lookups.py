"""The sources that copy: from a prediction, from the request's own text, from earlier replies."""

from abc import abstractmethod
from collections.abc import Iterable
from collections.abc import Sequence as Several
from weakref import WeakKeyDictionary

from protocol.drafts import DraftSource, PastReply
from protocol.tokens import count
from worker.drafting.index import SuffixIndex
from worker.drafting.leads import Copier, NgramMatch, leads_in
from worker.drafting.proposer import DraftedStream, Proposer
from worker.scheduling.prices import Prices
from worker.scheduling.sequence import Draft, token_array, without_spans

_LONG_SHOT = 0.2  # a match of one token is rarely right more often
_SKIPPED = 8192  # tokens of a prediction that are searched, beyond twice the reply so far


class Lookup(Proposer):
    name: DraftSource

    def __init__(self) -> None:
        self._copiers = WeakKeyDictionary[DraftedStream, Copier]()

    def draft(self, streams: list[DraftedStream], prices: Prices) -> list[Draft | None]:
        floor = prices.least_chance
        shortest = 1 if floor < _LONG_SHOT else 2
        return [self._draft(stream, floor, shortest) for stream in streams]

    def _draft(self, stream: DraftedStream, floor: float, shortest: int) -> Draft | None:
        if (leads := self._leads(stream, shortest)) is None:
            return None
        if not (copier := self._copiers.get(stream)):
            copier = self._copiers[stream] = self._copier(stream)
        tokens, chances = copier.guess(stream.sequence.tokens, leads, stream.longest, floor)
        return Draft(tokens, chances, self.name, stream.least) if tokens else None

    def _copier(self, stream: DraftedStream) -> Copier:
        return Copier()

    @abstractmethod
    def _leads(self, stream: DraftedStream, shortest: int) -> Iterable[NgramMatch] | None:
        """None if it has no text for this stream."""


class PredictionLookup(Lookup):
    name = DraftSource.PREDICTION

    def _copier(self, stream: DraftedStream) -> Copier:
        return Copier(stream.prediction, count(stream.task.tokens))

    def _leads(self, stream: DraftedStream, shortest: int) -> Iterable[NgramMatch] | None:
        text, reach = stream.prediction, 2 * stream.drafted_at + _SKIPPED
        return leads_in(text, stream.sequence.tokens, shortest, reach) if text else None


class ContextLookup(Lookup):
    name = DraftSource.CONTEXT

    def _leads(self, stream: DraftedStream, shortest: int) -> Iterable[NgramMatch]:
        context = stream.sequence.tokens
        return leads_in(context, context, shortest, len(context))


class ReplyLookup(Lookup):
    name = DraftSource.REPLIES

    def __init__(self, n_vocab: int) -> None:
        super().__init__()
        self._index, self._n_vocab = SuffixIndex(), n_vocab

    def learn(self, replies: Several[PastReply]) -> None:
        for reply in replies:
            tokens = without_spans(token_array(reply.tokens))
            if tokens and max(tokens) < self._n_vocab:  # or else it is of a model since replaced
                self._index.add((reply.owner, reply.salt), tokens)

    def forget(self) -> None:
        self._index.clear()

    def _leads(self, stream: DraftedStream, shortest: int) -> Iterable[NgramMatch]:
        return self._index.leads((stream.task.owner, stream.task.salt), stream.sequence.tokens)
