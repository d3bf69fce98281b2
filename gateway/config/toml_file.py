"""Reads a TOML file, and makes errors that name a line of it."""

import re
import tomllib
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gateway.config.flags import SettingsError, read_text

# These errors of tomllib quote a name, which may be a secret that was pasted in the wrong place.
_QUOTING = re.compile(r"^(Cannot \D*?|Duplicate \D*?) [('\"].*(?= \(at )")


@dataclass(frozen=True, slots=True)
class TomlFile:
    """A parsed TOML file. It keeps its text, to find the line of a bad value."""

    path: str
    text: str = field(repr=False, compare=False)
    document: dict[str, Any] = field(repr=False, compare=False)

    @classmethod
    def read(cls, path: str) -> Self:
        try:
            text = read_text(Path(path).expanduser())
        except (OSError, RuntimeError, UnicodeError) as error:
            raise SettingsError(f"--config {path}: {error}") from None
        try:
            return cls(path, text, tomllib.loads(text))
        except (ValueError, RecursionError) as error:
            last = f"line {len(text.splitlines())}, the end"
            problem = _QUOTING.sub(r"\1 this again", str(error)).replace("end of document", last)
            raise SettingsError(f"--config {path}: {problem}") from None

    def error(self, message: str, *place: str | int) -> SettingsError:
        """Return an error that names the line of the value at `place`, a path of keys and indexes.

        If that value is missing, the line is that of its table.
        """
        while not _has_value(self.document, place):
            place = place[:-1]
        line = f" (at line {self._line_of(place)})" if place else ""
        return SettingsError(f"{self.path}: {message}{line}")

    def _line_of(self, place: tuple[str | int, ...]) -> int:
        """Find the fewest first lines that hold a value, since tomllib keeps no positions."""
        lines = self.text.split("\n")

        def includes_value(n_lines: int) -> bool:
            for end in range(n_lines, len(lines)):  # a value may span lines
                with suppress(tomllib.TOMLDecodeError):
                    return _has_value(tomllib.loads("\n".join(lines[:end])), place)
            return True

        return bisect_left(range(len(lines)), True, key=includes_value)


def _has_value(value: Any, place: tuple[str | int, ...]) -> bool:
    try:
        for step in place:
            value = value[step]
    except LookupError:
        return False
    return True
