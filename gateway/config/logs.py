"""The log's flags, formats and handler. Control characters are escaped, so no line is forged."""

import json
import logging
import os
import re
import select
import stat
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from gateway.config.flags import SettingsError
from protocol.options import Option

_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_PLAIN = re.compile(r"[\w.:/,-]+")
_APPENDING = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_BACKLOG_BYTES = 4 * 2**20
_FLUSH_SECONDS = 1.0  # the longest that the backlog may delay an exit


class LogFormat(StrEnum):
    """The value of --log-format."""

    TEXT = "text"
    JSON = "json"


@dataclass(frozen=True, slots=True)
class LogSettings:
    """The log's flags, which both commands take."""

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
        if self.disabled:
            return logging.CRITICAL
        return logging.DEBUG if self.verbose else _LEVELS[self.verbosity]


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record, "%F %T"), record.levelname[0], record.getMessage()]
        for name, value in getattr(record, "fields", {}).items():
            words.append(f"{name}={_quote_if_needed(value)}")
        lines = [" ".join(words)]
        if record.exc_info:
            lines += self.formatException(record.exc_info).splitlines()
        return "\n    ".join(map(_escape_controls, lines))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}))


class NonBlockingHandler(logging.Handler):
    """A handler that writes to a file descriptor, and never waits for a slow reader.

    While the reader keeps up, a line is written at once, so it costs no thread switch and survives
    a crash. Otherwise a thread writes it. Lines beyond 4 MiB of backlog are dropped, and their
    number is logged once the reader has caught up.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._ready = select.poll()
        self._ready.register(descriptor, select.POLLOUT)
        self._backlog: deque[bytes] = deque()  # a line stays here until it is written
        self._n_bytes = 0  # in the backlog
        self._n_dropped = 0
        self._changed = threading.Condition()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._encode(record)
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
                    threading.Thread(target=self._write_backlog, daemon=True).start()
                self._append(line)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _FLUSH_SECONDS)

    def _encode(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _append(self, line: bytes) -> None:
        self._backlog.append(line)
        self._n_bytes += len(line)

    def _write_backlog(self) -> None:
        with self._changed:
            line = self._backlog[0]
        while line:
            self._write(line)
            with self._changed:
                self._n_bytes -= len(self._backlog.popleft())
                if self._n_dropped and not self._backlog:
                    text = f"dropped {self._n_dropped} lines of this log, as it was not being read"
                    notice = logging.LogRecord("slotpool", logging.WARNING, "", 0, text, (), None)
                    self._append(self._encode(notice))
                    self._n_dropped = 0
                line = self._backlog[0] if self._backlog else b""
                self._changed.notify_all()

    def _write(self, line: bytes) -> None:
        with suppress(OSError):  # there is nowhere to report it
            while line:
                line = line[os.write(self._descriptor, line) :]


class RotatedFileHandler(NonBlockingHandler):
    """Appends to a file, and opens its path again once a rotation has renamed or deleted it."""

    def __init__(self, path: Path) -> None:
        super().__init__(os.open(path, _APPENDING, 0o666))
        self._path = path.absolute()

    def _write(self, line: bytes) -> None:
        with suppress(OSError):  # the old file then gets the line
            if self._has_moved():
                descriptor = os.open(self._path, _APPENDING, 0o666)
                os.dup2(descriptor, self._descriptor, inheritable=False)
                os.close(descriptor)
        super()._write(line)

    def _has_moved(self) -> bool:
        opened = os.fstat(self._descriptor)
        if not stat.S_ISREG(opened.st_mode):  # opening a pipe would wait for a reader
            return False
        try:
            return not os.path.samestat(opened, self._path.stat())
        except FileNotFoundError:
            return True


def _escape_controls(line: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], line)


def _quote_if_needed(value: object) -> str:
    text = str(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(value)


def start_logging(settings: LogSettings) -> None:
    """Send the log to stderr, and to --log-file if it is given."""
    handlers = [NonBlockingHandler(2)]
    try:
        if settings.file:
            handlers.append(RotatedFileHandler(Path(settings.file)))
    except OSError as error:
        raise SettingsError(f"--log-file {settings.file}: {error.strerror}") from None
    for handler in handlers:
        handler.setFormatter(
            _JsonFormatter() if settings.format is LogFormat.JSON else _TextFormatter()
        )
    logging.basicConfig(handlers=handlers, level=max(settings.level, logging.WARNING), force=True)
    logging.getLogger("slotpool").setLevel(settings.level)
