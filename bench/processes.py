"""Start a server on a free loopback port, wait for it, and end it."""

import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SLOTPOOL = (sys.executable, "-m", "gateway.cli")
_START_SECONDS = 1800  # a first start may download and convert


@dataclass(frozen=True)
class Running:
    url: str
    process: psutil.Process
    log: Path

    @property
    def cpu_seconds(self) -> float:
        """Of all its threads, and none of its children."""
        times = self.process.cpu_times()
        return times.user + times.system

    @property
    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def serving(command: Sequence[object]) -> Iterator[Running]:
    """The command takes --port, and answers /health with 200 when it is ready."""
    port = free_port()
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)], stdout=log, stderr=log
        )
        try:
            running = Running(
                f"http://127.0.0.1:{port}", psutil.Process(process.pid), Path(log.name)
            )
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(running.url):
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


def _is_ready(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{url}/health", timeout=5):
        return True
    return False
