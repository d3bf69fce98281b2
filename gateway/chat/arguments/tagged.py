"""Arguments as one XML-like element each, with strings written raw and other values as JSON."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from gateway.chat import pattern
from gateway.chat.arguments.plain import escaped
from gateway.chat.arguments.python import PythonValues, literal_as_json, python_constants
from gateway.chat.arguments.raw import raw_string, unlabelled
from gateway.chat.arguments.values import Values
from gateway.chat.cursor import Cursor, Mismatch, Reading, Sink
from gateway.chat.inputs.grammar import InputGrammar
from gateway.chat.lark import GAP, Lark, either, quote
from gateway.chat.parameters import Kind, Parameters
from gateway.chat.relaxing.spellings import type_of
from gateway.chat.schema import Node

CDATA_OPEN, _CDATA_CLOSE = "<![CDATA[", "]]>"


@dataclass(frozen=True, slots=True)
class TaggedArguments:
    before_key: str
    after_key: str
    after_value: str
    end: str
    before_string: str = ""
    before_others: tuple[str, ...] = ()  # with none, only the schema tells "1" from 1
    padding: str = ""  # on each side of a value, and not part of it
    python: bool = False  # whether lists and objects may be Python's
    cdata: bool = False  # whether a string may be in a CDATA section

    @property
    def markers(self) -> str:
        around = (self.before_key, self.after_key, self.after_value, self.end)
        return " ".join((*around, self.before_string, *self.before_others))

    def write(self, arguments: dict[str, Any]) -> str:
        elements = []
        for key, value in arguments.items():
            before, text = self.before_string, value
            if not isinstance(value, str):
                before, text = self._before_others[0], json.dumps(value, ensure_ascii=False)
            opening = self.before_key + key + self.after_key + before + self.padding
            elements.append(opening + text + self.padding + self.after_value)
        return "\n".join(["", *elements, self.end])

    def rule(self, lark: Lark, parameters: Parameters) -> str:
        def element(key: str, node: Node) -> str:
            opening = f"{lark.literal(self.before_key)} {key} {lark.literal(self.after_key)}"
            return f"{opening} {self._value_rule(lark, parameters, node)} {GAP}"

        elements = TagKeys(lark, parameters).members(parameters.schema.root, element, "")
        return f"{GAP} {elements} {lark.literal(self.end)}"

    @property
    def _before_others(self) -> tuple[str, ...]:
        return self.before_others or (self.before_string,)

    def _value_rule(self, lark: Lark, parameters: Parameters, node: Node) -> str:
        if grammar := parameters.grammar:
            return f"{lark.literal(self.before_string)} {self._input_rule(lark, grammar)}"
        types, ways = parameters.kind(node).types, []
        if self.before_others:
            text = raw_string(lark, parameters, node) if "string" in types else ""
            others = sorted(types - {"string"})
        else:
            text, others = unlabelled(lark, parameters, node)
        if "string" in types:
            ways.append(f"{lark.literal(self.before_string)} {self._string_rule(lark, text)}")
        if others:
            values = (PythonValues if self.python else Values)(lark, parameters)
            value = either([values.value(node, others), *python_constants(others)])
            before = either(lark.literal(each) or '""' for each in self._before_others)
            padding = f"{quote(self.padding)}?" if self.padding else ""
            ways.append(f"{before} {padding} {value} {padding} {lark.literal(self.after_value)}")
        return either(ways)

    def _input_rule(self, lark: Lark, grammar: InputGrammar) -> str:
        if lexeme := grammar.as_lexeme(lark):
            return self._string_rule(lark, lexeme)
        ways = [grammar.until(lark, self.after_value, self.padding)]
        if self.cdata:
            section = f"{lark.literal(CDATA_OPEN)} {grammar.until(lark, _CDATA_CLOSE)}"
            ways.append(f"{section} {lark.literal(self.after_value)}")
        return either(ways)

    def _string_rule(self, lark: Lark, text: str) -> str:
        if self.cdata:
            opening, closing = quote(CDATA_OPEN), quote(_CDATA_CLOSE)
            bare = lark.until(self.after_value, f"{text or 'TEXT'} & ~({opening} TEXT)")
            section = f"{opening} {text or 'TEXT'} {closing} & ~(TEXT {closing} /(?s:.+)/)"
            return either([bare, f"{lark.lexeme(section)} {lark.literal(self.after_value)}"])
        if text and self.padding:
            text = f"{quote(self.padding)} {text} {quote(self.padding)}"
        return lark.until(self.after_value, text)

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        shape = parameters.shape(parameters.schema.root)
        lead = "{"
        while True:
            yield from cursor.space()
            if (yield from cursor.require(self.before_key, self.end)) == self.end:
                emit("{}" if lead == "{" else "}")
                return
            emit(lead)
            key = yield from read_key(cursor, self.after_key, emit)
            declared = parameters.kind(shape.properties.get(key, shape.others))
            kind = yield from self._read_kind(cursor, declared)
            yield from cursor.accept(self.padding)
            if self.cdata and (yield from cursor.accept(CDATA_OPEN)):
                yield from read_string(cursor, _CDATA_CLOSE, emit)
                yield from cursor.literal(self.after_value)
            elif kind.types == {"string"}:
                yield from read_string(cursor, self.after_value, emit, self.padding)
            else:
                yield from read_other(cursor, self.after_value, kind, emit, self.padding)
            lead = ", "

    def _read_kind(self, cursor: Cursor, declared: Kind) -> Reading[Kind]:
        if not self.before_others:
            yield from cursor.literal(self.before_string)
            return declared
        if (yield from cursor.attempt(pattern.read((self.before_string,), cursor))) is not None:
            return Kind(frozenset({"string"}))
        yield from pattern.read((pattern.one_of(*zip(self.before_others)),), cursor)
        return Kind()


class TagKeys(Values):
    def key(self, key: str) -> str:
        return quote(key)

    def other_key(self, named: Collection[str]) -> str:
        unnamed = "".join(f" & ~{quote(key)}" for key in named)
        return self.lark.lexeme(f'/[^<>"\\n\\/][^<>"\\n]*/{unnamed}')


def read_key(cursor: Cursor, end: str, emit: Sink) -> Reading[str]:
    parts: list[str] = []
    found = yield from cursor.until(end, parts.append)
    key = "".join(parts)
    emit(f'"{escaped(key)}')
    if not found:
        raise Mismatch
    emit('": ')
    return key


def read_string(cursor: Cursor, end: str, emit: Sink, padding: str = "") -> Reading[None]:
    held = ""

    def write(text: str) -> None:
        nonlocal held
        text = held + text
        held = padding if text.endswith(padding) else ""
        emit(escaped(text.removesuffix(held)))

    emit('"')
    if not (yield from cursor.until(end, write)):
        raise Mismatch
    emit('"')


def read_other(
    cursor: Cursor, end: str, kind: Kind, emit: Sink, padding: str = ""
) -> Reading[None]:
    """Whether a value is JSON shows only at its end, so it is not streamed."""
    parts: list[str] = []
    if not (yield from cursor.until(end, parts.append)):
        raise Mismatch
    emit(_as_json("".join(parts).removesuffix(padding), kind))


def _as_json(text: str, kind: Kind) -> str:
    literal = None if text in (kind.strings or ()) else literal_as_json(text.strip())
    found = "string" if literal is None else type_of(json.loads(literal, parse_int=float))
    if literal is None or found == "string" or ("string" in kind.types and found not in kind.types):
        return f'"{escaped(text)}"'
    return literal
