"""A child process, from the launcher's side: its signals, its log and its end."""

import asyncio
import errno
import logging
import os
import re
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar

from protocol.codec import decode, encode
from protocol.launch.facts import LaunchError
from protocol.launch.spec import HeldFile
from worker.parent import PARENT_VARIABLE, Signal

log = logging.getLogger("slotpool")

T = TypeVar("T")

_LINE_BYTES = 2**20
_DESCRIPTORS_TO_START = 16
_PROBE_TRIES = 2
_OUT_OF_MEMORY = re.compile(
    r"out of memory|(unable|failed) to allocate|OutOfDeviceMemory|bad_alloc"
)
_SIGNAL_NAMES = {int(each): each.name for each in signal.Signals}


class Child:
    def __init__(self, process: Process, label: str) -> None:
        self._process = process
        self._failure = self._hung = self._last_line = ""
        self.label = label
        self._relay = asyncio.create_task(self._relay_log())
        self.pid = process.pid
        self.lacked_memory = False

    @classmethod
    async def start(
        cls,
        command: str,
        label: str,
        request: object,
        environment: Mapping[str, str],
        descriptors: Sequence[int] = (),
        *,
        relayed: bool = True,
    ) -> "Child":
        child = await cls.spawn(command, label, environment, descriptors, relayed=relayed)
        child.write(encode(request).hex())
        return child

    @classmethod
    async def spawn(
        cls,
        command: str,
        label: str,
        environment: Mapping[str, str],
        descriptors: Sequence[int] = (),
        *,
        relayed: bool = True,
    ) -> "Child":
        """The child has a session of its own, so that Ctrl-C reaches only the launcher."""
        try:
            # uvloop loses the cause when it runs out of descriptors halfway.
            with ExitStack() as spare:
                for _ in range(_DESCRIPTORS_TO_START):
                    spare.callback(os.close, os.dup(2))
            process = await asyncio.create_subprocess_exec(
                # -P keeps a worker.py in the user's folder from shadowing ours.
                *(sys.executable, "-P", "-m", *command.split()),
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE if relayed else None,
                env={**os.environ, **environment, PARENT_VARIABLE: str(os.getpid())},
                start_new_session=True,
                pass_fds=descriptors,
                limit=_LINE_BYTES,
            )
        except OSError as error:
            advice = "; raise ulimit -n, or LimitNOFILE" * (error.errno == errno.EMFILE)
            raise LaunchError(f"cannot start a process: {error.strerror}{advice}") from None
        return cls(process, label)

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    @property
    def died_of(self) -> int:
        """The signal that ended it, or 0."""
        return max(-(self._process.returncode or 0), 0)

    @property
    def was_killed(self) -> bool:
        """From outside, as by the kernel when memory is short, and not for a fault of its own."""
        return self.died_of == signal.SIGKILL and not (self._failure or self._hung)

    @property
    def gave_reason(self) -> bool:
        return bool(self._failure)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            self._process.send_signal(number)

    def write(self, line: str = "") -> None:
        if self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(f"{line}\n".encode())

    async def listen(self, timeout: float | None) -> tuple[Signal, str] | None:  # noqa: ASYNC109
        """Its next signal. None when it has ended, or has been silent for too long."""
        assert self._process.stdout
        # Two halves, so that a pause of this process alone does not condemn the child.
        for _half in range(2):
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout and timeout / 2):
                    line = await self._process.stdout.readline()
                if not line:
                    with suppress(TimeoutError):  # let it finish dying, to learn of what
                        async with asyncio.timeout(timeout):
                            await self._process.wait()
                    return None
                word, _, detail = line.decode(errors="replace").strip().partition(" ")
                if word == Signal.FAILED:
                    self._failure = detail
                    self.lacked_memory |= bool(_OUT_OF_MEMORY.search(detail))
                return Signal(word), detail
        self._hung = f"it hung: no sign of life for {timeout:g} s"
        return None

    async def end(self) -> str:
        """Kill it if it still lives. Returns what ended it."""
        with suppress(ProcessLookupError):
            self._process.kill()
        status = await self._process.wait()
        await self._relay
        how = (
            f"it was killed by {_SIGNAL_NAMES.get(-status, -status)}"
            if status < 0
            else f"it exited with status {status}"
        )
        last_words = (
            f" ({self._last_line})" if self._last_line and status != -signal.SIGKILL else ""
        )
        return self._failure or self._hung or how + last_words

    async def _relay_log(self) -> None:
        while self._process.stderr:
            try:
                line = await self._process.stderr.readline()
            except ValueError:  # longer than any line worth logging
                continue
            if not line:
                return
            level, text = re.findall(r"(?:<(\d\d)>)?(.*)", line.decode(errors="replace"))[0]
            self.lacked_memory |= bool(_OUT_OF_MEMORY.search(text))
            if text.strip():
                log.log(int(level or logging.WARNING), "[%s] %s", self.label, text)
                self._last_line = self._last_line if level else text.strip()[:300]


async def ask(
    kind: type[T],
    topic: str,
    request: object,
    environment: Mapping[str, str],
    patience: float,
    held: Sequence[HeldFile] = (),
) -> T:
    """Run a probe and return its answer. Progress bars of a model's download go to the user."""
    command, descriptors = f"worker.probe {topic}", [n for file in held for n in file.descriptors]
    for _ in range(_PROBE_TRIES):
        child = await Child.start(
            command, "probe", request, environment, descriptors, relayed=topic != "model"
        )
        try:
            while heard := await child.listen(patience):
                if heard[0] is Signal.ANSWER:
                    return decode(kind, bytes.fromhex(heard[1]))
        finally:
            reason = await child.end()
        if not child.was_killed:
            break
    raise LaunchError(reason if child.gave_reason else f"looking for the {topic} failed: {reason}")
