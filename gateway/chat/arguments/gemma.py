"""Gemma's arguments: like JSON, with bare keys, and raw strings between quote tokens."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from gateway.chat.arguments.json_object import JsonReader, json_escape
from gateway.chat.arguments.python import python_constants
from gateway.chat.arguments.raw_strings import raw_string
from gateway.chat.arguments.rules import ValueRules
from gateway.chat.cursor import Cursor, Mismatch, Reading, Sink
from gateway.chat.lark import LarkBuilder, either, quote
from gateway.chat.parameters import Parameters
from gateway.chat.schema import Node

_QUOTE = '<|"|>'
_KEY_QUOTES = (_QUOTE, '"', "'")  # the template writes none, but the models sometimes do
_KEY_CHARACTER = "[^:,{}<\\n]"
_KEY = re.compile(f"{_KEY_CHARACTER}*")


class GemmaArguments:
    """The `Arguments` of Gemma 4, such as `{city:<|"|>Bern<|"|>,days:3}`."""

    markers = _QUOTE

    def write(self, arguments: dict[str, Any]) -> str:
        return _write_value(arguments)

    def rule(self, lark: LarkBuilder, parameters: Parameters) -> str:
        return _GemmaRules(lark, parameters).value(parameters.schema.root)

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        return _GemmaReader(cursor, emit).read()


def _write_value(value: Any) -> str:
    match value:
        case str():
            return _QUOTE + value + _QUOTE
        case dict():
            return f"{{{','.join(f'{key}:{_write_value(item)}' for key, item in value.items())}}}"
        case list():
            return f"[{','.join(map(_write_value, value))}]"
    return json.dumps(value)


class _GemmaReader(JsonReader):
    quotes = (_QUOTE,)

    def read_key(self) -> Reading[None]:
        mark = yield from self.cursor.accept(*_KEY_QUOTES)
        if mark:
            yield from self.read_string(mark)
        else:
            self.emit('"')
            yield from self.cursor.read_run(_KEY, self._emit_escaped)
            self.emit('"')
        self.emit((yield from self.cursor.require(":")))

    def read_string(self, mark: str) -> Reading[None]:
        self.emit('"')
        if not (yield from self.cursor.until(mark, self._emit_escaped)):
            raise Mismatch
        self.emit('"')

    def _emit_escaped(self, text: str) -> None:
        self.emit(json_escape(text))


class _GemmaRules(ValueRules):
    is_json = False

    def key(self, key: str) -> str:
        mark = self.lark.literal(_QUOTE)
        quoted = [quote(f'"{key}"'), quote(f"'{key}'"), f"{mark} {quote(key)} {mark}"]
        return either([quote(key), *quoted] if _KEY.fullmatch(key) else quoted)

    def other_key(self, named: Collection[str]) -> str:
        def unnamed(pattern: str, mark: str) -> str:
            others = "".join(f" & ~{quote(mark + key + mark)}" for key in named)
            return self.lark.lexeme(f"/{pattern}/{others}")

        mark = self.lark.literal(_QUOTE)
        bare = unnamed(f"[^:,{{}}<\\s\"']{_KEY_CHARACTER}*", "")
        inner = unnamed("[^<\\n]+", "")
        return either([bare, unnamed('"[^"\\n]*"', '"'), f"{mark} {inner} {mark}"])

    def scalars(self, node: Node, types: list[str]) -> Iterator[str]:
        if others := [name for name in types if name != "string"]:
            yield self.compiled(node, others)
            yield from python_constants({"null"} & set(others))
        if grammar := self.parameters.grammar:
            yield f"{self.lark.literal(_QUOTE)} {grammar.until(self.lark, _QUOTE)}"
        elif "string" in types:
            text = raw_string(self.lark, self.parameters, node)
            yield f"{self.lark.literal(_QUOTE)} {self.lark.until(_QUOTE, text)}"
