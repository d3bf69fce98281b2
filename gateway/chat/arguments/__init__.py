"""The ways in which models write a call's arguments. Each is read into JSON text."""

from typing import Any, Protocol

from gateway.chat.cursor import Cursor, Reading, Sink
from gateway.chat.lark import Lark
from gateway.chat.parameters import Parameters


class Arguments(Protocol):
    @property
    def markers(self) -> str:
        """Text that spells every special token which arguments can hold."""

    def write(self, arguments: dict[str, Any]) -> str: ...

    def rule(self, lark: Lark, parameters: Parameters) -> str: ...

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        """Emits a JSON object piece by piece, or raises `Mismatch` before it is whole."""
