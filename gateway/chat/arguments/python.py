"""Arguments as those of a Python call. Models mix Python's literals with JSON's, so both pass."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from gateway.chat.arguments.json_object import HEX_DIGITS, JsonReader, json_escape
from gateway.chat.arguments.raw_strings import raw_string
from gateway.chat.arguments.rules import ValueRules
from gateway.chat.cursor import Cursor, Mismatch, Reading, Sink
from gateway.chat.lark import LarkBuilder, either, quote
from gateway.chat.parameters import Parameters
from gateway.chat.schema import Node

_KEYWORD_CHARACTER = "[^\\s=(),]"
_KEYWORD = re.compile(f"{_KEYWORD_CHARACTER}*")
_STRING = r"""/"([^"\\]|\\(?s:.))*"|'([^'\\]|\\(?s:.))*'/"""
_PLAIN = {mark: re.compile(rf"[^{mark}\\]*") for mark in "\"'"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True)) | {"\n": ""}
_N_DIGITS = {"x": 2, "u": 4, "U": 8}
_CONSTANTS = {"boolean": ("True", "False"), "null": ("None",)}


class PythonArguments:
    """The `Arguments` of a Python call, such as `(city="Bern", days=3)`."""

    markers = ""

    def write(self, arguments: dict[str, Any]) -> str:
        pairs = (f"{key}={json.dumps(item, ensure_ascii=False)}" for key, item in arguments.items())
        return f"({', '.join(pairs)})"

    def rule(self, lark: LarkBuilder, parameters: Parameters) -> str:
        values = PythonRules(lark, parameters)

        def member(key: str, node: Node) -> str:
            return f'{key} "=" {values.value(node)}'

        members = _KeywordRules(lark, parameters).members(
            parameters.schema.root, member, f'"," {values.space}'
        )
        return f'"(" {values.space} {members} {values.space} ")"'

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        shape = parameters.shape(parameters.schema.root)
        return _PythonReader(cursor, emit).read_call(shape.properties)


class PythonRules(ValueRules):
    """Rules for Python's literals, and for JSON's among them."""

    key_regex = _STRING
    is_json = False

    def key(self, key: str) -> str:
        return self.lark.lexeme(either(quote(text) for text in (quote(key), repr(key))))

    def scalars(self, node: Node, types: list[str]) -> Iterator[str]:
        if others := [name for name in types if name != "string"]:
            yield self.compiled(node, others)
            yield from python_constants(others)
        if "string" not in types:
            return
        if grammar := self.parameters.grammar:
            yield grammar.as_json_string(self.lark)
        elif strings := self.parameters.value_types(node).strings:
            yield from map(self.key, sorted(strings))
        elif limited := raw_string(self.lark, self.parameters, node):
            yield self.compiled(node, ["string"])
            yield self.lark.lexeme(rf""" "'" ({limited} & /[^'\\]*/) "'" """)
        else:
            yield self.lark.lexeme(_STRING)


class _KeywordRules(ValueRules):
    key_regex = f"/{_KEYWORD_CHARACTER}+/"

    def key(self, key: str) -> str:
        return quote(key)


class _PythonReader(JsonReader):
    quotes = ('"', "'")

    def read_call(self, named: Collection[str]) -> Reading[None]:
        cursor = self.cursor
        unusual = [key for key in named if not _KEYWORD.fullmatch(key)]
        yield from cursor.literal("( ")
        lead = "{"
        while not (yield from cursor.accept(")")):
            key = yield from cursor.accept(*unusual)
            if key is None:
                key = yield from cursor.read_run(_KEYWORD)
            yield from cursor.literal(" = ")
            self.emit(f'{lead}"{json_escape(key)}": ')
            yield from self.read_value(depth=0)
            yield from cursor.read_space()
            if not (yield from cursor.peek(")")):
                yield from cursor.literal(", ")
            lead = ", "
        self.emit("{}" if lead == "{" else "}")

    def read_string(self, mark: str) -> Reading[None]:
        cursor = self.cursor
        self.emit('"')
        while True:
            yield from cursor.read_run(_PLAIN[mark], lambda text: self.emit(json_escape(text)))
            if (yield from cursor.require(mark, "\\")) == mark:
                self.emit('"')
                return
            self.emit((yield from self._read_escape()))

    def _read_escape(self) -> Reading[str]:
        """Return an escape in JSON's form. As in Python, an unknown one keeps its backslash."""
        found = yield from self.cursor.accept(*_ESCAPES)
        if found:
            return json_escape(_ESCAPES[found])
        code = yield from self.cursor.attempt(self._read_code_point())
        if code is None:
            return "\\\\"
        return json.dumps(chr(code))[1:-1]

    def _read_code_point(self) -> Reading[int]:
        digits = ""
        letter = yield from self.cursor.require(*_N_DIGITS)
        for _ in range(_N_DIGITS[letter]):
            digits += yield from self.cursor.require(*HEX_DIGITS)
        if int(digits, 16) > 0x10FFFF:
            raise Mismatch
        return int(digits, 16)


def python_constants(types: Collection[str]) -> list[str]:
    """Return Lark literals for Python's `True`, `False` and `None`, as far as `types` has them."""
    return [quote(word) for name in types for word in _CONSTANTS.get(name, ())]


def literal_as_json(text: str) -> str | None:
    """Convert one Python or JSON literal to JSON text. Return None for any other text."""
    parts: list[str] = []
    cursor = Cursor()
    cursor.extend(text)
    cursor.ended = True
    try:
        next(_PythonReader(cursor, parts.append).read_value(depth=0), None)
    except Mismatch:
        return None
    next(cursor.read_space(), None)
    return "".join(parts) if cursor.exhausted else None
