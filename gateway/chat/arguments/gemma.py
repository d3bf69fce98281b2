"""Gemma's arguments: like JSON, with bare keys in sorted order and raw strings between tokens."""

import json
import re
from typing import Any

from gateway.chat.arguments.plain import JsonReader, escaped
from gateway.chat.cursor import Cursor, Mismatch, Reading, Sink
from gateway.chat.lark import Lark, either, quote
from gateway.chat.parameters import Parameters
from gateway.chat.schema import Node

_QUOTE = '<|"|>'
_KEY_CHARACTER = "[^:,{}<\\n]"
_KEY = re.compile(f"{_KEY_CHARACTER}*")


class GemmaArguments:
    def example(self, key: str, value: str) -> str:
        return f"{{{key}:{_QUOTE}{value}{_QUOTE}}}"

    def rule(self, lark: Lark, parameters: Parameters) -> str:
        return _Rules(lark, parameters).object(parameters.schema.root)

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        return _Reader(cursor, emit).read()


class _Reader(JsonReader):
    quote = _QUOTE

    def key(self) -> Reading[None]:
        self.emit('"')
        yield from self.cursor.run(_KEY, self._emit_escaped)
        yield from self.cursor.require(":")
        self.emit('":')

    def string(self) -> Reading[None]:
        self.emit('"')
        if not (yield from self.cursor.until(_QUOTE, self._emit_escaped)):
            raise Mismatch
        self.emit('"')

    def _emit_escaped(self, text: str) -> None:
        self.emit(escaped(text))


class _Rules:
    def __init__(self, lark: Lark, parameters: Parameters) -> None:
        self._lark = lark
        self._parameters = parameters

    def object(self, node: Node) -> str:
        shape = self._parameters.shape(node)
        # From the last property back: what may follow once one is written, and while none is.
        after_one = after_none = ""
        if self._parameters.kind(shape.others).types:
            unnamed = "".join(f" & ~{quote(key)}" for key in shape.properties)
            any_key = self._lark.lexeme(f"/{_KEY_CHARACTER}+/{unnamed}")
            member = f'{any_key} ":" {self._value(shape.others)}'
            after_one = self._lark.rule(f'("," {member})*')
            after_none = f"({member} {after_one})?"
        for key in sorted(shape.properties, key=str.lower, reverse=True):
            member = f'{quote(key)} ":" {self._value(shape.properties[key])}'
            first = f"{member} {after_one}"
            optional = key not in shape.required
            after_none = self._lark.rule(either([first, after_none or '""']) if optional else first)
            after_one = self._lark.rule(f'("," {member}){"?" if optional else ""} {after_one}')
        return f'"{{" {after_none} "}}"'

    def _value(self, node: Node) -> str:
        name, new = self._lark.declare((self._parameters, json.dumps(node)))
        if new:
            types = sorted(self._parameters.kind(node).types)
            self._lark.define(name, either(self._typed(node, each) for each in types))
        return name

    def _typed(self, node: Node, name: str) -> str:
        match name:
            case "object":
                return self.object(node)
            case "array":
                return self._array(node)
            case "string":
                mark = self._lark.literal(_QUOTE)
                if strings := self._parameters.kind(node).strings:
                    return f"{mark} {either(map(quote, sorted(strings)))} {mark}"
                return f"{mark} {self._lark.until(_QUOTE)}"
            case "null":
                return '"null" | "None"'
            case _:
                scalar: dict[str, Any] = {"allOf": [node], "type": name}
                return self._lark.rule(self._parameters.schema.expression(scalar))

    def _array(self, node: Node) -> str:
        parts = list(self._parameters.schema.parts(node))
        items = [item for part in parts for item in part.get("prefixItems", ())]
        items += [part["items"] for part in parts if "items" in part]
        schema: Node = {"anyOf": items} if items else True
        if not self._parameters.kind(schema).types:
            return '"[" "]"'
        item = self._value(schema)
        return f'"[" ({item} ("," {item})*)? "]"'
