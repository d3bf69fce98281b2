"""The notations in which models write a tool call's arguments. Each is parsed into JSON text.

    json_object   {"city": "Bern"}
    python        (city="Bern")
    gemma         {city:<|"|>Bern<|"|>}
    tagged        <parameter=city>Bern</parameter>, with any tags
    nested        <city>Bern</city>

A notation implements `Arguments`, and is named by a format in `formats/table.py` or tried by
`formats/derive_arguments.py`. `rules.py` and `raw_strings.py` build the grammars that they share.
"""

from typing import Any, Protocol

from gateway.chat.cursor import Cursor, Reading, Sink
from gateway.chat.lark import LarkBuilder
from gateway.chat.parameters import Parameters


class Arguments(Protocol):
    """A notation of arguments: how to write them, how to constrain them, and how to parse them."""

    @property
    def markers(self) -> str:
        """Text that contains every special token which the notation uses."""

    def write(self, arguments: dict[str, Any]) -> str:
        """Return `arguments` as the model would write them."""

    def rule(self, lark: LarkBuilder, parameters: Parameters) -> str:
        """Return a Lark expression for the arguments that `parameters` allows."""

    def read(self, cursor: Cursor, parameters: Parameters, emit: Sink) -> Reading[None]:
        """Emit the arguments as a JSON object, piece by piece, or raise Mismatch."""
