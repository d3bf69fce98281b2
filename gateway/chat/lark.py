"""Build grammars in llguidance's Lark syntax, for one vocabulary.

llguidance's lexer is greedy and never backs up, so a marker after free text must be part of a lazy
lexeme. And no regular expression matches a special token, so those are named by id.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from gateway.chat.escaping import Escaper
from protocol.model import SpecialToken

GAP = "GAP?"  # an expression for a little whitespace or none
CHARACTERS_PER_TOKEN = 4  # for a budget that has to be counted in characters

MAX_TRACKED = 64  # members of an object; a rule's parameter has so many bits

_TERMINALS = ("GAP: /[ \\t\\n]{1,4}/", "INDENT: /[ \\t\\n]{1,16}/", "TEXT: /(?s:.*)/")
# JSON is cut into the lexemes that a schema's grammar has, so that the two can be alternatives.
# A space between two words is no gap: it stays as it is. A marker is a lexeme of its own.
_LEXEMES = re.compile(r'\s+|"\w[^"\s]*"|[{}:,]|<[^\s<>]+>|\S(?:[^\s{}:,<]|\b \b)*')


class LarkBuilder:
    """Builds one grammar. Methods return expressions, and collect the rules that those refer to."""

    def __init__(self, escaper: Escaper) -> None:
        self._escaper = escaper
        self._names: dict[object, str] = {}
        self._lines: list[str] = []

    def finish(self, start: str) -> str:
        """Return the text of the grammar, with `start` as its top rule."""
        return "\n".join((f"start: {start}", *self._lines, *_TERMINALS, ""))

    def rule(self, body: str, options: str = "") -> str:
        """Define a rule, unless an equal one exists, and return its name."""
        name, is_new = self.declare((body, options))
        if is_new:
            self.define(name + (f"[{options}]" if options else ""), body)
        return name

    def lexeme(self, body: str) -> str:
        """Define a lexeme, unless an equal one exists, and return its name."""
        name, is_new = self.declare(("lexeme", body))
        if is_new:
            self.define(name.upper(), body)
        return name.upper()

    def declare(self, key: object) -> tuple[str, bool]:
        """Reserve a rule's name, so that it can refer to itself. Also return whether it is new."""
        is_new = key not in self._names
        return self._names.setdefault(key, f"r{len(self._names)}"), is_new

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body or quote('')}")

    def literal(self, text: str) -> str:
        """Match `text` with its special tokens. Whitespace in it stands for a little or none."""
        return " ".join(
            plain_literal(piece) if isinstance(piece, str) else _token_ids([piece])
            for piece in self._pieces(text)
        )

    def text(self) -> str:
        """Match any free text."""
        return f"{self._ordinary_tokens()} TEXT?"

    def until(self, marker: str, lexeme: str | None = None) -> str:
        """Match free text, or else `lexeme`, and then `marker`.

        The marker may be a special token or plain text, since the parser cannot tell them apart.
        """
        body = self._without(marker, lexeme) if lexeme else "TEXT"
        options = [self.rule(f"{body} {quote(marker)}", "lazy")]
        first, *others = self._pieces(marker)
        if isinstance(first, SpecialToken):
            options.append(f"{body if lexeme else 'TEXT?'} {self.literal(marker)}")
        elif others:
            lead = self.lexeme(f"{body} {quote(first)}")
            options.append(f"{lead} {self.literal(marker[len(first) :])}")
        return self.rule(f"{'' if lexeme else self._ordinary_tokens()} {either(options)}")

    def until_budget(self, budget: int, endings: Mapping[str, str], message: str) -> str:
        """Match free text, then one of the markers in `endings` and the rule that it maps to.

        After `budget` tokens, `message` and the first ending are forced.
        """
        close = next(iter(endings))
        if budget == 0:
            return f"{self.literal(close)} {endings[close]}"
        if isinstance(self._pieces(close)[0], str):
            # At its max_tokens a lexeme just ends, so one that includes the marker would lose it.
            max_characters = budget * CHARACTERS_PER_TOKEN
            options = [
                self.rule(
                    f"/(?s:.{{0,{max(max_characters - len(marker), 0)}}})/ {quote(marker)}", "lazy"
                )
                + f" {rest}"
                for marker, rest in endings.items()
            ]
            spent = self.lexeme(f"/(?s:.{{{max_characters}}})/")
        else:
            # A lexeme at its limit is dropped while another goes on, and ends if it is the last.
            unmarked = self._without(close, "TEXT")
            spent = self.rule(unmarked, f"max_tokens={budget}")
            early = f"{self.rule(unmarked, f'max_tokens={budget - 1}')}?" if budget > 1 else ""
            options = [
                f"{early} {self.literal(marker)} {rest}"
                for marker, rest in endings.items()
                if not isinstance(self._pieces(marker)[0], str)
            ]
        forced = f"{quote(message) if message else ''} {self.literal(close)} {endings[close]}"
        return either([*options, f"{spent} {forced}"])

    def any_order(
        self, required: Sequence[str], optional: Sequence[str], other: str | None, separator: str
    ) -> str:
        """Match members in any order: each required one once, optional ones at most once.

        `other` may occur any number of times, as may the members after the first MAX_TRACKED.
        """
        members = [self.rule(member) for member in (*required, *optional)]
        members, repeated = members[:MAX_TRACKED], members[MAX_TRACKED:]
        if other:
            repeated.append(self.rule(other))
        rest, is_new = self.declare((*members, len(required), *repeated, separator))
        if not members:
            member = either(repeated)
            return f"({member} ({separator} {member})*)?" if repeated else ""
        if is_new:  # its parameter has a bit for each member that has been written
            needed = min(len(required), MAX_TRACKED)
            options = [f'"" %if is_ones([0:{needed}])' if needed else '""']
            options += [f"{separator} {member} {rest}::_" for member in repeated]
            options += [
                f"{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, member in enumerate(members)
            ]
            self.define(f"{rest}::_", " | ".join(options))
        firsts = [f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(members)]
        firsts += [f"{member} {rest}::0x0" for member in repeated]
        return self.rule(" | ".join(firsts)) + ("" if required else "?")

    def leading(self, marker: str) -> str:
        """Match `marker` at the start of a reply that could otherwise be free text."""
        return either(
            [self.rule(f"{GAP} {quote(marker)}", "lazy"), f"{GAP} {self.literal(marker)}"]
        )

    def _without(self, marker: str, text: str) -> str:
        """Match the lexeme `text` where it does not contain `marker`."""
        return self.lexeme(f"({text}) & ~(TEXT {quote(marker)} TEXT)")

    def _ordinary_tokens(self) -> str:
        """Let free text have those tokens, such as HTML tags, that are special only in name."""
        tokens = [token for token in self._escaper.ordinary if _is_special(token)]
        return f"(TEXT? {_token_ids(tokens)})*" if tokens else ""

    def _pieces(self, text: str) -> list[str | SpecialToken]:
        """Split `text` into plain text and the tokens that llguidance treats as special."""
        pieces: list[str | SpecialToken] = []
        for piece in self._escaper.split(text):
            if isinstance(piece, SpecialToken) and not _is_special(piece):
                piece = piece.text
            if isinstance(piece, str) and pieces and isinstance(pieces[-1], str):
                pieces[-1] += piece
            else:
                pieces.append(piece)
        return pieces


def quote(text: str) -> str:
    """Return `text` as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def plain_literal(text: str) -> str:
    """Match `text` like `literal`, but with no special tokens, so it can be in a lexeme."""
    return " ".join(map(_lexeme, _LEXEMES.findall(text)))


def _lexeme(word: str) -> str:
    if not word.isspace():
        return quote(word)
    return GAP if len(word) <= 2 else "INDENT?"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _token_ids(tokens: Iterable[SpecialToken]) -> str:
    return f"<[{','.join(str(token.id) for token in tokens)}]>"


def _is_special(token: SpecialToken) -> bool:
    """Return whether `llguidance.llamacpp` matches the token by id, and not by its bytes."""
    return token.control or (token.text.startswith("<") and token.text.endswith(">"))
