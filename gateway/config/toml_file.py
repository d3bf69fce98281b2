"""A TOML file, and errors that name a line of it."""

import re
import tomllib
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gateway.config.flags import SettingsError, read_text

# These quote a name from the file, which may be a secret that was pasted in the wrong place.
_QUOTING = re.compile(r"^(Cannot \D*?|Duplicate \D*?) [('\"].*(?= \(at )")


@dataclass(frozen=True, slots=True)
class TomlFile:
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
        """`place` leads to a value. If that is missing, the line is its table's."""
        while not _holds(self.document, place):
            place = place[:-1]
        line = f" (at line {self._line_of(place)})" if place else ""
        return SettingsError(f"{self.path}: {message}{line}")

    def _line_of(self, place: tuple[str | int, ...]) -> int:
        """tomllib keeps no positions, so find the shortest beginning that holds the value."""
        lines = self.text.split("\n")

        def reaches(n_lines: int) -> bool:
            for end in range(n_lines, len(lines)):  # a value may span lines
                with suppress(tomllib.TOMLDecodeError):
                    return _holds(tomllib.loads("\n".join(lines[:end])), place)
            return True

        return bisect_left(range(len(lines)), True, key=reaches)


def _holds(value: Any, place: tuple[str | int, ...]) -> bool:
    try:
        for step in place:
            value = value[step]
    except LookupError:
        return False
    return True
