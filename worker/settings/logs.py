"""The log's flags and format. Whatever a line holds, it stays one line of plain text."""

import json
import logging
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

from protocol.options import Option
from worker.settings.flags import SettingsError

_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_PLAIN = re.compile(r"[\w.:/,-]+")


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


@dataclass(frozen=True, slots=True)
class LogSettings:
    verbose: Annotated[
        bool, Option("log everything, llama.cpp's lines too", "-v --verbose --log-verbose")
    ] = False
    verbosity: Annotated[
        int,
        Option(
            "1 errors, 2 warnings, 3 requests, 4 all",
            "-lv --verbosity --log-verbosity",
            env="LLAMA_ARG_LOG_VERBOSITY",
            low=0,
            high=4,
            clamp=True,
        ),
    ] = 3
    disabled: Annotated[bool, Option("log nothing", "--log-disable")] = False
    format: Annotated[LogFormat, Option("the log's format", "--log-format")] = LogFormat.TEXT
    file: Annotated[
        str, Option("also log to this file", "--log-file", env="LLAMA_ARG_LOG_FILE", is_path=True)
    ] = ""

    @property
    def shows_everything(self) -> bool:
        return self.level == logging.DEBUG

    @property
    def level(self) -> int:
        return _LEVELS[0 if self.disabled else -1 if self.verbose else self.verbosity]


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = (
            f"{name}={_plain(value)}" for name, value in getattr(record, "fields", {}).items()
        )
        line = " ".join(
            [self.formatTime(record, "%F %T"), record.levelname[0], record.getMessage(), *fields]
        )
        lines = [
            line,
            *(self.formatException(record.exc_info).splitlines() if record.exc_info else ()),
        ]
        return "\n    ".join(
            _CONTROL.sub(lambda found: ascii(found[0])[1:-1], each) for each in lines
        )


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}))


def _plain(value: object) -> str:
    text = str(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(value)


def start_logging(settings: LogSettings) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    try:
        handlers += [logging.FileHandler(settings.file)] if settings.file else []
    except OSError as error:
        raise SettingsError(f"--log-file {settings.file}: {error.strerror}") from None
    for handler in handlers:
        handler.setFormatter(_Json() if settings.format is LogFormat.JSON else _Text())
    logging.basicConfig(handlers=handlers, level=max(settings.level, logging.WARNING), force=True)
    logging.getLogger("slotpool").setLevel(settings.level)
