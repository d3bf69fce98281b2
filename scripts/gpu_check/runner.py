"""The stages run in a detached process, which outlives the command that started it."""

import fcntl
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

from scripts.gpu_check import report
from scripts.gpu_check.stages import Journal, State

UNFINISHED = os.EX_TEMPFAIL
_POLL_SECONDS = 0.1


class Runner:
    def __init__(self, folder: Path, journal: Journal, simulated: bool) -> None:
        self._journal, self._simulated = journal, simulated
        self._report, self._progress = folder / "report.md", folder / "progress.log"
        self._lock = folder / "runner.pid"  # locked for as long as that process lives
        self._unseen = folder / "unseen"  # exists until a command has shown how a run ended

    def attend(self, seconds: float, again: Sequence[str] = ()) -> int:
        """Start or join a run, and watch it for so long. Returns the exit status."""
        if not self._start(again) and again:
            sys.exit("A run is under way. Let it end, or join it and press Ctrl-C; then --again.")
        try:
            ended = self._follow(time.monotonic() + seconds)
        except KeyboardInterrupt:
            with suppress(ProcessLookupError):
                os.kill(int(self._lock.read_text()), signal.SIGTERM)
            with self._lock.open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
            ended = False
        if ended:
            print(f"\n{self._report.read_text()}")
        print(f"{report.verdict(self._journal)} The report is {self._report}")
        if not ended or self._journal.named(State.PENDING):
            print("Run the same command to go on.")
            return UNFINISHED
        self._unseen.unlink(missing_ok=True)
        return 1 if self._journal.named(State.FAILED) else 0

    def _start(self, again: Sequence[str]) -> bool:
        with self._lock.open("a") as lock:
            if not _take(lock):
                return False
            # A failure is tried again only once it has been shown.
            failed = [] if self._unseen.exists() else self._journal.named(State.FAILED)
            self._journal.forget([*again, *failed])
            self._unseen.touch()
            self._progress.write_text("")
            self._write_report()
            if not (pid := os.fork()):
                self._run_detached()
            self._lock.write_text(str(pid))
        return True

    def _run_detached(self) -> NoReturn:
        try:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for stream in (1, 2):
                os.dup2(os.open(self._progress, os.O_WRONLY | os.O_APPEND), stream)
            self._journal.run(self._write_report)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _follow(self, deadline: float) -> bool:
        with self._lock.open("a") as lock, self._progress.open() as progress:
            while True:
                ended = _take(lock)
                print(progress.read(), end="", flush=True)
                if ended or time.monotonic() >= deadline:
                    return ended
                time.sleep(_POLL_SECONDS)

    def _write_report(self) -> None:
        self._report.write_text(report.render(self._journal, self._simulated))


def _take(lock: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
