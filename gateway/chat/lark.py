"""Writes grammars in llguidance's Lark syntax, for one vocabulary.

llguidance's lexer is greedy and never backs up, so a marker after free text must be part of a lazy
lexeme. And no regular expression matches a special token, so those are named by id.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from gateway.chat.escaping import Escaper
from protocol.model import SpecialToken

GAP = "GAP?"
CHARACTERS_PER_TOKEN = 4  # for a budget that has to be counted in characters

MAX_TRACKED = 64  # members of an object; a rule's parameter has so many bits

_TERMINALS = ("GAP: /[ \\t\\n]{1,4}/", "INDENT: /[ \\t\\n]{1,16}/", "TEXT: /(?s:.*)/")
# JSON is cut into the lexemes that a schema's grammar has, so that the two can be alternatives.
# A space between two words is no gap: it stays as it is. A marker is a lexeme of its own.
_LEXEMES = re.compile(r'\s+|"\w[^"\s]*"|[{}:,]|<[^\s<>]+>|\S(?:[^\s{}:,<]|\b \b)*')


class Lark:
    """Methods return expressions. The rules that those refer to are gathered for `finish`."""

    def __init__(self, escaper: Escaper) -> None:
        self._escaper = escaper
        self._names: dict[object, str] = {}
        self._lines: list[str] = []

    def finish(self, start: str) -> str:
        return "\n".join((f"start: {start}", *self._lines, *_TERMINALS, ""))

    def rule(self, body: str, options: str = "") -> str:
        name, new = self.declare((body, options))
        if new:
            self.define(name + (f"[{options}]" if options else ""), body)
        return name

    def lexeme(self, body: str) -> str:
        name, new = self.declare(("lexeme", body))
        if new:
            self.define(name.upper(), body)
        return name.upper()

    def declare(self, key: object) -> tuple[str, bool]:
        """A name for a rule that may refer to itself, and whether it is yet to be defined."""
        new = key not in self._names
        return self._names.setdefault(key, f"r{len(self._names)}"), new

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body or quote('')}")

    def literal(self, text: str) -> str:
        """`text` with its special tokens, in which whitespace stands for a little or none."""
        return " ".join(
            spelled(piece) if isinstance(piece, str) else _reference([piece])
            for piece in self._pieces(text)
        )

    def text(self) -> str:
        return f"{self._ordinary_tokens()} TEXT?"

    def until(self, marker: str, text: str = "") -> str:
        """Free text, or the lexeme `text`, and then `marker`. The parser sees only spellings, so a
        model that spells out a special token has written that marker too."""
        body = self._without(marker, text) if text else "TEXT"
        ways = [self.rule(f"{body} {quote(marker)}", "lazy")]
        first, *others = self._pieces(marker)
        if isinstance(first, SpecialToken):
            ways.append(f"{body if text else 'TEXT?'} {self.literal(marker)}")
        elif others:
            lead = self.lexeme(f"{body} {quote(first)}")
            ways.append(f"{lead} {self.literal(marker[len(first) :])}")
        return self.rule(f"{'' if text else self._ordinary_tokens()} {either(ways)}")

    def within(self, budget: int, endings: Mapping[str, str], message: str) -> str:
        """Free text, and one of `endings` with the rule that follows it. After `budget` tokens,
        `message` and the first ending are forced."""
        close = next(iter(endings))
        if budget == 0:
            return f"{self.literal(close)} {endings[close]}"
        if isinstance(self._pieces(close)[0], str):
            # At its max_tokens a lexeme just ends, so one that includes the marker would lose it.
            most = budget * CHARACTERS_PER_TOKEN
            ways = [
                self.rule(f"/(?s:.{{0,{max(most - len(marker), 0)}}})/ {quote(marker)}", "lazy")
                + f" {rest}"
                for marker, rest in endings.items()
            ]
            spent = self.lexeme(f"/(?s:.{{{most}}})/")
        else:
            # A lexeme at its limit is dropped while another goes on, and ends if it is the last.
            unmarked = self._without(close, "TEXT")
            spent = self.rule(unmarked, f"max_tokens={budget}")
            early = f"{self.rule(unmarked, f'max_tokens={budget - 1}')}?" if budget > 1 else ""
            ways = [
                f"{early} {self.literal(marker)} {rest}"
                for marker, rest in endings.items()
                if not isinstance(self._pieces(marker)[0], str)
            ]
        forced = f"{quote(message) if message else ''} {self.literal(close)} {endings[close]}"
        return either([*ways, f"{spent} {forced}"])

    def any_order(
        self, required: Sequence[str], optional: Sequence[str], other: str, separator: str
    ) -> str:
        """Each of `required` once, each of `optional` at most once, and any number of `other`."""
        members = [self.rule(member) for member in (*required, *optional)]
        members, repeated = members[:MAX_TRACKED], members[MAX_TRACKED:]
        repeated += [self.rule(other)] if other else []
        rest, new = self.declare((*members, len(required), *repeated, separator))
        if not members:
            member = either(repeated)
            return f"({member} ({separator} {member})*)?" if repeated else ""
        if new:  # its parameter has a bit for each member that has been written
            needed = min(len(required), MAX_TRACKED)
            ways = [f'"" %if is_ones([0:{needed}])' if needed else '""']
            ways += [f"{separator} {member} {rest}::_" for member in repeated]
            ways += [
                f"{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, member in enumerate(members)
            ]
            self.define(f"{rest}::_", " | ".join(ways))
        firsts = [f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(members)]
        firsts += [f"{member} {rest}::0x0" for member in repeated]
        return self.rule(" | ".join(firsts)) + ("" if required else "?")

    def leading(self, marker: str) -> str:
        """`marker` at the start of a reply that could otherwise be free text."""
        return either(
            [self.rule(f"{GAP} {quote(marker)}", "lazy"), f"{GAP} {self.literal(marker)}"]
        )

    def _without(self, marker: str, text: str) -> str:
        return self.lexeme(f"({text}) & ~(TEXT {quote(marker)} TEXT)")

    def _ordinary_tokens(self) -> str:
        """Lets free text have those tokens, such as HTML tags, that are special only in name."""
        tokens = [token for token in self._escaper.ordinary if _is_special(token)]
        return f"(TEXT? {_reference(tokens)})*" if tokens else ""

    def _pieces(self, text: str) -> list[str | SpecialToken]:
        pieces: list[str | SpecialToken] = []
        for piece in self._escaper.split(text):
            if isinstance(piece, SpecialToken) and not _is_special(piece):
                piece = piece.text
            if isinstance(piece, str) and pieces and isinstance(last := pieces[-1], str):
                pieces[-1] = last + piece
            else:
                pieces.append(piece)
        return pieces


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def spelled(text: str) -> str:
    """As `Lark.literal` with no special tokens, and so fit for use inside a lexeme."""
    return " ".join(map(_lexeme, _LEXEMES.findall(text)))


def _lexeme(word: str) -> str:
    if not word.isspace():
        return quote(word)
    return GAP if len(word) <= 2 else "INDENT?"


def either(ways: Iterable[str]) -> str:
    return f"({' | '.join(ways)})"


def _reference(tokens: Iterable[SpecialToken]) -> str:
    return f"<[{','.join(str(token.id) for token in tokens)}]>"


def _is_special(token: SpecialToken) -> bool:
    """As `llguidance.llamacpp` decides it. Any other token is matched by its bytes."""
    return token.control or (token.text.startswith("<") and token.text.endswith(">"))
