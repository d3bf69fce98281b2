"""Commands that run in order, and remember on disk how each ended."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

_REPORT_SECONDS = 60


class State(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "SKIPPED"  # something that it needs has failed
    PENDING = "not finished"


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    needs: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    limit: float = 20 * 60  # seconds, after which it counts as hung


@dataclass(frozen=True)
class Outcome:
    command: list[str]
    started: float
    ended: float
    error: str  # empty if it passed


class Journal:
    def __init__(self, folder: Path, stages: Sequence[Stage]) -> None:
        self.stages = {stage.name: stage for stage in stages}
        self._folder = folder / "stages"
        self._folder.mkdir(parents=True, exist_ok=True)

    def file(self, name: str, suffix: str) -> Path:
        """A stage's standard output is its `out`, and its standard error its `log`."""
        return self._folder / f"{name}.{suffix}"

    def outcome(self, name: str) -> Outcome | None:
        """One that still holds: of the same command, and later than what the stage needs."""
        stage, file = self.stages[name], self.file(name, "json")
        if not file.exists():
            return None
        own = Outcome(**json.loads(file.read_text()))
        needed = map(self.outcome, stage.needs)
        holds = all(need and not need.error and need.ended <= own.started for need in needed)
        return own if holds and own.command == stage.command else None

    def state(self, name: str) -> State:
        if outcome := self.outcome(name):
            return State.FAILED if outcome.error else State.PASSED
        blocked = {State.FAILED, State.SKIPPED} & set(map(self.state, self.stages[name].needs))
        return State.SKIPPED if blocked else State.PENDING

    def named(self, *states: State) -> list[str]:
        return [name for name in self.stages if self.state(name) in states]

    def forget(self, names: Sequence[str]) -> None:
        for name in names:
            self.file(name, "json").unlink(missing_ok=True)

    def run(self, changed: Callable[[], object]) -> None:
        """Every pending stage. One that fails stops only those that need it."""
        for name, stage in self.stages.items():
            if self.state(name) is State.PENDING:
                print(f"{name}: started", flush=True)
                self.forget([name])
                started, error = time.time(), self._execute(stage)
                outcome = Outcome(stage.command, started, time.time(), error)
                self.file(name, "new").write_text(json.dumps(asdict(outcome)))
                self.file(name, "new").rename(self.file(name, "json"))
                print(f"{name}: {self.state(name)}", flush=True)
                changed()

    def _execute(self, stage: Stage) -> str:
        out, log = self.file(stage.name, "out"), self.file(stage.name, "log")
        with out.open("w") as stdout, log.open("w") as stderr:
            try:
                process = subprocess.Popen(
                    stage.command,
                    stdout=stdout,
                    stderr=stderr,
                    env=os.environ | stage.env,
                    process_group=0,
                )
            except OSError as error:
                return f"it could not start: {error}"
        try:
            deadline = time.monotonic() + stage.limit
            while (left := deadline - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(min(left, _REPORT_SECONDS))
                    return f"it ended with status {status}" if status else ""
                last = log.read_text(errors="replace").rstrip().rpartition("\n")[2]
                print(f"{stage.name}: running  {last[:80]}", flush=True)
            return f"it was stopped after {stage.limit:.0f} s"
        finally:
            _end_group(process)


def _end_group(leader: subprocess.Popen[bytes]) -> None:
    """Gently at first, since ninja keeps its compilers in groups of their own."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(leader.pid, number)
        with suppress(subprocess.TimeoutExpired):
            leader.wait(15)
