"""A child process's end of the pipes to its launcher.

The launcher writes one frame to the child's standard input. The child answers on standard
output, a line each time: a word of `Signal`, and after `failed` the reason. Its log goes to
standard error, each line behind its level's number.
"""

import ctypes
import logging
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

from protocol.codec import decode

T = TypeVar("T")

_ALIVE_SECONDS = 0.25
PARENT_VARIABLE = "SLOTPOOL_PARENT"
HURRY = signal.SIGUSR1  # asks a worker that will be replaced to store all its caches
LEAVE = signal.SIGUSR2  # asks it to store the rest, and to exit
_PR_SET_PDEATHSIG = 1


class Signal(StrEnum):
    """The first word of a line from a child to its launcher."""

    ALIVE = "alive"
    LOADED = "loaded"
    FAILED = "failed"
    ANSWER = "answer"
    PROGRESS = "progress"


class _LevelPrefixFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(
            f"<{record.levelno}>{line}" for line in super().format(record).splitlines()
        )


class Parent:
    """The launcher, as its child sees it. Creating one makes the child die with the launcher.

    A `relayed` log is read by the launcher. Any other goes straight to the user.
    """

    def __init__(self, *, relayed: bool = True) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if str(os.getppid()) != os.environ.get(PARENT_VARIABLE):
            sys.exit(1)  # the parent died before the line above took hold
        self._pipe = os.dup(1)
        os.dup2(2, 1)  # whatever a library prints belongs in the log
        self._last_alive = 0.0
        handler = logging.StreamHandler()
        handler.setFormatter(_LevelPrefixFormatter() if relayed else logging.Formatter())
        logging.basicConfig(handlers=[handler], level=logging.WARNING)

    def read(self, kind: type[T]) -> T:
        """Read the frame that says what this child is to do."""
        return decode(kind, bytes.fromhex(sys.stdin.readline()))

    def reopen(self, descriptor: int) -> int:
        """Open a file that the launcher has open, and did not pass on to this process."""
        path = f"/proc/{os.getppid()}/fd/{descriptor}"
        mode = Path(path).lstat().st_mode  # the link's bits are those that it was opened with
        return os.open(path, os.O_RDWR if mode & stat.S_IWUSR else os.O_RDONLY)

    def wait_for_start(self, detail: str = "") -> None:
        """Report the load, and wait to be started. The worker that this replaces may yet serve."""
        self.send_line(Signal.LOADED, detail)
        sys.stdin.readline()

    def send_line(self, word: Signal, detail: str = "") -> None:
        """Write one line to the launcher."""
        line = f"{word} {' '.join(detail.split())}\n".encode(errors="replace")
        while line:
            line = line[os.write(self._pipe, line) :]

    def report_alive(self) -> None:
        """Say that the loop still runs. A process that is silent for too long is replaced."""
        now = time.monotonic()
        if now - self._last_alive >= _ALIVE_SECONDS:
            self._last_alive = now
            self.send_line(Signal.ALIVE)

    @contextmanager
    def reporting_alive(self) -> Iterator[None]:
        """Report being alive from a thread, for work such as loading that may take any time.

        A stopped process still falls silent.
        """
        done = threading.Event()

        def report_until_done() -> None:
            while not done.wait(_ALIVE_SECONDS):
                self.report_alive()

        thread = threading.Thread(target=report_until_done, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()  # the thread's line must not land inside a long one of ours
