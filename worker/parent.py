"""A child process's tie to its launcher.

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

BEAT_SECONDS = 0.25
PARENT_VARIABLE = "SLOTPOOL_PARENT"
HURRY = signal.SIGUSR1  # to a worker that will be replaced: store all that you hold
LEAVE = signal.SIGUSR2  # store the rest, and end
_PR_SET_PDEATHSIG = 1


class Signal(StrEnum):
    ALIVE = "alive"
    LOADED = "loaded"
    FAILED = "failed"
    ANSWER = "answer"
    PROGRESS = "progress"


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(
            f"<{record.levelno}>{line}" for line in super().format(record).splitlines()
        )


class Parent:
    def __init__(self, *, relayed: bool = True) -> None:
        """A log that is not relayed goes straight to the user."""
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if str(os.getppid()) != os.environ.get(PARENT_VARIABLE):
            sys.exit(1)  # it died before the line above took hold
        self._pipe = os.dup(1)
        os.dup2(2, 1)  # whatever a library prints belongs in the log
        self._beaten = 0.0
        handler = logging.StreamHandler()
        handler.setFormatter(_Lines() if relayed else logging.Formatter())
        logging.basicConfig(handlers=[handler], level=logging.WARNING)

    def read(self, kind: type[T]) -> T:
        return decode(kind, bytes.fromhex(sys.stdin.readline()))

    def borrow(self, descriptor: int) -> int:
        """A file that the launcher has open, and did not hand on when it started this process."""
        path = f"/proc/{os.getppid()}/fd/{descriptor}"
        mode = Path(path).lstat().st_mode  # the link's bits are those that it was opened with
        return os.open(path, os.O_RDWR if mode & stat.S_IWUSR else os.O_RDONLY)

    def wait_for_turn(self, detail: str = "") -> None:
        """A replacement loads while the worker before it still serves."""
        self.tell(Signal.LOADED, detail)
        sys.stdin.readline()

    def tell(self, word: Signal, detail: str = "") -> None:
        line = f"{word} {' '.join(detail.split())}\n".encode(errors="replace")
        while line:
            line = line[os.write(self._pipe, line) :]

    def beat(self) -> None:
        """Say that the loop still turns. A process that is silent for too long is replaced."""
        if (now := time.monotonic()) - self._beaten >= BEAT_SECONDS:
            self._beaten = now
            self.tell(Signal.ALIVE)

    @contextmanager
    def beating(self) -> Iterator[None]:
        """For loading, which may rightly take any time. A stopped process still falls silent."""
        done = threading.Event()

        def keep_beating() -> None:
            while not done.wait(BEAT_SECONDS):
                self.beat()

        (thread := threading.Thread(target=keep_beating, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()  # a beat must not fall within a long line
