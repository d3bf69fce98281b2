"""MiniMax M3's arguments: nested elements named by their keys, with `item` for a list's items."""

import json
from collections.abc import Iterator
from typing import Any

from gateway.chat.arguments.json_object import MAX_NESTING
from gateway.chat.arguments.raw_strings import untyped_value
from gateway.chat.arguments.rules import item_schema
from gateway.chat.arguments.tagged import TagRules, read_any_value, read_key, read_string
from gateway.chat.cursor import Cursor, Mismatch, Reading, Sink
from gateway.chat.lark import LarkBuilder, quote
from gateway.chat.parameters import Parameters
from gateway.chat.schema import Node

PREFIX = "]<]minimax[>["  # before every tag
_OPEN = f"{PREFIX}<"
_CLOSE = f"{PREFIX}</"
_ITEM = f"{_OPEN}item>"
_END = f"{_CLOSE}invoke>"


class NestedArguments:
    """The `Arguments` of MiniMax M3, such as `<city>Bern</city>` with PREFIX before each tag."""

    markers = _END

    def write(self, arguments: dict[str, Any]) -> str:
        return _write_value(arguments) + _END

    def rule(self, lark: LarkBuilder, parameters: Parameters) -> str:
        members = _NestedRules(lark, parameters).elements(parameters.schema.root)
        return f'{members} {lark.literal(PREFIX)} "<" "/invoke>"'

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        yield from cursor.read_space()
        if not (yield from cursor.peek(_OPEN)):
            raise Mismatch
        yield from _NestedReader(cursor, parameters, emit).read_object(parameters.schema.root, 0)


def _write_value(value: Any) -> str:
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else json.dumps(value)
    pairs = value.items() if isinstance(value, dict) else [("item", item) for item in value]
    return "".join(f"{_OPEN}{key}>{_write_value(item)}{_CLOSE}{key}>" for key, item in pairs)


class _NestedRules(TagRules):
    """The rule of a value includes the prefix after it, which is what ends a string."""

    is_json = False

    def elements(self, node: Node) -> str:
        return self.members(node, self._element, "")

    def object(self, node: Node) -> str:
        return f"{self.elements(node)} {self.lark.literal(PREFIX)}"

    def array(self, node: Node) -> str:
        items = self.items(node, lambda item: self._element(quote("item"), item), "")
        return f"{items} {self.lark.literal(PREFIX)}"

    def scalars(self, node: Node, types: list[str]) -> Iterator[str]:
        text, others = untyped_value(self.lark, self.parameters, {"allOf": [node], "type": types})
        if grammar := self.parameters.grammar:
            yield grammar.until(self.lark, PREFIX)
        elif "string" in types:
            yield self.lark.until(PREFIX, text)
        if others:
            value = self.compiled(node, others)
            if "null" in others and "string" not in types:
                value += "?"  # the template writes null as an empty element
            yield f"{value} {self.lark.literal(PREFIX)}"

    def _element(self, key: str, node: Node) -> str:
        prefix = self.lark.literal(PREFIX)
        return f'{prefix} "<" {key} ">" {self.value(node)} "<" "/" {key} ">"'


class _NestedReader:
    """Reads nested elements as JSON. Each method reads to the end of the closing tag."""

    def __init__(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> None:
        self._cursor = cursor
        self._parameters = parameters
        self._emit = emit

    def read_object(self, node: Node, depth: int) -> Reading[None]:
        cursor = self._cursor
        shape = self._parameters.shape(node)
        self._emit("{")
        lead = ""
        while (yield from cursor.require(_OPEN, _CLOSE)) == _OPEN:
            self._emit(lead)
            key = yield from read_key(cursor, ">", self._emit)
            yield from self._read_value(shape.properties.get(key, shape.others), depth + 1)
            yield from cursor.read_space()
            lead = ", "
        yield from self._read_closing_tag()
        self._emit("}")

    def _read_array(self, node: Node, depth: int) -> Reading[None]:
        self._emit("[")
        lead = ""
        while (yield from self._cursor.require(_ITEM, _CLOSE)) == _ITEM:
            self._emit(lead)
            yield from self._read_value(item_schema(self._parameters, node), depth + 1)
            yield from self._cursor.read_space()
            lead = ", "
        yield from self._read_closing_tag()
        self._emit("]")

    def _read_value(self, node: Node, depth: int) -> Reading[None]:
        if depth > MAX_NESTING:
            raise Mismatch
        cursor = self._cursor
        kind = self._parameters.value_types(node)
        tag = yield from cursor.peek(_OPEN, _ITEM, _CLOSE)
        empty = tag == _CLOSE and "string" not in kind.types
        is_cut_item = tag == _OPEN and cursor.ended and "object" not in kind.types
        if (tag == _ITEM or empty or is_cut_item) and "array" in kind.types:
            return (yield from self._read_array(node, depth))
        if tag in (_OPEN, _ITEM) or (empty and "object" in kind.types):
            return (yield from self.read_object(node, depth))
        if empty:
            yield from cursor.require(_CLOSE)
            self._emit("null")
        elif kind.types == {"string"}:
            yield from read_string(cursor, _CLOSE, self._emit)
        else:
            yield from read_any_value(cursor, _CLOSE, kind, self._emit)
        yield from self._read_closing_tag()

    def _read_closing_tag(self) -> Reading[None]:
        if not (yield from self._cursor.until(">", lambda _: None)):
            raise Mismatch
