"""Arguments as those of a Python call. Models mix Python's literals with JSON's, so both pass."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from gateway.chat.arguments.plain import HEX_DIGITS, JsonReader, escaped
from gateway.chat.arguments.raw import raw_string
from gateway.chat.arguments.values import Values
from gateway.chat.cursor import Cursor, Mismatch, Reading, Sink
from gateway.chat.lark import Lark, either, quote
from gateway.chat.parameters import Parameters
from gateway.chat.schema import Node

_KEYWORD_CHARACTER = "[^\\s=(),]"
_KEYWORD = re.compile(f"{_KEYWORD_CHARACTER}*")
_STRING = r"""/"([^"\\]|\\(?s:.))*"|'([^'\\]|\\(?s:.))*'/"""
_PLAIN = {mark: re.compile(rf"[^{mark}\\]*") for mark in "\"'"}
_ESCAPES = dict(zip("\"'\\/bfnrt\n", [*"\"'\\/\b\f\n\r\t", ""], strict=True))
_N_DIGITS = {"x": 2, "u": 4, "U": 8}
_SPELLINGS = {"boolean": ("True", "False"), "null": ("None",)}


class PythonArguments:
    markers = ""

    def write(self, arguments: dict[str, Any]) -> str:
        values = (json.dumps(value, ensure_ascii=False) for value in arguments.values())
        return f"({', '.join(map('{}={}'.format, arguments, values))})"

    def rule(self, lark: Lark, parameters: Parameters) -> str:
        values = PythonValues(lark, parameters)

        def member(key: str, node: Node) -> str:
            return f'{key} "=" {values.value(node)}'

        members = _Keywords(lark, parameters).members(
            parameters.schema.root, member, f'"," {values.space}'
        )
        return f'"(" {values.space} {members} {values.space} ")"'

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        return _PythonReader(cursor, emit).call(parameters.shape(parameters.schema.root).properties)


class PythonValues(Values):
    def key(self, key: str) -> str:
        return self.lark.lexeme(either(quote(text) for text in (quote(key), repr(key))))

    def other_key(self, named: Collection[str]) -> str:
        return self.lark.lexeme(_STRING + "".join(f" & ~{self.key(key)}" for key in named))

    def intricate(self, node: Node, name: str) -> str:
        return ""

    def scalars(self, node: Node, types: list[str]) -> Iterator[str]:
        if others := [name for name in types if name != "string"]:
            yield self.compiled(node, others)
            yield from python_constants(others)
        if "string" not in types:
            return
        if grammar := self.parameters.grammar:
            yield grammar.as_json_string(self.lark)
        elif strings := self.parameters.kind(node).strings:
            yield from map(self.key, sorted(strings))
        elif limited := raw_string(self.lark, self.parameters, node):
            yield self.compiled(node, ["string"])
            yield self.lark.lexeme(rf""" "'" ({limited} & /[^'\\]*/) "'" """)
        else:
            yield self.lark.lexeme(_STRING)


class _Keywords(Values):
    def key(self, key: str) -> str:
        return quote(key)

    def other_key(self, named: Collection[str]) -> str:
        unnamed = "".join(f" & ~{quote(key)}" for key in named)
        return self.lark.lexeme(f"/{_KEYWORD_CHARACTER}+/{unnamed}")


class _PythonReader(JsonReader):
    quotes = ('"', "'")

    def call(self, named: Collection[str]) -> Reading[None]:
        cursor = self.cursor
        unusual = [key for key in named if not _KEYWORD.fullmatch(key)]
        yield from cursor.literal("( ")
        lead = "{"
        while not (yield from cursor.accept(")")):
            key = (yield from cursor.accept(*unusual)) or (yield from cursor.run(_KEYWORD))
            yield from cursor.literal(" = ")
            self.emit(f'{lead}"{escaped(key)}": ')
            yield from self.value(depth=0)
            yield from cursor.space()
            if not (yield from cursor.peek(")")):
                yield from cursor.literal(", ")
            lead = ", "
        self.emit("{}" if lead == "{" else "}")

    def string(self, mark: str) -> Reading[None]:
        cursor = self.cursor
        self.emit('"')
        while True:
            yield from cursor.run(_PLAIN[mark], lambda text: self.emit(escaped(text)))
            if (yield from cursor.require(mark, "\\")) == mark:
                return self.emit('"')
            self.emit((yield from self._escape()))

    def _escape(self) -> Reading[str]:
        """As in Python, a backslash that escapes nothing stands for itself."""
        if found := (yield from self.cursor.accept(*_ESCAPES)):
            return escaped(_ESCAPES[found])
        code = yield from self.cursor.attempt(self._code())
        if code is None:
            return "\\\\"
        return json.dumps(chr(code))[1:-1]

    def _code(self) -> Reading[int]:
        digits = ""
        for _ in range(_N_DIGITS[(yield from self.cursor.require(*_N_DIGITS))]):
            digits += yield from self.cursor.require(*HEX_DIGITS)
        if int(digits, 16) > 0x10FFFF:
            raise Mismatch
        return int(digits, 16)


def python_constants(types: Collection[str]) -> list[str]:
    return [quote(word) for name in types for word in _SPELLINGS.get(name, ())]


def literal_as_json(text: str) -> str | None:
    """None unless `text` is one literal, of Python or of JSON."""
    cursor, parts = Cursor(), list[str]()
    cursor.extend(text)
    cursor.ended = True
    try:
        next(_PythonReader(cursor, parts.append).value(depth=0), None)
    except Mismatch:
        return None
    next(cursor.space(), None)
    return "".join(parts) if cursor.exhausted else None
