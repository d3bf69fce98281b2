"""Reads a command line and the environment as llama-server does.

argparse cannot: it takes `-mm x` for `-m m`, and refuses a value that begins with a dash.
"""

import difflib
import json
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
from protocol.options import OptionField, declared

T = TypeVar("T")
Given = dict[tuple[type, str], Any]  # the values that a user has set, by class and field

_PREFIX = "LLAMA_ARG_"
_NEGATIVE_PREFIX = "LLAMA_ARG_NO_"
_VALUE_IS_OPTIONAL = {"-fa", "--flash-attn", "-fit", "--fit"}
_TRUE = {"1", "true", "on", "yes", "enabled"}
_FALSE = {"0", "false", "off", "no", "disabled"}
_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)')(?:\s+#.*)?""")
_NOT_UTF8 = (
    "it is not UTF-8 text; save it as UTF-8, with your editor's choice of encoding, with"
    " Set-Content -Encoding utf8 in PowerShell, or with iconv -t UTF-8"
)


class SettingsError(Exception):
    """A flag, a variable or a settings file is wrong. The message is for the user."""


def values_for(owner: type, given: Given) -> dict[str, Any]:
    """Return the given values of one settings class, by field name."""
    return {name: value for (kind, name), value in given.items() if kind is owner}


def build(owner: type[T], given: Given) -> T:
    """Build a settings class from the given values and its defaults."""
    return owner(**values_for(owner, given))


class Flags:
    """A parser for the flags and variables that some settings classes declare with `Option`."""

    def __init__(self, *owners: type) -> None:
        self._fields = [field for owner in owners for field in declared(owner)]
        self._by_flag = {flag: field for field in self._fields for flag in field.option.spellings}
        self.ignored: list[str] = []  # flags and variables seen that change nothing here

    def from_environment(self, environment: Mapping[str, str]) -> Given:
        """Read the variables. A true LLAMA_ARG_NO_X turns a switch off, whatever LLAMA_ARG_X is."""
        given: Given = {}
        unread = {name for name, text in environment.items() if name.startswith(_PREFIX) and text}
        for field in self._fields:
            option = field.option
            key = field.owner, field.name
            variable = option.env
            # A field such as `no_slots` is declared by its LLAMA_ARG_NO_ variable.
            is_inverted = bool(option.negations) and variable.startswith(_NEGATIVE_PREFIX)
            if is_inverted:
                variable = variable.replace(_NEGATIVE_PREFIX, _PREFIX)
            unread.discard(variable)
            if option.negations and variable.startswith(_PREFIX):
                negation = variable.replace(_PREFIX, _NEGATIVE_PREFIX)
                unread.discard(negation)
                if _unquote(environment.get(negation, "")).lower() not in ("", *_FALSE):
                    given[key] = is_inverted
                    continue
            if text := _clean_variable(field, environment.get(variable, "")):
                if not option.flags:  # it has only file flags, so its variable names a file too
                    text = _read_file(variable, text)
                _set_value(given, field, variable, text)
                if is_inverted:
                    given[key] = not given[key]
        self.ignored += sorted(unread)
        return given

    def from_arguments(self, arguments: Sequence[str]) -> Given:
        """Read a command line."""
        given: Given = {}
        stack = list(reversed(arguments))
        secret_flag = None  # the previous flag, if its value was a secret
        while stack:
            flag, text = self._split_argument(stack.pop())
            if flag.startswith("--"):
                flag = flag.replace("_", "-")
            if flag in PRESETS and text is None:
                stack += reversed(PRESETS[flag])
                continue
            if secret_flag and not (self.knows(flag) or flag.startswith("--")):
                raise SettingsError(  # it may be a second key, so it is not quoted
                    f"what follows the value of {secret_flag} is not a flag; join keys with commas"
                )
            is_secret = flag in self._by_flag and self._by_flag[flag].option.is_secret
            secret_flag = flag if is_secret else None
            if text is None:
                text = self._pop_value(flag, stack)
            self.assign(given, flag, text)
            while self.takes_several(flag) and stack and not stack[-1].startswith("-"):
                self.assign(given, flag, stack.pop())
        return given

    def assign(self, given: Given, flag: str, text: str, folder: str = "") -> None:
        """Parse one flag's value into `given`. Relative paths start from `folder`."""
        if flag in INERT_FLAGS and flag not in self._by_flag:
            self.ignored.append(flag)
            return
        if flag in LACKING_SWITCHES and not self.knows(flag) and text.strip().lower() in _FALSE:
            return
        field = self._field(flag)
        key = field.owner, field.name
        before = given.get(key, field.default)
        if flag in field.option.file_flags.split():
            text = _read_file(flag, _resolve_path(text, folder))
        _set_value(given, field, flag, text, folder)
        if flag in field.option.negations.split():
            given[key] = not given[key]
        if flag in INERT_FLAGS and given[key] == before:  # --slots, unless it undoes --no-slots
            self.ignored.append(flag)

    def knows(self, flag: str) -> bool:
        """Return whether the flag is accepted, even if it has no effect."""
        return flag in self._by_flag or flag in INERT_FLAGS

    def flag_for_key(self, key: str) -> str:
        """Return the flag for a key in a file, which is a flag without dashes, or a variable."""
        options = [field.option for field in self._fields]
        for option in options:
            if key == option.env:
                return (option.flags or option.file_flags).split()[0]
        if key in FLAGS_BY_VARIABLE:
            return FLAGS_BY_VARIABLE[key]
        for option in options:
            if option.negations and key == option.env.replace(_PREFIX, _NEGATIVE_PREFIX):
                return option.negations.split()[0]
        name = key.removeprefix(_PREFIX).lower() if key.startswith(_PREFIX) else key
        name = name.lstrip("-").replace("_", "-")
        return f"-{name}" if self.knows(f"-{name}") else f"--{name}"

    def repeats(self, flag: str) -> bool:
        return flag in self._by_flag and self._by_flag[flag].option.repeats

    def takes_several(self, flag: str) -> bool:
        return flag in self._by_flag and self._by_flag[flag].option.takes_several

    def takes_json_items(self, flag: str) -> bool:
        return flag in self._by_flag and self._by_flag[flag].option.from_json is not None

    def takes_object(self, flag: str) -> bool:
        return flag in self._by_flag and self._by_flag[flag].plain_type == dict[str, Any]

    def takes_text(self, flag: str) -> bool:
        return flag in self._by_flag and self._by_flag[flag].plain_type is str

    def takes_path(self, flag: str) -> bool:
        if flag not in self._by_flag:
            return False
        option = self._by_flag[flag].option
        return option.is_path or flag in option.file_flags.split()

    def _split_argument(self, argument: str) -> tuple[str, str | None]:
        """Split `--flag=value`, or `-c 4096` when a Compose file passes it as one argument."""
        flag, space, text = argument.partition(" ")
        if space and self.knows(flag):
            return flag, _unquote(text)
        flag, equals, text = argument.partition("=")
        return flag, text if equals else None

    def _pop_value(self, flag: str, stack: list[str]) -> str:
        """Return a flag's value, taking the next argument if the flag needs one."""
        if not self._takes_value(flag):
            return "true"
        if flag in _VALUE_IS_OPTIONAL and (not stack or stack[-1].startswith("-")):
            return "on"
        if not stack:
            raise SettingsError(f"{flag} needs a value")
        return stack.pop()

    def _field(self, flag: str) -> OptionField:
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
    """Read a UTF-8 file. A pipe's text is cached, since SIGHUP reads every file again."""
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


