"""A child process, from the launcher's side: its messages, its log and its end.

`worker/parent.py` is the other side.
"""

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
from typing import NamedTuple

from protocol.codec import encode
from protocol.launch.facts import LaunchError
from worker.parent import PARENT_VARIABLE, Signal

log = logging.getLogger("slotpool")

_LINE_BYTES = 2**20
_DESCRIPTORS_TO_START = 16
_OUT_OF_MEMORY = re.compile(
    r"out of memory|(unable|failed) to allocate|OutOfDeviceMemory|bad_alloc"
)
_LOG_LINE = re.compile(r"(?:<(\d\d)>)?(.*)")  # a native library writes no level
_SIGNAL_NAMES = {int(each): each.name for each in signal.Signals}


class Message(NamedTuple):
    """One line of a child's standard output."""

    signal: Signal
    text: str

    @property
    def frame(self) -> bytes:
        return bytes.fromhex(self.text)


class Child:
    """A running Python module of ours. It collects what may explain its death."""

    def __init__(self, process: Process, label: str) -> None:
        self.pid = process.pid
        self.label = label  # before each line of its log
        self.ran_out_of_memory = False
        self._process = process
        self._stated_reason = ""  # for which it failed, in its own words
        self._hang_reason = ""
        self._last_native_line = ""
        self._relaying = asyncio.create_task(self._relay_log())

    @classmethod
    async def spawn(
        cls,
        command: str,
        label: str,
        environment: Mapping[str, str],
        descriptors: Sequence[int] = (),
        *,
        relays_log: bool = True,
    ) -> "Child":
        """Start a module, which then waits for `send_request`. Raises LaunchError.

        The child has a session of its own, so that Ctrl-C reaches only the launcher.
        """
        # -P keeps a worker.py in the user's folder from shadowing ours.
        arguments = [sys.executable, "-P", "-m", *command.split()]
        try:
            # uvloop loses the cause when it runs out of descriptors halfway, so try them first.
            with ExitStack() as trial:
                for _ in range(_DESCRIPTORS_TO_START):
                    trial.callback(os.close, os.dup(2))
            process = await asyncio.create_subprocess_exec(
                *arguments,
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE if relays_log else None,
                env={**os.environ, **environment, PARENT_VARIABLE: str(os.getpid())},
                start_new_session=True,
                pass_fds=descriptors,
                limit=_LINE_BYTES,
            )
        except OSError as error:
            advice = "; raise ulimit -n, or LimitNOFILE" if error.errno == errno.EMFILE else ""
            raise LaunchError(f"cannot start a process: {error.strerror}{advice}") from None
        return cls(process, label)

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    @property
    def fatal_signal(self) -> int | None:
        """The signal that ended it."""
        status = self._process.returncode
        return -status if status is not None and status < 0 else None

    @property
    def was_killed_from_outside(self) -> bool:
        """Whether it was killed for no fault of its own, as by the kernel when memory is short."""
        had_fault = self._stated_reason or self._hang_reason
        return self.fatal_signal == signal.SIGKILL and not had_fault

    @property
    def gave_reason(self) -> bool:
        return bool(self._stated_reason)

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            self._process.send_signal(number)

    def send_request(self, request: object) -> None:
        """Tell it what to do."""
        self._write_line(encode(request).hex())

    def proceed(self) -> None:
        """Let it go on, where it waits for the launcher's consent."""
        self._write_line("")

    async def read_message(self, timeout: float) -> Message | None:  # noqa: ASYNC109
        """Return its next message, or None when it has ended or has been silent for too long."""
        assert self._process.stdout
        # Two halves, so that a pause of this process alone does not condemn the child.
        for _half in range(2):
            try:
                async with asyncio.timeout(timeout / 2):
                    line = await self._process.stdout.readline()
            except TimeoutError:
                continue
            if line:
                return self._parse_message(line)
            with suppress(TimeoutError):  # let it finish dying, to learn of what
                async with asyncio.timeout(timeout):
                    await self._process.wait()
            return None
        self._hang_reason = f"it hung: no sign of life for {timeout:g} s"
        return None

    async def kill(self) -> str:
        """Kill it if it still lives, and return what ended it."""
        with suppress(ProcessLookupError):
            self._process.kill()
        status = await self._process.wait()
        await self._relaying
        if status < 0:
            ending = f"it was killed by {_SIGNAL_NAMES.get(-status, -status)}"
        else:
            ending = f"it exited with status {status}"
        if self._last_native_line and status != -signal.SIGKILL:
            ending += f" ({self._last_native_line})"
        return self._stated_reason or self._hang_reason or ending

    def _write_line(self, line: str) -> None:
        if self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(f"{line}\n".encode())

    def _parse_message(self, line: bytes) -> Message:
        word, _, text = line.decode(errors="replace").strip().partition(" ")
        if word == Signal.FAILED:
            self._stated_reason = text
            if _OUT_OF_MEMORY.search(text):
                self.ran_out_of_memory = True
        return Message(Signal(word), text)

    async def _relay_log(self) -> None:
        while self._process.stderr:
            try:
                line = await self._process.stderr.readline()
            except ValueError:  # longer than any line worth logging
                continue
            if not line:
                return
            level, text = _LOG_LINE.findall(line.decode(errors="replace"))[0]
            if _OUT_OF_MEMORY.search(text):
                self.ran_out_of_memory = True
            if text.strip():
                log.log(int(level or logging.WARNING), "[%s] %s", self.label, text)
                if not level:
                    self._last_native_line = text.strip()[:300]
