"""Start a server on a free loopback port, wait for it, and end it."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SLOTPOOL = (sys.executable, "-m", "gateway.cli")
_START_SECONDS = 1800  # a first start may download and convert

Command = Sequence[object]  # each item becomes a string


@dataclass(frozen=True)
class ServerProcess:
    """A server that a benchmark has started: its address, its process and its log."""

    url: str
    process: psutil.Process
    log: Path

    @property
    def cpu_seconds(self) -> float:
        """The CPU time used by all the server's threads, and by none of its children."""
        times = self.process.cpu_times()
        return times.user + times.system

    @property
    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6

    def get(self, path: str, timeout: float | None = None) -> str:
        """Return the body of a GET request, sent through no proxy."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.url + path, timeout=timeout) as response:
            return str(response.read(), "utf-8")


def with_environment(variables: Mapping[str, str], command: Command) -> Command:
    """Return a command that runs `command` with these variables set."""
    return "env", *(f"{name}={value}" for name, value in variables.items()), *command


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def serving(command: Command) -> Iterator[ServerProcess]:
    """Run a server until the block ends. It must take --port, and answer /health when ready."""
    port = free_port()
    with tempfile.NamedTemporaryFile(suffix=".log") as log, tempfile.TemporaryDirectory() as state:
        environment = os.environ | {"XDG_STATE_HOME": state}  # so that it has a store of its own
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)], stdout=log, stderr=log, env=environment
        )
        try:
            running = ServerProcess(
                f"http://127.0.0.1:{port}", psutil.Process(process.pid), Path(log.name)
            )
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(running):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(
                        f"{shlex.join(map(str, command))} did not start:\n"
                        + running.log.read_text()[-2000:]
                    )
                time.sleep(0.1)
            yield running
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)  # it may be writing its caches
            process.kill()
            process.wait()


@contextmanager
def serving_all(commands: Sequence[Command]) -> Iterator[list[ServerProcess]]:
    """Run several servers until the block ends. They start one after another."""
    with ExitStack() as stack:
        yield [stack.enter_context(serving(command)) for command in commands]


def _is_ready(server: ServerProcess) -> bool:
    try:
        server.get("/health", timeout=5)
    except OSError:
        return False
    return True
