"""Arguments as one XML-like element each, with strings written raw and other values as JSON."""

import json
from dataclasses import dataclass
from typing import Any

from gateway.chat import pattern
from gateway.chat.arguments.json_object import json_escape
from gateway.chat.arguments.python import PythonRules, literal_as_json, python_constants
from gateway.chat.arguments.raw_strings import raw_string, untyped_value
from gateway.chat.arguments.rules import ValueRules
from gateway.chat.cursor import Cursor, Mismatch, Reading, Sink
from gateway.chat.inputs.grammar import InputGrammar
from gateway.chat.lark import GAP, LarkBuilder, either, quote
from gateway.chat.parameters import Parameters, ValueTypes
from gateway.chat.relaxing.normalize import type_of
from gateway.chat.schema import Node

CDATA_OPEN = "<![CDATA["
_CDATA_CLOSE = "]]>"


@dataclass(frozen=True, slots=True)
class TaggedArguments:
    """`Arguments` as a series of elements, which `end` closes.

    One element is `before_key KEY after_key LABEL padding VALUE padding after_value`. Its label is
    `before_string` for a string, and one of `before_others` for any other type.
    """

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
            if isinstance(value, str):
                before = self.before_string
                text = value
            else:
                before = self._before_others[0]
                text = json.dumps(value, ensure_ascii=False)
            opening = self.before_key + key + self.after_key + before + self.padding
            elements.append(opening + text + self.padding + self.after_value)
        return "\n".join(["", *elements, self.end])

    def rule(self, lark: LarkBuilder, parameters: Parameters) -> str:
        def element(key: str, node: Node) -> str:
            opening = f"{lark.literal(self.before_key)} {key} {lark.literal(self.after_key)}"
            return f"{opening} {self._value_rule(lark, parameters, node)} {GAP}"

        elements = TagRules(lark, parameters).members(parameters.schema.root, element, "")
        return f"{GAP} {elements} {lark.literal(self.end)}"

    @property
    def _before_others(self) -> tuple[str, ...]:
        return self.before_others or (self.before_string,)

    def _value_rule(self, lark: LarkBuilder, parameters: Parameters, node: Node) -> str:
        if grammar := parameters.grammar:
            return f"{lark.literal(self.before_string)} {self._input_rule(lark, grammar)}"
        types = parameters.value_types(node).types
        if self.before_others:
            text = raw_string(lark, parameters, node) if "string" in types else None
            others = sorted(types - {"string"})
        else:
            text, others = untyped_value(lark, parameters, node)
        options = []
        if "string" in types:
            options.append(f"{lark.literal(self.before_string)} {self._string_rule(lark, text)}")
        if others:
            values = PythonRules(lark, parameters) if self.python else ValueRules(lark, parameters)
            value = either([values.value(node, others), *python_constants(others)])
            before = either(lark.literal(each) or '""' for each in self._before_others)
            padding = f"{quote(self.padding)}?" if self.padding else ""
            options.append(f"{before} {padding} {value} {padding} {lark.literal(self.after_value)}")
        return either(options)

    def _input_rule(self, lark: LarkBuilder, grammar: InputGrammar) -> str:
        """Match a custom tool's input, and the end of its element."""
        if lexeme := grammar.as_lexeme(lark):
            return self._string_rule(lark, lexeme)
        options = [grammar.until(lark, self.after_value, self.padding)]
        if self.cdata:
            section = f"{lark.literal(CDATA_OPEN)} {grammar.until(lark, _CDATA_CLOSE)}"
            options.append(f"{section} {lark.literal(self.after_value)}")
        return either(options)

    def _string_rule(self, lark: LarkBuilder, text: str | None) -> str:
        """Match the lexeme `text`, or else any string, and the end of its element."""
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
            yield from cursor.read_space()
            if (yield from cursor.require(self.before_key, self.end)) == self.end:
                emit("{}" if lead == "{" else "}")
                return
            emit(lead)
            key = yield from read_key(cursor, self.after_key, emit)
            declared = parameters.value_types(shape.properties.get(key, shape.others))
            kind = yield from self._read_label(cursor, declared)
            yield from cursor.accept(self.padding)
            if self.cdata and (yield from cursor.accept(CDATA_OPEN)):
                yield from read_string(cursor, _CDATA_CLOSE, emit)
                yield from cursor.literal(self.after_value)
            elif kind.types == {"string"}:
                yield from read_string(cursor, self.after_value, emit, self.padding)
            else:
                yield from read_any_value(cursor, self.after_value, kind, emit, self.padding)
            lead = ", "

    def _read_label(self, cursor: Cursor, declared: ValueTypes) -> Reading[ValueTypes]:
        """Read a value's label, and return the types that the value may have."""
        if not self.before_others:
            yield from cursor.literal(self.before_string)
            return declared
        if (yield from cursor.attempt(pattern.read((self.before_string,), cursor))) is not None:
            return ValueTypes(frozenset({"string"}))
        labels = pattern.OneOf(tuple((label,) for label in self.before_others))
        yield from pattern.read((labels,), cursor)
        return ValueTypes()


class TagRules(ValueRules):
    """Rules for an object whose keys are written bare, inside tags."""

    key_regex = r'/[^<>"\n\/][^<>"\n]*/'

    def key(self, key: str) -> str:
        return quote(key)


def read_key(cursor: Cursor, end: str, emit: Sink) -> Reading[str]:
    """Read a key up to `end`, emit it as JSON with its colon, and return it."""
    parts: list[str] = []
    found = yield from cursor.until(end, parts.append)
    key = "".join(parts)
    emit(f'"{json_escape(key)}')
    if not found:
        raise Mismatch
    emit('": ')
    return key


def read_string(cursor: Cursor, end: str, emit: Sink, padding: str = "") -> Reading[None]:
    """Stream a raw string up to `end` as a JSON string, without its trailing `padding`."""
    held = ""

    def write(text: str) -> None:
        nonlocal held
        text = held + text
        held = padding if text.endswith(padding) else ""
        emit(json_escape(text.removesuffix(held)))

    emit('"')
    if not (yield from cursor.until(end, write)):
        raise Mismatch
    emit('"')


def read_any_value(
    cursor: Cursor, end: str, kind: ValueTypes, emit: Sink, padding: str = ""
) -> Reading[None]:
    """Read any value up to `end`. It is not streamed, since only its end shows if it is JSON."""
    parts: list[str] = []
    if not (yield from cursor.until(end, parts.append)):
        raise Mismatch
    emit(_as_json("".join(parts).removesuffix(padding), kind))


def _as_json(text: str, kind: ValueTypes) -> str:
    """Return `text` as the literal that it is, or as a JSON string if `kind` asks for one."""
    literal = None if text in (kind.strings or ()) else literal_as_json(text.strip())
    if literal is not None:
        found = type_of(json.loads(literal, parse_int=float))
        if found != "string" and (found in kind.types or "string" not in kind.types):
            return literal
    return f'"{json_escape(text)}"'
