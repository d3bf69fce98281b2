"""Drafts by copying. A lead is a place in some text that ends as the context does; leads vote."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from protocol.tokens import TOKEN_BYTES, common_prefix
from worker.drafting.record import AcceptanceStats

_SUFFIXES = (1, 2, 4, 12)  # tokens; the longer ones find good places behind many poor ones
_EACH = 3  # places for a suffix
_LOOK_BACK = 32
_FIRM = 4  # a lead that has held for so many tokens is looked for again after an edit,
_EDIT = 32  # if that takes out and puts in no more than so many
_NAME = 2  # most tokens in place of one; the text goes on then as after a match of so many
_WEIGHTS = [0.25 * length**1.2 for length in range(65)]  # the odds of a lone lead, by its length


class NgramMatch(NamedTuple):
    text: "array[int]"
    at: int  # the position of its guess
    length: int  # of its match


def lead_at(text: "array[int]", at: int, context: "array[int]") -> NgramMatch:
    n, most = 0, min(at, len(context), _LOOK_BACK)
    while n < most and text[at - 1 - n] == context[-1 - n]:
        n += 1
    return NgramMatch(text, at, n)


def leads_in(
    text: "array[int]", context: "array[int]", shortest: int, reach: int
) -> Iterator[NgramMatch]:
    """By a scan of its first `reach` tokens, which costs far less than attending to them does."""
    packed, found = memoryview(text)[:reach].tobytes(), set[int]()
    for n in _SUFFIXES:
        if n < shortest:
            continue
        suffix, end, n_places = context[-n:].tobytes(), len(packed) - TOKEN_BYTES, 0
        while n_places < _EACH and (start := packed.rfind(suffix, 0, end)) >= 0:
            end, n_places = start + len(suffix) - 1, n_places + 1
            if not start % TOKEN_BYTES:
                found.add((end + 1) // TOKEN_BYTES)
        if n_places < _EACH:  # a longer suffix has no other place
            break
    return (lead_at(text, at, context) for at in sorted(found, reverse=True))


class Copier:
    """One stream's way through one source's texts."""

    def __init__(self, start: "array[int] | None" = None, position: int = 0) -> None:
        """`start` is a text that the context is expected to go on with, from that position."""
        self._record, self._in_order = AcceptanceStats(), bool(start)
        self._followed = NgramMatch(start, 0, _FIRM) if start else None
        self._position = position  # of the context, when that lead was taken
        self._lost: NgramMatch | None = None  # where a firm one went wrong
        self._lost_at = 0

    def guess(
        self, context: "array[int]", found: Iterable[NgramMatch], longest: int, floor: float
    ) -> tuple[list[int], list[float]]:
        """Tokens, each with the chance that all up to it are right, while that is over `floor`."""
        self._record.begin(context)
        known = [*self._resumed(context)]
        # Lines that are alike must not outvote the next line of a text that comes in order.
        if not (self._in_order and known and known[0].length > 2 * _FIRM):
            known = [*found, *known]
        leads = [*{(id(lead.text), lead.at): lead for lead in known}.values()]
        self._followed, self._position = None, len(context)
        tokens: list[int] = []
        chances, chance = [], 1.0
        while len(tokens) < longest and (choice := _vote(leads, len(tokens))):
            token, odds, leads = choice
            if not tokens or len(leads) > 1 or self._followed not in leads:
                self._followed = max(leads, key=lambda lead: lead.length)
            if (chance := chance * self._record.guess(token, odds)) <= floor:
                break
            tokens.append(token)
            chances.append(chance)
        return tokens, chances

    def _resumed(self, context: "array[int]") -> Iterator[NgramMatch]:
        """The last lead if it has held, and the place after an edit where a firm one did not."""
        if self._followed and (new := context[self._position :]):
            text, at, length = self._followed
            n = common_prefix(new.tobytes(), text[at : at + len(new)].tobytes())
            if n == len(new):
                yield NgramMatch(text, at + n, length + n)
            elif length + n >= _FIRM:
                self._lost, self._lost_at = NgramMatch(text, at + n, 0), self._position + n
        if self._lost and len(context) <= self._lost_at + _EDIT:
            text, at, _ = self._lost
            with suppress(ValueError):
                lead = lead_at(text, text.index(context[-1], at, at + _EDIT) + 1, context)
                yield lead._replace(length=lead.length + _FIRM - 1)
            if 0 < len(context) - self._lost_at <= _NAME:
                yield NgramMatch(text, at + 1, _NAME)


def _vote(leads: list[NgramMatch], depth: int) -> tuple[int, float, list[NgramMatch]] | None:
    """The likeliest token so far ahead of them, its odds, and the leads that have it."""
    weights: dict[int, float] = {}
    # A negative id is part of an image, which no model writes.
    leads = [
        own for own in leads if own.at + depth < len(own.text) and own.text[own.at + depth] >= 0
    ]
    for text, at, length in leads:
        weight = _WEIGHTS[min(length + depth, len(_WEIGHTS) - 1)]
        weights[text[at + depth]] = weights.get(text[at + depth], 0.0) + weight
    if not weights:
        return None
    token = max(weights, key=weights.__getitem__)
    odds = weights[token] / (1 + sum(weights.values()) - weights[token])
    return token, odds, [own for own in leads if own.text[own.at + depth] == token]
