"""Arguments as a JSON object, whose syntax is checked while it streams."""

import json
import re
from typing import Any

from gateway.chat.arguments.rules import ValueRules
from gateway.chat.cursor import Cursor, Mismatch, Reading, Sink
from gateway.chat.lark import LarkBuilder
from gateway.chat.parameters import Parameters

MAX_NESTING = 100
# Templates that print a value with no filter have taught their models these.
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_SCALAR_CHARACTERS = re.compile(r"[-+.0-9A-Za-z]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_UNESCAPED = re.compile(r'[^"\\\x00-\x1f]*')
HEX_DIGITS = "0123456789abcdefABCDEF"


class JsonArguments:
    """The `Arguments` of most models: one JSON object."""

    markers = ""

    def write(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def rule(self, lark: LarkBuilder, parameters: Parameters) -> str:
        return ValueRules(lark, parameters).value(parameters.schema.root)

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        return JsonReader(cursor, emit).read()


class JsonReader:
    """Reads a JSON object and emits it. Other notations override how keys and strings are read."""

    quotes: tuple[str, ...] = ('"',)

    def __init__(self, cursor: Cursor, emit: Sink) -> None:
        self.cursor = cursor
        self.emit = emit

    def read(self) -> Reading[None]:
        yield from self.cursor.require("{")
        yield from self._read_members("{", "}", depth=0)

    def read_key(self) -> Reading[None]:
        mark = yield from self.cursor.require(*self.quotes)
        yield from self.read_string(mark)
        yield from self._read_space()
        self.emit((yield from self.cursor.require(":")))

    def read_string(self, mark: str) -> Reading[None]:
        """Read the rest of a string, after its opening quote `mark`."""
        self.emit('"')
        while True:
            yield from self.cursor.read_run(_UNESCAPED, self.emit)
            if (yield from self.cursor.require('"', "\\")) == '"':
                self.emit('"')
                return
            escape = yield from self.cursor.require(*'"\\/bfnrtu')
            if escape == "u":
                for _ in range(4):
                    escape += yield from self.cursor.require(*HEX_DIGITS)
            self.emit("\\" + escape)

    def read_value(self, depth: int) -> Reading[None]:
        match (yield from self.cursor.accept("{", "[", *self.quotes)):
            case "{":
                yield from self._read_members("{", "}", depth + 1)
            case "[":
                yield from self._read_members("[", "]", depth + 1)
            case None:
                yield from self._read_scalar()
            case mark:
                yield from self.read_string(mark)

    def _read_members(self, opening: str, closing: str, depth: int) -> Reading[None]:
        if depth > MAX_NESTING:
            raise Mismatch
        self.emit(opening)
        yield from self._read_space()
        delimiter = yield from self.cursor.accept(closing)
        while delimiter != closing:
            if opening == "{":
                yield from self.read_key()
                yield from self._read_space()
            yield from self.read_value(depth)
            yield from self._read_space()
            delimiter = yield from self.cursor.require(",", closing)
            if delimiter == ",":
                self.emit(",")
                yield from self._read_space()
        self.emit(closing)

    def _read_scalar(self) -> Reading[None]:
        word = yield from self.cursor.read_run(_SCALAR_CHARACTERS)
        word = PYTHON_CONSTANTS.get(word, word)
        if not _SCALAR.fullmatch(word):
            raise Mismatch
        self.emit(word)

    def _read_space(self) -> Reading[None]:
        self.emit((yield from self.cursor.read_space()))


def json_escape(text: str) -> str:
    """Return `text` as it is written inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
