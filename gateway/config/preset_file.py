"""Reads the INI file of --models-preset as llama-server does.

configparser cannot: it differs on comments, repeated keys and indents.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gateway.config.flags import Flags, Given, SettingsError, read_text

EVERY_MODEL = "*"

_HEADER = re.compile(r"\[([^\]]*)\]\s*(?:[;#].*)?")
_PAIR = re.compile(r"([A-Za-z_][\w.-]*)\s*=\s*(.*)", re.ASCII)
_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)')\s*(?:[;#].*)?""")
_UNUSED = ("version", "stop-timeout", "__PRESET_STOP_TIMEOUT")
_PROSE_FLAGS = ("--chat-template", "--grammar", "--reasoning-budget-message")


class Section(NamedTuple):
    """The values of one [name] section."""

    given: Given
    place: str  # the file and line, for errors


class Presets(NamedTuple):
    """The sections of a preset file."""

    sections: dict[str, Section]  # by name, as it is written
    passed_over: list[str]  # log lines about sections that a later one replaced


def read_presets(path: str, flags: Flags, shared_only: tuple[type, ...]) -> Presets:
    """Read a preset file. As in llama-server, keys of the `shared_only` classes are ignored."""
    try:
        lines = read_text(Path(path)).split("\n")
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"--models-preset {path}: {error}") from None

    presets = Presets({}, [])
    name = "default"
    for number, line in enumerate(map(str.strip, lines), 1):
        place = f"{path}, at line {number}"
        if (header := _HEADER.fullmatch(line)) and header[1].strip():
            name = header[1].strip()
            if earlier := presets.sections.get(name):
                why = f"line {number} has a section of the same name"
                presets.passed_over.append(f"[{name}] ({earlier.place}) is passed over: {why}")
            presets.sections[name] = Section({}, place)
        elif pair := _PAIR.fullmatch(line):
            if pair[1] in _UNUSED:
                continue
            flag = flags.flag_for_key(pair[1])
            try:
                values = _read_value(flags, flag, pair[2])
            except SettingsError as error:
                raise SettingsError(f"{path}: {pair[1]}: {error} (at line {number})") from None
            if any(owner in shared_only for owner, _ in values):
                flags.ignored.append(flag)
                continue
            given = presets.sections.setdefault(name, Section({}, place)).given
            for key, value in values.items():
                given[key] = given.get(key, ()) + value if flags.repeats(flag) else value
        elif line and line[0] not in ";#":
            raise SettingsError(f"{path}: write [name] or key = value (at line {number})")
    return presets


def canonical_name(name: str) -> str:
    """Normalize a name as downloads are named: owner/name:UD-Q4_K_XL is owner/name:Q4_K_XL."""
    repo, _, tag = name.rpartition(":")
    return f"{repo}:{re.split('[-.]', tag)[-1].upper()}" if repo else name


def _read_value(flags: Flags, flag: str, text: str) -> Given:
    """Parse the first reading of a value that the flag accepts, or raise the first one's error."""
    errors = []
    for reading in _readings(flags, flag, text):
        values: Given = {}
        try:
            if reading or not flags.knows(flag) or flags.takes_text(flag):
                flags.assign(values, flag, reading)
        except SettingsError as error:
            errors.append(error)
        else:
            return values
    raise errors[0]


def _readings(flags: Flags, flag: str, text: str) -> Iterator[str]:
    """Yield the ways to cut off a value's comment, best first. A value may itself hold ; or #."""
    if quoted := _QUOTED.fullmatch(text):
        yield quoted[1] or quoted[2] or ""
        return
    ends = [mark.start() for mark in re.finditer("[;#]", text)] + [len(text)]
    longest_first = [text[:end].strip() for end in reversed(ends)]
    before_a_spaced_mark = re.split(r"(?:^|\s)[;#]", text)[0].strip()
    if flags.takes_object(flag):
        yield from longest_first
    elif flag == "--samplers":
        yield from (each for each in longest_first if len(each) <= len(before_a_spaced_mark))
    elif flag in _PROSE_FLAGS:
        yield before_a_spaced_mark
    elif flags.takes_path(flag):
        yield next((each for each in longest_first if _exists(each)), longest_first[-1])
    else:
        yield longest_first[-1]


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError, ValueError):
        return False
