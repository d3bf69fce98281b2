"""Read a command line and the environment as llama-server does.

argparse cannot: it takes `-mm x` for `-m m`, and refuses a value that begins with a dash.
"""

import difflib
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from protocol.options import Declared, declared
from worker.settings.inert import INERT_FLAGS

T = TypeVar("T")
Given = dict[tuple[type, str], Any]  # values by their class and field

_TRUE = {"1", "true", "on", "yes", "enabled"}
_FALSE = {"0", "false", "off", "no", "disabled"}


class SettingsError(Exception):
    pass


def values_for(owner: type, given: Given) -> dict[str, Any]:
    return {name: value for (kind, name), value in given.items() if kind is owner}


def build(owner: type[T], given: Given) -> T:
    return owner(**values_for(owner, given))


class Flags:
    """The flags that some dataclasses declare."""

    def __init__(self, *owners: type) -> None:
        self._fields = [field for owner in owners for field in declared(owner)]
        self._by_flag = {flag: field for field in self._fields for flag in field.option.spellings}
        self.ignored: list[str] = []  # flags seen that change nothing here

    def from_environment(self, environment: Mapping[str, str]) -> Given:
        given: Given = {}
        for field in self._fields:
            variable = field.option.env
            negated = variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")
            if field.option.negations and negated in environment:
                given[field.owner, field.name] = False
            elif text := environment.get(variable, ""):
                _put(given, field, variable, text if field.option.flags else _read(variable, text))
        return given

    def from_arguments(self, arguments: Sequence[str]) -> Given:
        given: Given = {}
        waiting = list(reversed(arguments))
        while waiting:
            flag, attached, text = waiting.pop().partition("=")
            flag = flag.replace("_", "-") if flag.startswith("--") else flag
            if not attached and self._takes_value(flag):
                if flag in ("-fa", "--flash-attn") and (not waiting or waiting[-1][:1] == "-"):
                    waiting.append("on")  # it used to be a plain switch
                if not waiting:
                    raise SettingsError(f"{flag} needs a value")
                text = waiting.pop()
            elif not attached:
                text = "true"
            self.assign(given, flag, text)
        return given

    def assign(self, given: Given, flag: str, text: str) -> None:
        if flag in INERT_FLAGS:
            self.ignored.append(flag)
            return
        field = self._field(flag)
        if flag in field.option.file_flags.split():
            text = _read(flag, text)
        _put(given, field, flag, text)
        if flag in field.option.negations.split():
            given[field.owner, field.name] = not given[field.owner, field.name]

    def knows(self, flag: str) -> bool:
        return flag in self._by_flag or flag in INERT_FLAGS

    def repeats(self, flag: str) -> bool:
        return flag not in INERT_FLAGS and self._field(flag).option.repeats

    def _field(self, flag: str) -> Declared:
        if flag in self._by_flag:
            return self._by_flag[flag]
        if not flag.startswith("-"):
            raise SettingsError(f"{flag!r} is not a flag; name a model with -m or -hf")
        close = difflib.get_close_matches(flag, self._by_flag, 1, 0.85)
        hint = f"did you mean {close[0]}?" if close else "--help lists those that are"
        raise SettingsError(f"the flag {flag} is not supported; {hint}")

    def _takes_value(self, flag: str) -> bool:
        if flag in INERT_FLAGS:
            return INERT_FLAGS[flag]
        return not _is_switch(self._field(flag))

    def help(self) -> str:
        return "\n".join(line for field in self._fields for line in _help_lines(field))


def _read(source: str, path: str) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{source}: cannot read {path}: {error}") from None


def _put(given: Given, field: Declared, source: str, text: str) -> None:
    try:
        value = field.option.bounded(_convert(field, text))
    except ValueError as error:
        raise SettingsError(f"{source} {textwrap.shorten(text, 80)!r}: {error}") from None
    key = field.owner, field.name
    given[key] = given.get(key, ()) + value if field.option.repeats else value


def _plain_type(hint: Any) -> Any:
    members = get_args(hint) if get_origin(hint) is UnionType else (hint,)
    return next(member for member in members if member is not NoneType)


def _is_switch(field: Declared) -> bool:
    return _plain_type(field.type) is bool and not field.option.parse


def _convert(field: Declared, text: str) -> Any:
    if field.option.parse:
        return field.option.parse(text)
    kind, word = _plain_type(field.type), text.strip().lower()
    if kind is str:
        return text
    if kind is bool:
        if word not in _TRUE | _FALSE:
            raise ValueError("write true or false")
        return word in _TRUE
    if issubclass(kind, Enum):
        choices = {member.value: member for member in kind}
        if "on" in choices:
            word = "on" if word in _TRUE else "off" if word in _FALSE else word
        if word not in choices:
            raise ValueError(f"choose from {', '.join(choices)}")
        return choices[word]
    try:
        if math.isfinite(number := kind(word)):
            return number
    except (ValueError, OverflowError):
        pass
    raise ValueError("write a whole number" if kind is int else "write a number")


def _help_lines(field: Declared) -> Iterable[str]:
    option, kind = field.option, _plain_type(field.type)
    flags = option.spellings
    if not flags:
        return
    notes = []
    if isinstance(kind, type) and issubclass(kind, Enum):
        notes.append("|".join(member.value for member in kind))
    if field.default and not option.parse and field.default != -1:
        notes.append(f"default {field.default}".lower())
    if option.env:
        notes.append(option.env)
    yield f"  {', '.join(flags)}{'' if _is_switch(field) else ' VALUE'}"
    yield f"        {option.help}" + (f" ({'; '.join(notes)})" if notes else "")
