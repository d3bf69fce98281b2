"""Read a command line and the environment as llama-server does.

argparse cannot: it takes `-mm x` for `-m m`, and refuses a value that begins with a dash.
"""

import difflib
import math
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from gateway.config.flag_presets import PRESETS
from gateway.config.help import help_text
from gateway.config.inert import FLAGS_BY_VARIABLE, INERT_FLAGS, LACKING_SWITCHES, REFUSAL_ADVICE
from protocol.options import Declared, declared

T = TypeVar("T")
Given = dict[tuple[type, str], Any]  # values by their class and field

_PREFIX, _NEGATIVE_PREFIX = "LLAMA_ARG_", "LLAMA_ARG_NO_"
_VALUE_IS_OPTIONAL = {"-fa", "--flash-attn", "-fit", "--fit"}
_TRUE = {"1", "true", "on", "yes", "enabled"}
_FALSE = {"0", "false", "off", "no", "disabled"}
_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)')(?:\s+#.*)?""")
_NOT_UTF8 = (
    "it is not UTF-8 text; save it as UTF-8, with your editor's choice of encoding, with"
    " Set-Content -Encoding utf8 in PowerShell, or with iconv -t UTF-8"
)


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
        self.ignored: list[str] = []  # flags and variables seen that change nothing here

    def from_environment(self, environment: Mapping[str, str]) -> Given:
        given: Given = {}
        unread = {name for name, text in environment.items() if name.startswith(_PREFIX) and text}
        for field in self._fields:
            variable, key = field.option.env, (field.owner, field.name)
            negative = variable.startswith(_NEGATIVE_PREFIX) and field.option.negations
            variable = variable.replace(_NEGATIVE_PREFIX, _PREFIX) if negative else variable
            has_negation = field.option.negations and variable.startswith(_PREFIX)
            negated = variable.replace(_PREFIX, _NEGATIVE_PREFIX) if has_negation else ""
            unread -= {variable, negated}
            if _unquoted(environment.get(negated, "")).lower() not in ("", *_FALSE):
                given[key] = bool(negative)
            elif text := _variable_value(field, environment.get(variable, "")):
                _put(given, field, variable, text if field.option.flags else _read(variable, text))
                given[key] = not given[key] if negative else given[key]
        self.ignored += sorted(unread)
        return given

    def from_arguments(self, arguments: Sequence[str]) -> Given:
        given: Given = {}
        waiting = list(reversed(arguments))
        secret = ""  # the last flag, if its value was one
        while waiting:
            flag, attached, text = self._split(waiting.pop())
            flag = flag.replace("_", "-") if flag.startswith("--") else flag
            if flag in PRESETS and not attached:
                waiting += reversed(PRESETS[flag])
                continue
            if secret and not (self.knows(flag) or flag.startswith("--")):  # it may be a second key
                raise SettingsError(
                    f"what follows the value of {secret} is not a flag; join keys with commas"
                )
            secret = flag if flag in self._by_flag and self._field(flag).option.is_secret else ""
            if not attached and self._takes_value(flag):
                if flag in _VALUE_IS_OPTIONAL and (not waiting or waiting[-1][:1] == "-"):
                    waiting.append("on")
                if not waiting:
                    raise SettingsError(f"{flag} needs a value")
                text = waiting.pop()
            elif not attached:
                text = "true"
            self.assign(given, flag, text)
        return given

    def assign(self, given: Given, flag: str, text: str, folder: str = "") -> None:
        """Relative paths start from `folder`."""
        if flag in INERT_FLAGS and flag not in self._by_flag:
            self.ignored.append(flag)
            return
        if flag in LACKING_SWITCHES and not self.knows(flag) and text.strip().lower() in _FALSE:
            return
        field = self._field(flag)
        key = field.owner, field.name
        before = given.get(key, field.default)
        if flag in field.option.file_flags.split():
            text = _read(flag, _locate(text, folder))
        _put(given, field, flag, text, folder)
        if flag in field.option.negations.split():
            given[key] = not given[key]
        if flag in INERT_FLAGS and given[key] == before:  # --slots, unless it undoes --no-slots
            self.ignored.append(flag)

    def knows(self, flag: str) -> bool:
        return flag in self._by_flag or flag in INERT_FLAGS

    def named(self, key: str) -> str:
        """The flag that a file means by a key: a flag without its dashes, or its variable."""
        for field in self._fields:
            if key == field.option.env:
                return (field.option.flags or field.option.file_flags).split()[0]
        if key in FLAGS_BY_VARIABLE:
            return FLAGS_BY_VARIABLE[key]
        for field in self._fields:
            if field.option.negations and key == field.option.env.replace(
                _PREFIX, _NEGATIVE_PREFIX
            ):
                return field.option.negations.split()[0]
        name = key.removeprefix(_PREFIX).lower() if key.startswith(_PREFIX) else key
        name = name.lstrip("-").replace("_", "-")
        return f"-{name}" if self.knows(f"-{name}") else f"--{name}"

    def repeats(self, flag: str) -> bool:
        return flag in self._by_flag and self._by_flag[flag].option.repeats

    def takes_object(self, flag: str) -> bool:
        return flag in self._by_flag and self._by_flag[flag].plain_type == dict[str, Any]

    def takes_text(self, flag: str) -> bool:
        return flag in self._by_flag and self._by_flag[flag].plain_type is str

    def takes_path(self, flag: str) -> bool:
        if flag not in self._by_flag:
            return False
        option = self._by_flag[flag].option
        return option.is_path or flag in option.file_flags.split()

    def _split(self, argument: str) -> tuple[str, str, str]:
        """Split `--flag=value`, or `-c 4096` as one item of a Compose file's command has it."""
        flag, space, text = argument.partition(" ")
        if space and self.knows(flag):
            return flag, space, _unquoted(text)
        return argument.partition("=")

    def _field(self, flag: str) -> Declared:
        if flag in self._by_flag:
            return self._by_flag[flag]
        if not flag.startswith("-"):
            raise SettingsError(f"{flag!r} is not a flag; name a model with -m or -hf")
        close = difflib.get_close_matches(flag, self._by_flag, 1, 0.85)
        hint = f"did you mean {close[0]}?" if close else "--help lists those that are"
        raise SettingsError(f"the flag {flag} is not supported; {REFUSAL_ADVICE.get(flag, hint)}")

    def _takes_value(self, flag: str) -> bool:
        if flag in INERT_FLAGS:
            return INERT_FLAGS[flag]
        return flag in _VALUE_IS_OPTIONAL or not self._field(flag).is_switch

    def help(self) -> str:
        return help_text(self._fields)


