"""Arguments as a JSON object, checked as they pass."""

import json
import re
from typing import Any

from gateway.chat.arguments.values import Values
from gateway.chat.cursor import Cursor, Mismatch, Reading, Sink
from gateway.chat.lark import Lark
from gateway.chat.parameters import Parameters

MAX_NESTING = 100
# Templates that print a value with no filter have taught their models these.
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_SCALAR_CHARACTERS = re.compile(r"[-+.0-9A-Za-z]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_UNESCAPED = re.compile(r'[^"\\\x00-\x1f]*')
HEX_DIGITS = "0123456789abcdefABCDEF"


class JsonArguments:
    markers = ""

    def write(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def rule(self, lark: Lark, parameters: Parameters) -> str:
        return Values(lark, parameters).value(parameters.schema.root)

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        return JsonReader(cursor, emit).read()


class JsonReader:
    quotes: tuple[str, ...] = ('"',)

    def __init__(self, cursor: Cursor, emit: Sink) -> None:
        self.cursor = cursor
        self.emit = emit

    def read(self) -> Reading[None]:
        yield from self.cursor.require("{")
        yield from self._members("{", "}", depth=0)

    def key(self) -> Reading[None]:
        yield from self.string((yield from self.cursor.require(*self.quotes)))
        yield from self._space()
        self.emit((yield from self.cursor.require(":")))

    def string(self, mark: str) -> Reading[None]:
        """From just after the opening quote."""
        self.emit('"')
        while True:
            yield from self.cursor.run(_UNESCAPED, self.emit)
            if (yield from self.cursor.require('"', "\\")) == '"':
                self.emit('"')
                return
            escape = yield from self.cursor.require(*'"\\/bfnrtu')
            for _ in range(4 if escape == "u" else 0):
                escape += yield from self.cursor.require(*HEX_DIGITS)
            self.emit("\\" + escape)

    def value(self, depth: int) -> Reading[None]:
        match (yield from self.cursor.accept("{", "[", *self.quotes)):
            case "{":
                yield from self._members("{", "}", depth + 1)
            case "[":
                yield from self._members("[", "]", depth + 1)
            case None:
                yield from self._scalar()
            case mark:
                yield from self.string(mark)

    def _members(self, opening: str, closing: str, depth: int) -> Reading[None]:
        if depth > MAX_NESTING:
            raise Mismatch
        self.emit(opening)
        yield from self._space()
        delimiter = yield from self.cursor.accept(closing)
        while delimiter != closing:
            if opening == "{":
                yield from self.key()
                yield from self._space()
            yield from self.value(depth)
            yield from self._space()
            if (delimiter := (yield from self.cursor.require(",", closing))) == ",":
                self.emit(",")
                yield from self._space()
        self.emit(closing)

    def _scalar(self) -> Reading[None]:
        word = yield from self.cursor.run(_SCALAR_CHARACTERS)
        word = PYTHON_CONSTANTS.get(word, word)
        if not _SCALAR.fullmatch(word):
            raise Mismatch
        self.emit(word)

    def _space(self) -> Reading[None]:
        self.emit((yield from self.cursor.space()))


def escaped(text: str) -> str:
    """`text` as it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
