"""slotpool-worker --connect tcp://HOST:PORT --key FILE --gateway-key FILE -m MODEL  [FLAGS]
slotpool-worker --make-keys DIR

Run this host's workers for a gateway on another, which was started with --listen-workers.
"""

import asyncio
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from gateway.config.command import Command, answer_help, read_command, select_named_engine
from gateway.config.flags import SettingsError, build
from gateway.config.link_keys import make_keys, read_gateway_address
from gateway.config.logs import LogSettings, start_logging
from gateway.config.policy import HostPolicy, ModelPolicy
from gateway.config.router import Residency
from gateway.config.settings import ENGINE_OPTION
from gateway.control.launcher.allocation import plan_placement
from gateway.control.launcher.launcher import Launcher
from gateway.control.launcher.listed import ListedModel
from gateway.control.launcher.remote_drain import drain_worker
from gateway.control.launcher.signals import catch_signals, run_until_signal
from protocol.launch.engine import EngineError, select_engine
from protocol.launch.facts import LaunchError
from protocol.launch.model import ModelSettings
from protocol.launch.spec import GatewayAddress
from protocol.messages import TOKENIZER, State, Status
from protocol.model_status import ModelStatus, Traffic
from protocol.options import Option
from worker.link import REFUSED
from worker.probe.host import raise_file_limit

log = logging.getLogger("slotpool")


@dataclass(frozen=True, slots=True)
class HostSettings:
    """The flags that only slotpool-worker has."""

    connect: Annotated[str, Option("the gateway, as tcp://HOST:PORT", "--connect")] = ""
    key_file: Annotated[str, Option("this host's secret key", "--key", is_path=True)] = ""
    gateway_key_file: Annotated[
        str, Option("the gateway's public key", "--gateway-key", is_path=True)
    ] = ""
    make_keys: Annotated[
        str, Option("write a set of keys to this folder, and exit", "--make-keys")
    ] = ""
    config: Annotated[str, Option("a TOML file that lists several models", "--config")] = ""
    engine: Annotated[str, ENGINE_OPTION] = ""
    check: Annotated[bool, Option("print where the workers would go, and exit", "--check")] = False


class _RemoteGateway:
    """The `Watcher` of a host whose gateway is elsewhere.

    It reports no traffic, which only the gateway knows, so the models stay loaded.
    """

    drain_timeout = 0.0

    def __init__(self, route: GatewayAddress) -> None:
        self._route = route
        self._refusals: asyncio.Queue[str] = asyncio.Queue()

    def report(self, status: Status) -> None:
        error = status.last_error or ""
        if status.state is State.RESTARTING and error.startswith(REFUSED):
            self._refusals.put_nowait(error)
        elif status.state is State.READY and status.worker != TOKENIZER:
            log.info(
                "worker %d of %s has loaded, and dials the gateway", status.worker, status.model
            )

    def set_model_status(self, model: str, presence: ModelStatus, failure: str) -> None:
        return

    def traffic(self, model: str) -> Traffic:
        return Traffic()

    def abandon(self, model: str) -> None:
        return

    def forget(self, model: str) -> None:
        return

    def remove(self, model: str) -> None:
        return

    async def wait_for_drain(self, status: Status) -> None:
        if status.pid and status.worker != TOKENIZER:
            await drain_worker(self._route, status.pid)

    async def wait_for_join(self, status: Status) -> None:
        return

    async def end_on_refusal(self) -> None:
        """Raise LaunchError once the gateway has refused a process."""
        raise LaunchError(await self._refusals.get())


def parse(arguments: Sequence[str]) -> Command:
    """Read the arguments, and refuse a command with nothing to do."""
    command = read_command(arguments, HostSettings)
    if not command.models and not build(HostSettings, command.shared).make_keys:
        raise SettingsError("name a model with -m FILE or -hf OWNER/NAME; --help lists the flags")
    return command


async def _skip_drain() -> None:
    """Wait for nothing at the end, as the gateway moves this host's tasks elsewhere."""


async def _run_workers(command: Command, settings: HostSettings) -> None:
    route = read_gateway_address(settings.connect, settings.key_file, settings.gateway_key_file)
    gateway = _RemoteGateway(route)
    policy = ModelPolicy.resident(Residency())
    models = [ListedModel.from_flags(given, policy) for given in command.models]
    verbose = build(LogSettings, command.shared).shows_everything
    launcher = Launcher(models, route, gateway, verbose, HostPolicy())
    command.log_ignored()
    try:
        await run_until_signal(catch_signals(), launcher, _skip_drain, gateway.end_on_refusal)
    finally:
        await launcher.stop()


def main() -> None:
    arguments = sys.argv[1:]
    try:
        select_named_engine(arguments)
        answer_help(arguments, __doc__, HostSettings)
        raise_file_limit()
        command = parse(arguments)
        settings = build(HostSettings, command.shared)
        if settings.make_keys:
            print(make_keys(Path(settings.make_keys).expanduser()))
            return
        select_engine(settings.engine)  # a config file may name it too
        start_logging(build(LogSettings, command.shared))
        if settings.check:
            command.log_ignored()
            print(
                asyncio.run(
                    plan_placement([build(ModelSettings, given) for given in command.models])
                )
            )
            return
        asyncio.run(_run_workers(command, settings))
    except (SettingsError, EngineError, LaunchError) as error:
        sys.exit(f"slotpool-worker: {error}")


if __name__ == "__main__":
    main()
