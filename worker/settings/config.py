"""A TOML file that lists models. Its keys are the flags, without their leading dashes."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worker.settings.flags import Flags, Given, SettingsError

VERSION = 1

Barred = tuple[type, ...]


def read_config(path: str, flags: Flags, shared_only: Barred) -> tuple[Given, list[Given]]:
    """The file's top-level values, and each model's. A model may set no field of `shared_only`."""
    try:
        file = Path(path).expanduser().absolute()
        document = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, RuntimeError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise SettingsError(f"--config {path}: {error}") from None
    if (version := document.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise SettingsError(f"{path}: version is {version!r}; this release reads {VERSION}")
    tables = document.pop("models", None)
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise SettingsError(f"{path}: models: give each model a [[models]] table")
    models = [
        _read_table(table, f"{path}: models[{index}].", file.parent, flags, shared_only)
        for index, table in enumerate(tables)
    ]
    return _read_table(document, f"{path}: ", file.parent, flags, ()), models


def _read_table(
    table: Mapping[str, Any], where: str, folder: Path, flags: Flags, barred: Barred
) -> Given:
    given: Given = {}
    for key, value in table.items():
        name = key.lstrip("-").replace("_", "-")
        flag = f"-{name}" if flags.knows(f"-{name}") else f"--{name}"
        try:
            if flag == "--config":
                raise SettingsError("a config file cannot name another")
            if isinstance(value, dict) and not flags.takes_object(flag):
                raise SettingsError("write a string, a number, true, false or a list of them")
            for text in _spellings(value, flags.repeats(flag)):
                flags.assign(given, flag, text, str(folder))
            if any(owner in barred for owner, _ in given):
                raise SettingsError("this is for the whole server; move it above the first model")
        except SettingsError as error:
            raise SettingsError(f"{where}{key}: {error}") from None
    return given


def _spellings(value: Any, repeats: bool) -> list[str]:
    """A TOML value as the arguments that would be typed for it."""
    if isinstance(value, dict):
        return [json.dumps(value, default=str)]
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise SettingsError("write a string, a number, true, false or a list of them")
    texts = [str(item) for item in items]
    return texts if repeats else [",".join(texts)]