def _clean_variable(field: OptionField, text: str) -> str:
    """Remove the quotes and comments that a shell would, but Compose and --env-file pass on."""
    value = _unquote(text)
    if field.plain_type in (int, float, bool):
        return re.split(r"\s+#", value)[0]
    is_quoted = _QUOTED.fullmatch(text.strip())
    is_word = field.option.is_path or field.option.parse or field.plain_type is not str
    return value if is_quoted or is_word else text.removesuffix("\r")


def _unquote(text: str) -> str:
    if quoted := _QUOTED.fullmatch(text.strip()):
        return quoted[1] or quoted[2] or ""
    return text.strip()


def _read_file(source: str, path: str) -> str:
    try:
        return read_text(Path(_resolve_path(path, "")))
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{source}: cannot read {path}: {error}") from None


def _resolve_path(value: Any, folder: str) -> Any:
    """Expand ~ in a path, or in the paths of some adapters, and join it to `folder`."""
    if isinstance(value, tuple):
        return tuple(replace(each, path=_resolve_path(each.path, folder)) for each in value)
    if not value:
        return value
    # pathlib would raise on ~nobody, and normalize a path that needs no change.
    return os.path.join(folder, os.path.expanduser(value))  # noqa: PTH111, PTH118


def _set_value(given: Given, field: OptionField, source: str, text: str, folder: str = "") -> None:
    """Parse, check and store a field's value. Errors name `source`, the flag or variable."""
    try:
        text.encode()  # bytes that are not UTF-8 could not be handed to a worker
        value = field.option.bounded(_parse_value(field, text))
    except ValueError as error:
        if not field.option.is_secret:
            raise SettingsError(f"{source} {textwrap.shorten(text, 80)!r}: {error}") from None
        problem = "it is not UTF-8" if isinstance(error, UnicodeError) else error
        raise SettingsError(f"{source}: {problem}") from None
    if field.option.is_path:
        value = _resolve_path(value, folder)
    key = field.owner, field.name
    given[key] = given.get(key, ()) + value if field.option.repeats else value


def _parse_json_items(text: str) -> list[object]:
    """Parse a JSON list, or JSON values with spaces or commas between them."""
    items: list[object] = []
    while text := text.lstrip(", \t\r\n"):
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON: {error}") from None
        items += value if isinstance(value, list) else [value]
        text = text[end:]
    return items


def _parse_value(field: OptionField, text: str) -> Any:
    if field.option.from_json and text.lstrip().startswith(("{", "[")):
        return tuple(map(field.option.from_json, _parse_json_items(text)))
    if field.option.parse:
        return field.option.parse(text)
    kind = field.plain_type
    word = text.strip().lower()
    if kind is str:
        return text
    if kind is bool:
        if word not in _TRUE | _FALSE:
            raise ValueError("write true or false")
        return word in _TRUE
    if issubclass(kind, Enum):
        choices = {member.value: member for member in kind}
        if "on" in choices and word in _TRUE | _FALSE:
            word = "on" if word in _TRUE else "off"
        if word not in choices:
            raise ValueError(f"choose from {', '.join(choices)}")
        return choices[word]
    try:
        if math.isfinite(number := kind(word)):
            return number
    except (ValueError, OverflowError):
        pass
    raise ValueError("write a whole number" if kind is int else "write a number")
