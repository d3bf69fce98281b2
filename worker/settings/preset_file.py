"""llama-server's INI file of presets. configparser differs on comments, repeats and indents."""

import re
from pathlib import Path
from typing import NamedTuple

from worker.settings.flags import Flags, Given, SettingsError, read_text

EVERY_MODEL = "*"
_HEADER = re.compile(r"\[([^\]]*)\]\s*(?:[;#].*)?")
_PAIR = re.compile(
    r"""([A-Za-z_][\w.-]*)\s*=\s*(?:"([^"]*)"\s*|'([^']*)'\s*|([^;#]*))(?:[;#].*)?""", re.ASCII
)
_UNUSED = ("version", "stop-timeout")


class Section(NamedTuple):
    given: Given
    place: str  # for errors


def read_presets(path: str, flags: Flags, shared_only: tuple[type, ...]) -> dict[str, Section]:
    """By name. As in llama-server, keys that are for the whole server are passed over."""
    try:
        lines = read_text(Path(path)).split("\n")
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"--models-preset {path}: {error}") from None
    sections: dict[str, Section] = {}
    name = "default"
    for number, line in enumerate(map(str.strip, lines), 1):
        place = f"{path}, at line {number}"
        if (header := _HEADER.fullmatch(line)) and header[1].strip():
            name = _canonical(header[1].strip())
            sections[name] = Section({}, place)
        elif pair := _PAIR.fullmatch(line):
            if pair[1] in _UNUSED:
                continue
            own: Given = {}
            value = pair[2] or pair[3] or (pair[4] or "").strip()
            try:
                flags.assign(own, flag := flags.named(pair[1]), value)
            except SettingsError as error:
                raise SettingsError(f"{path}: {pair[1]}: {error} (at line {number})") from None
            if any(owner in shared_only for owner, _ in own):
                flags.ignored.append(flag)
            else:
                sections.setdefault(name, Section({}, place)).given.update(own)
        elif line and line[0] not in ";#":
            raise SettingsError(f"{path}: write [name] or key = value (at line {number})")
    return sections


def _canonical(name: str) -> str:
    """As downloads are named: owner/name:UD-Q4_K_XL is :Q4_K_XL."""
    repo, _, tag = name.rpartition(":")
    return f"{repo}:{re.split('[-.]', tag)[-1].upper()}" if repo else name
