"""gateway.py N_WORKERS N_SLOTS PACE [FLAGS]: the real command, launching scripted workers."""

import asyncio
import sys
from collections.abc import Sequence
from functools import partial
from unittest.mock import patch

from bench.scripted.workers import MODEL, statuses
from gateway import cli
from gateway.control.launcher.supervisor import Watcher
from protocol.launch.spec import GatewayAddress


class ScriptedLauncher:
    def __init__(
        self,
        script: Sequence[str],
        _models: object,
        route: GatewayAddress,
        watcher: Watcher,
        _verbose: bool,
        _router: object,
    ) -> None:
        self._script, self._route, self._watcher = script, route, watcher
        self.started = asyncio.Event()

    async def start(self) -> None:
        self._process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "bench.scripted.workers", self._route.endpoint, *self._script
        )
        for status in statuses(int(self._script[0]), self._process.pid):
            self._watcher.report(status)
        self.started.set()

    async def run(self) -> None:
        """The workers stay as they are."""

    def wake(self) -> None:
        """Nothing waits for a load."""

    async def save(self) -> None:
        """They have no cache."""

    async def stop(self) -> None:
        self._process.kill()
        await self._process.wait()


def main() -> None:
    script, flags = sys.argv[1:4], sys.argv[4:]
    sys.argv[1:] = ["-m", MODEL, "-a", MODEL, "--chat-template", "chatml", *flags]
    with patch.object(cli, "Launcher", partial(ScriptedLauncher, script)):
        cli.main()


if __name__ == "__main__":
    main()
