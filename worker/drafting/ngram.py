"""N-gram drafting: find places in a text that end as the context does, and copy what follows."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from protocol.tokens import TOKEN_BYTES, common_prefix
from worker.drafting.acceptance import AcceptanceStats

_NGRAM_SIZES = (1, 2, 4, 12)  # the longer ones find good matches behind many poor ones
_MATCHES_PER_SIZE = 3
_MAX_COMPARED = 32  # tokens, when a new match is measured
_STRONG_LENGTH = 4  # a match that has held for this many tokens is looked for again after an edit
_MAX_EDIT = 32  # the most tokens that such an edit takes out, and the most that it puts in
# After at most this many tokens in place of one, as when a name is changed, the rest of the text
# counts as a match of this length.
_MAX_REPLACEMENT = 2
_WEIGHTS = [0.25 * length**1.2 for length in range(65)]  # the odds of a lone match, by its length


class NgramMatch(NamedTuple):
    """A place in a text that ends as the context does."""

    text: "array[int]"
    at: int  # the position of the token that it proposes
    length: int  # how many tokens before that one match


def match_at(text: "array[int]", at: int, context: "array[int]") -> NgramMatch:
    """Measure how far the text before `at` matches the end of the context."""
    limit = min(at, len(context), _MAX_COMPARED)
    n = 0
    while n < limit and text[at - 1 - n] == context[-1 - n]:
        n += 1
    return NgramMatch(text, at, n)


def find_matches(
    text: "array[int]", context: "array[int]", min_size: int, n_searched: int
) -> Iterator[NgramMatch]:
    """Return matches in a text's first `n_searched` tokens, the latest first.

    It needs no index, since a scan of the tokens costs far less than attending to them does.
    """
    packed = memoryview(text)[:n_searched].tobytes()
    positions = set[int]()
    for size in _NGRAM_SIZES:
        if size < min_size:
            continue
        ngram = context[-size:].tobytes()
        end = len(packed) - TOKEN_BYTES
        n_found = 0
        while n_found < _MATCHES_PER_SIZE and (start := packed.rfind(ngram, 0, end)) >= 0:
            end = start + len(ngram) - 1
            n_found += 1
            if start % TOKEN_BYTES == 0:
                positions.add((end + 1) // TOKEN_BYTES)
        if n_found < _MATCHES_PER_SIZE:  # a longer n-gram can have no other place
            break
    return (match_at(text, at, context) for at in sorted(positions, reverse=True))


class NgramCursor:
    """Drafts for one stream from one source's texts, and keeps its place there between steps."""

    def __init__(self, expected: "array[int] | None" = None, position: int = 0) -> None:
        """`expected` is a text that the context is likely to go on with, from `position`."""
        self._stats = AcceptanceStats()
        self._has_expected = bool(expected)
        self._followed = NgramMatch(expected, 0, _STRONG_LENGTH) if expected else None
        self._position = position  # the length of the context when `_followed` was chosen
        self._broken: NgramMatch | None = None  # where a strong match went wrong, in its text
        self._broken_at = 0  # the same place in the context

    def draft(
        self, context: "array[int]", found: Iterable[NgramMatch], max_tokens: int, min_chance: float
    ) -> tuple[list[int], list[float]]:
        """Let the matches vote on each next token, and return the tokens and their chances.

        A token's chance is that all up to it are right. The draft ends once it is `min_chance`.
        """
        self._stats.begin_draft(context)
        matches = list(self._continue_matches(context))
        # Lines that are alike must not outvote the next line of an expected text.
        if not (self._has_expected and matches and matches[0].length > 2 * _STRONG_LENGTH):
            matches = [*found, *matches]
        by_place = {(id(match.text), match.at): match for match in matches}
        matches = list(by_place.values())
        self._followed = None
        self._position = len(context)

        tokens: list[int] = []
        chances: list[float] = []
        chance = 1.0
        while len(tokens) < max_tokens and (winner := _vote(matches, len(tokens))):
            token, odds, matches = winner
            if not tokens or len(matches) > 1 or self._followed not in matches:
                self._followed = max(matches, key=lambda match: match.length)
            chance *= self._stats.add_token(token, odds)
            if chance <= min_chance:
                break
            tokens.append(token)
            chances.append(chance)
        return tokens, chances

    def _continue_matches(self, context: "array[int]") -> Iterator[NgramMatch]:
        """Yield the last match if it has held, and the places after an edit that broke one."""
        if self._followed and (new := context[self._position :]):
            text, at, length = self._followed
            n = common_prefix(new.tobytes(), text[at : at + len(new)].tobytes())
            if n == len(new):
                yield NgramMatch(text, at + n, length + n)
            elif length + n >= _STRONG_LENGTH:
                self._broken = NgramMatch(text, at + n, 0)
                self._broken_at = self._position + n
        if self._broken and len(context) <= self._broken_at + _MAX_EDIT:
            text, at, _ = self._broken
            with suppress(ValueError):  # the last token may not be there
                match = match_at(text, text.index(context[-1], at, at + _MAX_EDIT) + 1, context)
                yield match._replace(length=match.length + _STRONG_LENGTH - 1)
            if 0 < len(context) - self._broken_at <= _MAX_REPLACEMENT:
                yield NgramMatch(text, at + 1, _MAX_REPLACEMENT)


def _vote(matches: list[NgramMatch], depth: int) -> tuple[int, float, list[NgramMatch]] | None:
    """Return the likeliest token at `depth` in the draft, its odds, and the matches that agree."""
    # A negative id is part of an image, which no model writes.
    voters = [m for m in matches if m.at + depth < len(m.text) and m.text[m.at + depth] >= 0]
    if not voters:
        return None
    weights: dict[int, float] = {}
    for text, at, length in voters:
        weight = _WEIGHTS[min(length + depth, len(_WEIGHTS) - 1)]
        weights[text[at + depth]] = weights.get(text[at + depth], 0.0) + weight
    token = max(weights, key=weights.__getitem__)
    odds = weights[token] / (1 + sum(weights.values()) - weights[token])
    return token, odds, [m for m in voters if m.text[m.at + depth] == token]
