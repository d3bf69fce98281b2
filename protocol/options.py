"""Declares a setting once for its flags, environment variable, config key and request field."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

INT32_MAX = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Option:
    """The help, flags and limits of a dataclass field, given with `Annotated`.

    Several flags in one string are separated by spaces.
    """

    help: str
    flags: str = ""
    negations: str = ""  # flags that turn a switch off
    file_flags: str = ""  # flags whose argument is a file that holds the value
    env: str = ""
    low: float | None = None
    high: float | None = None
    clamp: bool = False  # whether a value out of range is clamped, rather than refused
    parse: Callable[[str], Any] | None = None
    repeats: bool = False  # whether each use of the flag adds to a tuple
    takes_several: bool = False  # whether several values may follow one flag
    from_json: Callable[[object], Any] | None = None  # reads one item that is given as JSON
    is_path: bool = False  # if so, ~ is expanded, and a config file's own folder is the base
    is_secret: bool = False  # if so, no error quotes it

    @property
    def spellings(self) -> list[str]:
        """Every flag that sets the field."""
        return f"{self.flags} {self.negations} {self.file_flags}".split()

    def bounded(self, value: Any) -> Any:
        """Return a value that is in range. Clamp any other, or raise ValueError."""
        if self.low is not None and not value >= self.low:
            if not self.clamp:
                raise ValueError(f"must be at least {self.low}")
            return type(value)(self.low)
        if self.high is not None and value > self.high:
            if not self.clamp:
                raise ValueError(f"must be at most {self.high}")
            return type(value)(self.high)
        return value


@dataclass(frozen=True, slots=True)
class OptionField:
    """A dataclass field that carries an `Option`."""

    owner: type  # the dataclass
    name: str
    type: Any
    default: Any
    option: Option

    @property
    def plain_type(self) -> Any:
        """The field's type without `| None`."""
        members = get_args(self.type) if get_origin(self.type) is UnionType else (self.type,)
        return next(member for member in members if member is not NoneType)

    @property
    def is_switch(self) -> bool:
        """Whether the field's flags take no value."""
        return self.plain_type is bool and not self.option.parse


@cache
def declared(owner: Any) -> tuple[OptionField, ...]:
    """Return the fields of a dataclass that carry an `Option`."""
    hints = get_type_hints(owner, include_extras=True)
    return tuple(
        OptionField(owner, field.name, hints[field.name].__origin__, field.default, option)
        for field in fields(owner)
        for option in getattr(hints[field.name], "__metadata__", ())
    )


def comma_list(text: str) -> tuple[str, ...]:
    """Split text at commas, strip the items, and drop the empty ones."""
    return tuple(item.strip() for item in text.split(",") if item.strip())


def unescape(text: str) -> str:
    """Turn the escapes that people type in a shell into their characters."""
    parts = text.split("\\\\")
    for typed, meant in (("\\n", "\n"), ("\\r", "\r"), ("\\t", "\t"), ('\\"', '"'), ("\\'", "'")):
        parts = [part.replace(typed, meant) for part in parts]
    return "\\".join(parts)
