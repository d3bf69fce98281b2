"""Reads a checkpoint's JSON files, with errors that name the file and the key."""

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from worker.models.errors import ModelError, reading, summarize_error
from worker.models.gguf_file import check_downloaded
from worker.models.source import Source

T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    """A checkpoint's JSON object, whose values are checked when read. A null counts as absent."""

    origin: str  # How an error message names it.
    values: dict[str, Any]

    def get(self, key: str, default: T) -> T:
        """Return the value of `key`, which must be of the default's type."""
        value: Any = self.values.get(key)
        if value is None:
            return default
        if isinstance(default, float) and type(value) is int:
            value = float(value)
        if not isinstance(value, type(default)):
            raise self.error(key, f"a value of type {type(default).__name__}")
        return value

    def positive_int(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key)
        value = default if value is None else value
        if type(value) is not int or not 0 < value < 2**32:
            raise self.error(key, "a positive integer")
        return value

    def positive_float(self, key: str, default: float = 0.0) -> float:
        value = self.get(key, default)
        if not 0 < value < 1e38:
            raise self.error(key, "a positive number")
        return value

    def section(self, key: str) -> "Config":
        return Config(f"{key} in {self.origin}", self.get(key, dict[str, Any]()))

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a setting that llama.cpp cannot follow. An absent one is always accepted."""
        if self.values.get(key) not in (None, *allowed):
            raise self.error(key, " or ".join(map(json.dumps, allowed)) or "none")

    def error(self, key: str, wanted: str) -> ModelError:
        """Return the error that says what `key` holds, and what conversion needs there."""
        found = json.dumps(self.values[key])[:80] if key in self.values else "missing"
        return ModelError(f"{self.origin}: {key} is {found}, but conversion needs {wanted}")


def read_text(source: Source, file: str) -> str:
    if file not in source.files:
        raise ModelError(f"{source.name} has no {file}, which conversion to GGUF needs")
    path = source.fetch(file)
    check_downloaded(path)
    try:
        with reading(path):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(
            f"{source.name}/{file} is not UTF-8 text: {summarize_error(error)}"
        ) from error


def read_json(source: Source, file: str, kind: type[T]) -> T:
    try:
        value = json.loads(read_text(source, file))
    except json.JSONDecodeError as error:
        raise ModelError(f"{source.name}/{file} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise ModelError(f"{source.name}/{file} must hold a JSON {kind.__name__}")
    return value


def read_config(source: Source, file: str, *, optional: bool = False) -> Config:
    """Read a JSON object. An optional file that is missing counts as empty."""
    is_absent = optional and file not in source.files
    return Config(f"{source.name}/{file}", {} if is_absent else read_json(source, file, dict))
