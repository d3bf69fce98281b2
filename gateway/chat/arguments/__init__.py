"""The ways in which models write a call's arguments. Each is read into JSON text."""

from typing import Protocol

from gateway.chat.cursor import Cursor, Reading, Sink
from gateway.chat.lark import Lark
from gateway.chat.parameters import Parameters


class Arguments(Protocol):
    def example(self, key: str, value: str) -> str:
        """How a single string argument is written."""

    def rule(self, lark: Lark, parameters: Parameters) -> str: ...

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        """Emits a JSON object piece by piece, or raises `Mismatch` before it is whole."""
