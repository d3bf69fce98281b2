"""The n-gram draft sources: a client's prediction, the request's own text, and earlier replies."""

from abc import abstractmethod
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from protocol.drafts import DraftSource, PastReply
from protocol.tokens import count
from worker.drafting.ngram import NgramCursor, NgramMatch, find_matches
from worker.drafting.proposer import DraftedStream, Proposer
from worker.drafting.suffix_index import SuffixIndex
from worker.scheduling.prices import Prices
from worker.scheduling.sequence import Draft, token_array, without_spans

_UNIGRAM_CHANCE = 0.2  # a match of one token is rarely right more often than this
_SEARCH_MARGIN = 8192  # a prediction is searched this many tokens beyond twice the reply so far


class Lookup(Proposer):
    """A source that copies its drafts from some text. A subclass says where to search."""

    def __init__(self) -> None:
        self._cursors = WeakKeyDictionary[DraftedStream, NgramCursor]()

    def propose(self, streams: list[DraftedStream], prices: Prices) -> list[Draft | None]:
        min_chance = prices.min_chance
        min_size = 1 if min_chance < _UNIGRAM_CHANCE else 2
        return [self._draft(stream, min_chance, min_size) for stream in streams]

    def _draft(self, stream: DraftedStream, min_chance: float, min_size: int) -> Draft | None:
        found = self._search(stream, min_size)
        if found is None:
            return None
        cursor = self._cursors.get(stream)
        if cursor is None:
            cursor = self._cursors[stream] = self._create_cursor(stream)
        tokens, chances = cursor.draft(stream.sequence.tokens, found, stream.max_tokens, min_chance)
        return Draft(tokens, chances, self.source, stream.min_tokens) if tokens else None

    def _create_cursor(self, stream: DraftedStream) -> NgramCursor:
        return NgramCursor()

    @abstractmethod
    def _search(self, stream: DraftedStream, min_size: int) -> Iterable[NgramMatch] | None:
        """Return the matches for a stream's context, or None if there is no text to search."""


class PredictionLookup(Lookup):
    """Drafts from the reply that the client predicts."""

    source = DraftSource.PREDICTION

    def _create_cursor(self, stream: DraftedStream) -> NgramCursor:
        return NgramCursor(stream.prediction, count(stream.task.tokens))

    def _search(self, stream: DraftedStream, min_size: int) -> Iterable[NgramMatch] | None:
        if not stream.prediction:
            return None
        n_searched = 2 * stream.n_generated + _SEARCH_MARGIN
        return find_matches(stream.prediction, stream.sequence.tokens, min_size, n_searched)


class ContextLookup(Lookup):
    """Drafts from the request's own prompt and output, which is known as prompt lookup."""

    source = DraftSource.CONTEXT

    def _search(self, stream: DraftedStream, min_size: int) -> Iterable[NgramMatch]:
        context = stream.sequence.tokens
        return find_matches(context, context, min_size, len(context))


class ReplyLookup(Lookup):
    """Drafts from earlier replies that have the same owner and cache salt."""

    source = DraftSource.REPLIES

    def __init__(self, n_vocab: int) -> None:
        super().__init__()
        self._index = SuffixIndex()
        self._n_vocab = n_vocab

    def index_replies(self, replies: list[PastReply]) -> None:
        for reply in replies:
            tokens = without_spans(token_array(reply.tokens))
            if tokens and max(tokens) < self._n_vocab:  # or else it is of a model since replaced
                self._index.add((reply.owner, reply.salt), tokens)

    def clear(self) -> None:
        self._index.clear()

    def _search(self, stream: DraftedStream, min_size: int) -> Iterable[NgramMatch]:
        scope = (stream.task.owner, stream.task.salt)
        return self._index.find_matches(scope, stream.sequence.tokens)
