"""Writes grammars in llguidance's Lark syntax, for one vocabulary.

llguidance's lexer is greedy and never backs up, so a marker after free text must be part of a lazy
lexeme. And no regular expression matches a special token, so those are named by id.
"""

import json
import re
from collections.abc import Iterable

from gateway.chat.shield import Shield
from protocol.model import SpecialToken

GAP = "GAP?"
CHARACTERS_PER_TOKEN = 4  # for a budget that has to be counted in characters

_TERMINALS = ("GAP: /[ \\t\\n]{1,4}/", "TEXT: /(?s:.*)/")
# JSON is cut into the lexemes that a schema's grammar has, so that the two can be alternatives.
# A space between two words is no gap: it stays as it is.
_LEXEMES = re.compile(r'\s+|"\w[^"\s]*"|[{}:,]|(?:[^\s{}:,]|\b \b)+')


class Lark:
    """Methods return expressions. The rules that those refer to are gathered for `finish`."""

    def __init__(self, shield: Shield) -> None:
        self._shield = shield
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

    def until(self, marker: str) -> str:
        """Free text and then `marker`. The parser sees only spellings, so a model that spells out
        a special token has written that marker too."""
        ways = [self.rule(f"TEXT {quote(marker)}", "lazy")]
        first, *others = self._pieces(marker)
        if isinstance(first, SpecialToken):
            ways.append(f"TEXT? {self.literal(marker)}")
        elif others:
            lead = self.lexeme(f"TEXT {quote(first)}")
            ways.append(f"{lead} {self.literal(marker[len(first) :])}")
        return self.rule(f"{self._ordinary_tokens()} {either(ways)}")

    def within(self, budget: int, marker: str) -> str:
        """As `until`, with the marker forced after `budget` tokens. Negative means no limit."""
        if budget < 0:
            return self.until(marker)
        if budget == 0:
            return self.literal(marker)
        if isinstance(self._pieces(marker)[0], str):
            # At its max_tokens a lexeme just ends, so one that includes the marker would lose it.
            most = budget * CHARACTERS_PER_TOKEN
            return self.rule(f"/(?s:.{{0,{most}}})/ {quote(marker)}", "lazy")
        unmarked = self.lexeme(f"TEXT & ~(TEXT {quote(marker)} TEXT)")
        text = self.rule(unmarked, f"max_tokens={budget}")
        return f"{text}? {self.literal(marker)}"

    def leading(self, marker: str) -> str:
        """`marker` at the start of a reply that could otherwise be free text."""
        return either(
            [self.rule(f"{GAP} {quote(marker)}", "lazy"), f"{GAP} {self.literal(marker)}"]
        )

    def _ordinary_tokens(self) -> str:
        """Lets free text have those tokens, such as HTML tags, that are special only in name."""
        tokens = [token for token in self._shield.ordinary if _is_special(token)]
        return f"(TEXT? {_reference(tokens)})*" if tokens else ""

    def _pieces(self, text: str) -> list[str | SpecialToken]:
        pieces: list[str | SpecialToken] = []
        for piece in self._shield.split(text):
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
    return " ".join(GAP if word.isspace() else quote(word) for word in _LEXEMES.findall(text))


def either(ways: Iterable[str]) -> str:
    return f"({' | '.join(ways)})"


def _reference(tokens: Iterable[SpecialToken]) -> str:
    return f"<[{','.join(str(token.id) for token in tokens)}]>"


def _is_special(token: SpecialToken) -> bool:
    """As `llguidance.llamacpp` decides it. Any other token is matched by its bytes."""
    return token.control or (token.text.startswith("<") and token.text.endswith(">"))
