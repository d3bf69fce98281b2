"""The soak's two nodes: a steady one, and a victim whose gateway is killed and started again."""

import asyncio
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from bench.processes import SLOTPOOL, ServerProcess, serving
from bench.soak import pool
from tests.postgres import Postgres
from tests.tiny import tiny_model

_EXIT_SECONDS = 30  # that the children of a killed gateway have to end


@dataclass
class Gateway:
    """One gateway process. A node that starts again has a new one."""

    server: ServerProcess
    was_killed: bool = False


class Nodes:
    """Starts the nodes in a folder, and keeps their logs. They run until `started` is closed."""

    def __init__(self, folder: Path, store: str, started: ExitStack) -> None:
        self._store = store
        self._started = started
        self._steady_config = folder / "steady.toml"
        self._victim_config = folder / "victim.toml"
        self._n_edits = 0
        self._gateways: list[Gateway] = []
        self.n_orphans = 0  # processes that outlived their gateway
        tiny_model(folder / pool.HYBRID_FILE, architecture="lfm2", n_ctx_train=pool.HYBRID_CONTEXT)
        self._steady_config.write_text(pool.steady_config(self._n_edits))
        self._victim_config.write_text(pool.victim_config())
        self.steady = self._start(self._steady_config)
        self.victim = self._start(self._victim_config)

    @property
    def living(self) -> list[Gateway]:
        """The gateways to which a load balancer would send a request."""
        return [gateway for gateway in (self.steady, self.victim) if not gateway.was_killed]

    def read_logs(self) -> str:
        return "".join(
            f"--- the log of {gateway.server.url}\n{gateway.server.log.read_text()}"
            for gateway in self._gateways
        )

    def edit_steady(self) -> None:
        """Apply the next edit. Unlike SIGHUP, SIGUSR1 never replaces the other models' workers."""
        self._n_edits += 1
        edited = self._steady_config.with_suffix(".new")
        edited.write_text(pool.steady_config(self._n_edits))
        edited.replace(self._steady_config)
        self.steady.server.process.send_signal(signal.SIGUSR1)

    async def kill_victim(self) -> None:
        """Kill the victim's gateway and nothing else, and wait for its children to end."""
        process = self.victim.server.process
        children = process.children(recursive=True)
        self.victim.was_killed = True
        process.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(map(is_alive, children)) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        for orphan in filter(is_alive, children):
            self.n_orphans += 1
            with suppress(psutil.NoSuchProcess):
                orphan.kill()

    async def restart_victim(self) -> None:
        self.victim = await asyncio.to_thread(self._start, self._victim_config)

    def _start(self, config: Path) -> Gateway:
        command = [*SLOTPOOL, "--config", config, "--store", self._store]
        gateway = Gateway(self._started.enter_context(serving(command)))
        self._gateways.append(gateway)
        return gateway


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def running_nodes() -> Iterator[Nodes]:
    """Run a PostgreSQL server and both nodes until the block ends."""
    with TemporaryDirectory() as folder, Postgres() as postgres, ExitStack() as started:
        yield Nodes(Path(folder), postgres.new_database(), started)
