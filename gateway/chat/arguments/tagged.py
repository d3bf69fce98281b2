"""Arguments as one XML-like element each, with strings written raw and other values as JSON."""

from dataclasses import dataclass

import orjson

from gateway.chat.arguments.plain import PYTHON_CONSTANTS, escaped
from gateway.chat.cursor import Cursor, Mismatch, Reading, Sink
from gateway.chat.lark import GAP, Lark, either, quote
from gateway.chat.parameters import Kind, Parameters, type_of
from gateway.chat.schema import Node

_ANY_KEY = '/[^<>"\\n]+/'
_PYTHON_SPELLINGS = {"boolean": ("True", "False"), "null": ("None",)}


@dataclass(frozen=True, slots=True)
class TaggedArguments:
    before_key: str
    after_key: str
    after_value: str
    end: str
    before_string: str = ""
    before_json: str = ""  # where the two are the same, only the schema tells "1" from 1
    padding: str = ""  # on each side of a value, and not part of it

    def example(self, key: str, value: str) -> str:
        padded = self.padding + value + self.padding
        element = f"{self.before_key}{key}{self.after_key}{self.before_string}{padded}"
        return f"\n{element}{self.after_value}\n{self.end}"

    def rule(self, lark: Lark, parameters: Parameters) -> str:
        def element(key: str, node: Node) -> str:
            opening = f"{lark.literal(self.before_key)} {key} {lark.literal(self.after_key)}"
            return lark.rule(f"{opening} {self._value_rule(lark, parameters, node)} {GAP}")

        shape = parameters.shape(parameters.schema.root)
        elements = [
            element(quote(key), node) + ("" if key in shape.required else "?")
            for key, node in shape.properties.items()
        ]
        if parameters.kind(shape.others).types:
            unnamed = "".join(f" & ~{quote(key)}" for key in shape.properties)
            elements.append(element(lark.lexeme(_ANY_KEY + unnamed), shape.others) + "*")
        return f"{GAP} {' '.join(elements)} {lark.literal(self.end)}"

    def _value_rule(self, lark: Lark, parameters: Parameters, node: Node) -> str:
        kind = parameters.kind(node)
        padding = f"{quote(self.padding)}?" if self.padding else ""
        closing = f"{padding} {lark.literal(self.after_value)}"
        ways = []
        free = "string" in kind.types and kind.strings is None
        if free:
            ways.append(f"{lark.literal(self.before_string)} {lark.until(self.after_value)}")
        elif "string" in kind.types and kind.strings:
            strings = either(map(quote, sorted(kind.strings)))
            ways.append(f"{lark.literal(self.before_string)} {padding} {strings} {closing}")
        others = sorted(kind.types - {"string"})
        if others and not (free and self.before_json == self.before_string):
            value = lark.rule(parameters.schema.expression({"allOf": [node], "type": others}))
            words = [quote(word) for name in others for word in _PYTHON_SPELLINGS.get(name, ())]
            values = either([value, *words])
            ways.append(f"{lark.literal(self.before_json)} {padding} {values} {closing}")
        return either(ways)

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        shape = parameters.shape(parameters.schema.root)
        lead = "{"
        while True:
            yield from cursor.space()
            if (yield from cursor.require(self.before_key, self.end)) == self.end:
                emit("{}" if lead == "{" else "}")
                return
            emit(lead)
            key = yield from self._read_key(cursor, emit)
            declared = parameters.kind(shape.properties.get(key, shape.others))
            kind = yield from self._read_kind(cursor, declared)
            yield from cursor.accept(self.padding)
            if kind.types == {"string"}:
                yield from self._read_string(cursor, emit)
            else:
                yield from self._read_other(cursor, kind, emit)
            lead = ", "

    def _read_key(self, cursor: Cursor, emit: Sink) -> Reading[str]:
        parts: list[str] = []
        found = yield from cursor.until(self.after_key, parts.append)
        key = "".join(parts)
        emit(f'"{escaped(key)}')
        if not found:
            raise Mismatch
        emit('": ')
        return key

    def _read_kind(self, cursor: Cursor, declared: Kind) -> Reading[Kind]:
        if self.before_string == self.before_json:
            yield from cursor.literal(self.before_string)
            return declared
        yield from cursor.space()
        found = yield from cursor.require(self.before_string.strip(), self.before_json.strip())
        return Kind(frozenset({"string"})) if found == self.before_string.strip() else Kind()

    def _read_string(self, cursor: Cursor, emit: Sink) -> Reading[None]:
        held = ""

        def write(text: str) -> None:
            nonlocal held
            text = held + text
            held = self.padding if text.endswith(self.padding) else ""
            emit(escaped(text.removesuffix(held)))

        emit('"')
        if not (yield from cursor.until(self.after_value, write)):
            raise Mismatch
        emit('"')

    def _read_other(self, cursor: Cursor, kind: Kind, emit: Sink) -> Reading[None]:
        """Whether a value is JSON shows only at its end, so it is not streamed."""
        parts: list[str] = []
        found = yield from cursor.until(self.after_value, parts.append)
        text = "".join(parts).removesuffix(self.padding)
        emit(_as_json(text, kind) if found else text)
        if not found:
            raise Mismatch


def _as_json(text: str, kind: Kind) -> str:
    candidate = PYTHON_CONSTANTS.get(text.strip(), text.strip())
    try:
        found = type_of(orjson.loads(candidate))
    except orjson.JSONDecodeError:
        found = "string"
    if found == "string" or ("string" in kind.types and found not in kind.types):
        return f'"{escaped(text)}"'
    return candidate
