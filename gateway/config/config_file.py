"""Reads settings from the TOML file of --config. Its keys are the flags, without the dashes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gateway.config.flags import Flags, Given, SettingsError
from gateway.config.toml_file import TomlFile

VERSION = 1

_Classes = tuple[type, ...]


def read_config(file: TomlFile, flags: Flags, shared_only: _Classes) -> tuple[Given, list[Given]]:
    """Return the top-level values, and each model's. A model may set no field of `shared_only`."""
    top = {key: value for key, value in file.document.items() if key not in ("models", "keys")}
    version = top.pop("version", VERSION)
    if version not in (VERSION, str(VERSION)):
        raise file.error(f"version is {version!r}; this release reads {VERSION}", "version")
    models = [
        _read_table(table, file, flags, shared_only, "models", index)
        for index, table in enumerate(tables_of(file, "models"))
    ]
    return _read_table(top, file, flags, ()), models


def tables_of(file: TomlFile, name: str) -> list[dict[str, Any]]:
    """Return the file's [[name]] tables. Raise if the name has any other kind of value."""
    tables = file.document.get(name)
    if tables is None:
        return []
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise file.error(f"{name}: give each {name.removesuffix('s')} a [[{name}]] table", name)
    return tables


def _read_table(
    table: Mapping[str, Any], file: TomlFile, flags: Flags, forbidden: _Classes, *place: str | int
) -> Given:
    folder = Path(file.path).expanduser().absolute().parent
    where = "{}[{}].".format(*place) if place else ""
    given: Given = {}
    for key, value in table.items():
        flag = flags.flag_for_key(key)
        try:
            if flag == "--config":
                raise SettingsError("a config file cannot name another")
            if flags.takes_json_items(flag):
                value = _tables_as_json(value)
            if isinstance(value, dict) and not flags.takes_object(flag):
                raise SettingsError("write a string, a number, true, false or a list of them")
            for text in _to_arguments(value, flags.repeats(flag)):
                flags.assign(given, flag, text, str(folder))
            if any(owner in forbidden for owner, _ in given):
                raise SettingsError("this is for the whole server; move it above the first model")
        except SettingsError as error:
            raise file.error(f"{where}{key}: {error}", *place, key) from None
    return given


def _tables_as_json(value: Any) -> list[Any]:
    """Return a value as a list, in which each table is written as JSON."""
    items = value if isinstance(value, list) else [value]
    return [json.dumps(item, default=str) if isinstance(item, dict) else item for item in items]


def _to_arguments(value: Any, repeats: bool) -> list[str]:
    """Convert a TOML value to the arguments that would be typed for it."""
    if isinstance(value, dict):
        return [json.dumps(value, default=str)]
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise SettingsError("write a string, a number, true, false or a list of them")
    texts = [str(item) for item in items]
    return texts if repeats else [",".join(texts)]