def read_text(path: Path) -> str:
    """A pipe has its text only once, and SIGHUP reads every file again."""
    try:
        text = path.read_text("utf-8-sig") if path.is_file() else _read_pipe(path)
    except UnicodeError:
        raise UnicodeError(_NOT_UTF8) from None
    if "\0" in text:  # UTF-16 with no byte-order mark
        raise UnicodeError(_NOT_UTF8)
    return text


@cache
def _read_pipe(path: Path) -> str:
    return path.read_text("utf-8-sig")


def _variable_value(field: Declared, text: str) -> str:
    """Read a variable. Compose and --env-file pass on quotes and comments that a shell removes."""
    value = _unquoted(text)
    if field.plain_type in (int, float, bool):
        return re.split(r"\s+#", value)[0]
    is_quoted = _QUOTED.fullmatch(text.strip())
    is_word = field.option.is_path or field.option.parse or field.plain_type is not str
    return value if is_quoted or is_word else text.removesuffix("\r")


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text.strip())
    return quoted[1] or quoted[2] or "" if quoted else text.strip()


def _read(source: str, path: str) -> str:
    try:
        return read_text(Path(_locate(path, "")))
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{source}: cannot read {path}: {error}") from None


def _locate(value: Any, folder: str) -> Any:
    """A path, or adapters with theirs."""
    if isinstance(value, tuple):
        return tuple(replace(each, path=_locate(each.path, folder)) for each in value)
    # pathlib would raise on ~nobody, and respell a path that needs no change.
    return value and os.path.join(folder, os.path.expanduser(value))  # noqa: PTH111, PTH118


def _put(given: Given, field: Declared, source: str, text: str, folder: str = "") -> None:
    try:
        text.encode()  # bytes that are not UTF-8 could not be handed to a worker
        value = field.option.bounded(_convert(field, text))
    except ValueError as error:
        if not field.option.is_secret:
            raise SettingsError(f"{source} {textwrap.shorten(text, 80)!r}: {error}") from None
        problem = "it is not UTF-8" if isinstance(error, UnicodeError) else error
        raise SettingsError(f"{source}: {problem}") from None
    key, value = (
        (field.owner, field.name),
        _locate(value, folder) if field.option.is_path else value,
    )
    given[key] = given.get(key, ()) + value if field.option.repeats else value


def _convert(field: Declared, text: str) -> Any:
    if field.option.parse:
        return field.option.parse(text)
    kind, word = field.plain_type, text.strip().lower()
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
