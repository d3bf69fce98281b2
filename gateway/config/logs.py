"""The log's flags and format. Whatever a line holds, it stays one line of plain text."""

import json
import logging
import os
import re
import select
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

from gateway.config.flags import SettingsError
from protocol.options import Option

_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_PLAIN = re.compile(r"[\w.:/,-]+")
_BACKLOG_BYTES = 4 * 2**20
_LAST_SECONDS = 1.0  # for which the backlog may delay an exit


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


class Unblocking(logging.Handler):
    """Never waits for its reader. What that is not ready for goes to a thread, or is dropped."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor, self._ready = descriptor, select.poll()
        self._ready.register(descriptor, select.POLLOUT)
        self._backlog: deque[bytes] = deque()  # a line stays here until it is written
        self._n_bytes = self._n_dropped = 0
        self._changed = threading.Condition()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._line(record)
        except Exception:
            self.handleError(record)
            return
        with self._changed:
            if not self._backlog and len(line) <= select.PIPE_BUF and self._ready.poll(0):
                self._write(line)
            elif self._n_bytes > _BACKLOG_BYTES:
                self._n_dropped += 1
            else:
                if not self._backlog:
                    threading.Thread(target=self._catch_up, daemon=True).start()
                self._append(line)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _LAST_SECONDS)

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _append(self, line: bytes) -> None:
        self._backlog.append(line)
        self._n_bytes += len(line)

    def _catch_up(self) -> None:
        with self._changed:
            line = self._backlog[0]
        while line:
            self._write(line)
            with self._changed:
                self._n_bytes -= len(self._backlog.popleft())
                if self._n_dropped and not self._backlog:
                    text = f"dropped {self._n_dropped} lines of this log, as it was not being read"
                    notice = logging.LogRecord("slotpool", logging.WARNING, "", 0, text, (), None)
                    self._append(self._line(notice))
                    self._n_dropped = 0
                line = self._backlog[0] if self._backlog else b""
                self._changed.notify_all()

    def _write(self, line: bytes) -> None:
        with suppress(OSError):  # there is nowhere to report it
            while line:
                line = line[os.write(self._descriptor, line) :]


def _plain(value: object) -> str:
    text = str(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(value)


def start_logging(settings: LogSettings) -> None:
    handlers = [Unblocking(2)]
    try:
        if settings.file:
            appending = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            handlers.append(Unblocking(os.open(settings.file, appending, 0o666)))
    except OSError as error:
        raise SettingsError(f"--log-file {settings.file}: {error.strerror}") from None
    for handler in handlers:
        handler.setFormatter(_Json() if settings.format is LogFormat.JSON else _Text())
    logging.basicConfig(handlers=handlers, level=max(settings.level, logging.WARNING), force=True)
    logging.getLogger("slotpool").setLevel(settings.level)
