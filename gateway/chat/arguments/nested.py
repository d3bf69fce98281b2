"""MiniMax M3's arguments: elements named by their keys, which nest, with `item` for a list's."""

import json
from collections.abc import Iterator
from typing import Any

from gateway.chat.arguments.plain import MAX_NESTING
from gateway.chat.arguments.raw import unlabelled
from gateway.chat.arguments.tagged import TagKeys, read_key, read_other, read_string
from gateway.chat.arguments.values import item_schema
from gateway.chat.cursor import Cursor, Mismatch, Reading, Sink
from gateway.chat.lark import Lark, quote
from gateway.chat.parameters import Parameters
from gateway.chat.schema import Node

PREFIX = "]<]minimax[>["  # before every tag
_OPEN, _CLOSE = f"{PREFIX}<", f"{PREFIX}</"
_ITEM = f"{_OPEN}item>"
_END = f"{_CLOSE}invoke>"


class NestedArguments:
    markers = _END

    def write(self, arguments: dict[str, Any]) -> str:
        return _written(arguments) + _END

    def rule(self, lark: Lark, parameters: Parameters) -> str:
        members = _NestedValues(lark, parameters).elements(parameters.schema.root)
        return f'{members} {lark.literal(PREFIX)} "<" "/invoke>"'

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        yield from cursor.space()
        if not (yield from cursor.peek(_OPEN)):
            raise Mismatch
        yield from _NestedReader(cursor, parameters, emit).members(parameters.schema.root, 0)


def _written(value: Any) -> str:
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else json.dumps(value)
    pairs = value.items() if isinstance(value, dict) else [("item", item) for item in value]
    return "".join(f"{_OPEN}{key}>{_written(item)}{_CLOSE}{key}>" for key, item in pairs)


class _NestedValues(TagKeys):
    """The rule of a value includes the prefix after it, which is what ends a string."""

    def elements(self, node: Node) -> str:
        return self.members(node, self._element, "")

    def object(self, node: Node) -> str:
        return f"{self.elements(node)} {self.lark.literal(PREFIX)}"

    def array(self, node: Node) -> str:
        items = self.items(node, lambda item: self._element(quote("item"), item), "")
        return f"{items} {self.lark.literal(PREFIX)}"

    def intricate(self, node: Node, name: str) -> str:
        return ""

    def scalars(self, node: Node, types: list[str]) -> Iterator[str]:
        text, others = unlabelled(self.lark, self.parameters, {"allOf": [node], "type": types})
        if grammar := self.parameters.grammar:
            yield grammar.until(self.lark, PREFIX)
        elif "string" in types:
            yield self.lark.until(PREFIX, text)
        if others:
            empty = "null" in others and "string" not in types  # as the template writes it
            yield f"{self.compiled(node, others)}{'?' * empty} {self.lark.literal(PREFIX)}"

    def _element(self, key: str, node: Node) -> str:
        prefix = self.lark.literal(PREFIX)
        return f'{prefix} "<" {key} ">" {self.value(node)} "<" "/" {key} ">"'


class _NestedReader:
    def __init__(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> None:
        self._cursor, self._parameters, self._emit = cursor, parameters, emit

    def members(self, node: Node, depth: int) -> Reading[None]:
        """Each of these reads to the end of the closing tag."""
        cursor, shape = self._cursor, self._parameters.shape(node)
        self._emit("{")
        lead = ""
        while (yield from cursor.require(_OPEN, _CLOSE)) == _OPEN:
            self._emit(lead)
            key = yield from read_key(cursor, ">", self._emit)
            yield from self._value(shape.properties.get(key, shape.others), depth + 1)
            yield from cursor.space()
            lead = ", "
        yield from self._closing_tag()
        self._emit("}")

    def _items(self, node: Node, depth: int) -> Reading[None]:
        self._emit("[")
        lead = ""
        while (yield from self._cursor.require(_ITEM, _CLOSE)) == _ITEM:
            self._emit(lead)
            yield from self._value(item_schema(self._parameters, node), depth + 1)
            yield from self._cursor.space()
            lead = ", "
        yield from self._closing_tag()
        self._emit("]")

    def _value(self, node: Node, depth: int) -> Reading[None]:
        if depth > MAX_NESTING:
            raise Mismatch
        cursor, kind = self._cursor, self._parameters.kind(node)
        tag = yield from cursor.peek(_OPEN, _ITEM, _CLOSE)
        empty = tag == _CLOSE and "string" not in kind.types
        is_cut_item = tag == _OPEN and cursor.ended and "object" not in kind.types
        if (tag == _ITEM or empty or is_cut_item) and "array" in kind.types:
            return (yield from self._items(node, depth))
        if tag in (_OPEN, _ITEM) or (empty and "object" in kind.types):
            return (yield from self.members(node, depth))
        if empty:
            yield from cursor.require(_CLOSE)
            self._emit("null")
        elif kind.types == {"string"}:
            yield from read_string(cursor, _CLOSE, self._emit)
        else:
            yield from read_other(cursor, _CLOSE, kind, self._emit)
        yield from self._closing_tag()

    def _closing_tag(self) -> Reading[None]:
        if not (yield from self._cursor.until(">", lambda _: None)):
            raise Mismatch
