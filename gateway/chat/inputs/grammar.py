"""Write the grammar of a custom tool's input as rules of a reply's grammar.

llguidance's lexer is greedy, and never backs up. In a JSON string it could not tell at a backslash
whether a lexeme goes on. So a grammar with no recursion becomes one lexeme, which is exact. In any
other, a run such as `\\s+` is split so that each escape is a lexeme of its own.
"""

import json

from gateway.chat.errors import ChatError
from gateway.chat.inputs.json_strings import escaped_pattern, split_run
from gateway.chat.inputs.parsing import (
    Definitions,
    Item,
    Literal,
    Reference,
    Regex,
    is_terminal,
    parse,
)
from gateway.chat.lark import LarkBuilder, either, quote
from gateway.chat.relaxing.relax import quote_for_message

_QUOTE = quote('"')


class InputGrammar:
    """A custom tool's grammar. Methods return Lark expressions, or raise ChatError if it is bad."""

    def __init__(self, tool_name: str, text: str) -> None:
        self._tool_name = tool_name
        self._text = text

    def as_json_string(self, lark: LarkBuilder) -> str:
        """Match the input as a JSON string, with its quotes."""
        start, is_lexeme = self._write(lark, escapes=True)
        body = f"{_QUOTE} {start} {_QUOTE}"
        return lark.lexeme(body) if is_lexeme else lark.rule(body)

    def as_lexeme(self, lark: LarkBuilder) -> str | None:
        """Match the raw input as one lexeme. Return None if the grammar is recursive."""
        start, is_lexeme = self._write(lark, escapes=False)
        return f"({start})" if is_lexeme else None

    def until(self, lark: LarkBuilder, marker: str, padding: str = "") -> str:
        """Match the raw input, with `padding` on each side, and then `marker`."""
        start, is_lexeme = self._write(lark, escapes=False)
        body = f"{quote(padding)} {start} {quote(padding)}" if padding else start
        return lark.until(marker, body) if is_lexeme else f"{body} {lark.literal(marker)}"

    def _write(self, lark: LarkBuilder, *, escapes: bool) -> tuple[str, bool]:
        """Return the expression for a whole input, and whether it is one lexeme."""
        try:
            writer = _Writer(parse(self._text), lark, (self._text, escapes), escapes=escapes)
            return writer.write(), writer.is_one_lexeme
        except ValueError as error:
            problem = (
                f"the Lark grammar of the tool {quote_for_message(self._tool_name)} cannot be used"
            )
            raise ChatError(f"{problem}: {error}", "tools") from None


class _Writer:
    """Copies definitions into `lark` under new names. `escapes` is for input in a JSON string."""

    def __init__(
        self, definitions: Definitions, lark: LarkBuilder, key: object, *, escapes: bool
    ) -> None:
        self._bodies = definitions.bodies
        self._ignored = definitions.ignored
        self._lark = lark
        self._escapes = escapes
        self.is_one_lexeme = not definitions.is_recursive
        self._names: dict[str, str] = {}
        self._undefined: list[str] = []
        for name in self._bodies:
            new_name, is_new = lark.declare((key, name))
            is_lexeme = self.is_one_lexeme or is_terminal(name)
            self._names[name] = new_name.upper() if is_lexeme else new_name
            if is_new:
                self._undefined.append(name)

    def write(self) -> str:
        """Define the rules, and return the expression for a whole input."""
        ignored = [self._body(body, in_rule=True, gap="") for body in self._ignored]
        gap = f"{either(ignored)}*" if ignored else ""
        for name in self._undefined:
            in_rule = not is_terminal(name)
            body = self._body(self._bodies[name], in_rule=in_rule, gap=gap if in_rule else "")
            self._lark.define(self._names[name], body)
        return f"{self._names['start']} {gap}"

    def _body(self, items: list[Item], *, in_rule: bool, gap: str) -> str:
        """Translate one definition. `gap` is what may be ignored before each terminal."""
        parts = []
        for item in items:
            if isinstance(item, str):
                parts.append(item)
            elif isinstance(item, Reference) and not is_terminal(item.name):
                parts.append(self._names[item.name])
            else:
                run = self._split_run(item) if in_rule else None
                parts.append(f"({gap} {run or self._terminal(item)})")
        return " ".join(parts)

    def _terminal(self, item: Literal | Regex | Reference) -> str:
        match item:
            case Reference(name):
                return self._names[name]
            case Literal(text):
                return quote(json.dumps(text, ensure_ascii=False)[1:-1] if self._escapes else text)
            case Regex(pattern):
                return f"/{escaped_pattern(pattern) if self._escapes else pattern}/"

    def _split_run(self, item: Literal | Regex | Reference) -> str | None:
        if self.is_one_lexeme or not self._escapes:
            return None
        body = self._bodies[item.name] if isinstance(item, Reference) else [item]
        match body:
            case [Regex(pattern)] if run := split_run(pattern):
                plain, escapes, times = run
                return f"(/{plain}+/ | /{escapes}/){times}"
        return None
