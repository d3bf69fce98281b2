"""Runs build commands, and keeps what they make in a cache outside the checkout."""

import fcntl
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

_REPORT_SECONDS = 15
_TAIL_LINES = 25


class BuildError(Exception):
    """A build has failed. The message says why."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def output_of(*command: str) -> str:
    """Return what a command prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def run(command: Sequence[str | Path], log: Path) -> None:
    """Run a long command into a log, and show that it is alive."""
    started = time.monotonic()
    with log.open("a") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        while True:
            try:
                status = process.wait(_REPORT_SECONDS)
                break
            except subprocess.TimeoutExpired:
                steps = re.findall(r"\[(\d+/\d+| *\d+%)\]", log.read_text(errors="replace"))
                progress = f", at {steps[-1].strip()}" if steps else ""
                say(f"  still working after {time.monotonic() - started:.0f} s{progress}")
    finally:
        process.terminate()
    if status:
        say("\n".join(log.read_text(errors="replace").splitlines()[-_TAIL_LINES:]))
        raise BuildError(f"the build failed; its whole log is {log}")


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SLOTPOOL_CACHE") or home / "slotpool").resolve() / "build"


def cached(name: str, fill: Callable[[Path, Path], Path]) -> Path:
    """Return a cache entry. `fill(scratch, log)` makes it once, however many callers there are.

    The entry gets its name only when it is whole, so an interrupted build changes no entry.
    """
    entry = cache_folder() / name
    entry.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{entry}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            log = Path(f"{entry}.log")
            log.unlink(missing_ok=True)
            with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
                fill(Path(scratch), log).rename(entry)
    return entry
