"""slotpool -m MODEL | -hf OWNER/NAME[:QUANT] | --models-dir DIR | --config FILE  [FLAGS]

Serve models over HTTP from one worker process for each GPU. The flags are llama-server's.
"""

import asyncio
import gc
import logging
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import uvloop

from gateway.config.command import Command, answer_help, read_command, select_named_engine
from gateway.config.config_file import tables_of
from gateway.config.flags import SettingsError, build
from gateway.config.logs import LogSettings, start_logging
from gateway.config.settings import ServerSettings
from gateway.control.configuration import FLAG_CLASSES, Configuration, router_settings
from gateway.control.control import Control
from gateway.control.launcher.allocation import plan_placement, print_places
from gateway.control.launcher.discovery import list_devices
from gateway.control.launcher.launcher import Launcher
from gateway.control.launcher.signals import catch_signals, run_until_signal
from gateway.control.stored_work import close_store, running_stored_work
from gateway.http.keys import BadKey, make_key
from gateway.pool.admission import QueueLimits
from gateway.pool.link import Link
from gateway.pool.pool import Pool
from gateway.pool.remote import RemoteListener
from gateway.server import Server, StartError
from gateway.telemetry.tracing import open_tracer
from protocol.launch.engine import EngineError, select_engine
from protocol.launch.facts import LaunchError
from protocol.launch.spec import GatewayAddress
from worker.probe.host import raise_file_limit

log = logging.getLogger("slotpool")

_SOCKET_FOLDER_BYTES = 80  # the whole path of a socket has room for 107


def parse(arguments: Sequence[str]) -> Command:
    """Read the arguments, and refuse a start with no model, or one that is open by mistake."""
    command = read_command(arguments, *FLAG_CLASSES)
    settings = build(ServerSettings, command.shared)
    if settings.make_key is not None:
        return command
    if not (command.models or settings.listen_workers or router_settings(command)):
        raise SettingsError(
            "name a model with -m FILE or -hf OWNER/NAME, or in a [[models]] table of --config;"
            " --models-dir serves a folder of them, and --help lists the flags"
        )
    # A file that was emptied revokes its keys at SIGHUP. It must not open the next start.
    if command.shared.get((ServerSettings, "file_keys")) == ():
        raise SettingsError("--api-key-file: it holds no key")
    configuration = Configuration.from_command(command)
    has_keys = configuration.keys or settings.api_keys or settings.file_keys
    file = command.config
    if file and not (has_keys or tables_of(file, "models")):
        # A router's file needs no tables, but one that was emptied must not open it either.
        sets_up_router = configuration.router and file.document
        if not sets_up_router:
            raise file.error("it has no [[models]] table and no [[keys]] table")
    if settings.wide_hosts and not (has_keys or settings.allows_unauthenticated):
        raise SettingsError(
            f"--host {settings.wide_hosts[0]} has no key, so anyone who reaches it could use the"
            " server. Give --api-key (or LLAMA_API_KEY), or --allow-unauthenticated (or"
            " SLOTPOOL_ALLOW_UNAUTHENTICATED=1) if that is meant"
        )
    return command


def _print_key(name: str) -> None:
    """Make a key. Only its table goes to standard output, to be appended to a config file."""
    try:
        key, table = make_key(name)
    except BadKey as error:
        raise SettingsError(f"--make-key: {error.problem}") from None
    print(f"The key, which is shown only now: {key}", file=sys.stderr)
    print(table)


def _build_pool(configuration: Configuration) -> Pool:
    settings = configuration.settings
    load_names = configuration.loads().names
    # A worker of another host outlives this gateway, and must never see a task id twice.
    first_id = time.time_ns() // 1000 if settings.listen_workers else 1
    limits = QueueLimits(settings.max_queue, settings.queue_timeout)
    pool = Pool(load_names.values(), limits, settings.drain_timeout, first_id)
    if configuration.router:
        pool.is_open = False
    return pool


def _listen_for_workers(
    settings: ServerSettings, pool: Pool, opened: AsyncExitStack
) -> GatewayAddress:
    """Open the sockets for this host's workers and for others', and return the local address."""
    too_deep = len(tempfile.gettempdir().encode()) > _SOCKET_FOLDER_BYTES
    folder = opened.enter_context(
        tempfile.TemporaryDirectory(prefix="slotpool-", dir="/tmp" if too_deep else None)
    )
    route = GatewayAddress(f"ipc://{folder}/pool")
    opened.callback(Link(route.endpoint, pool.receive).close)
    if endpoint := settings.listen_workers:
        try:
            listener = RemoteListener(endpoint, settings.key_file, settings.allowed_keys, pool)
        except ValueError as error:
            raise StartError(f"--listen-workers {endpoint}: {error}") from None
        opened.callback(listener.close)
    return route


async def _serve(command: Command, arguments: Sequence[str]) -> None:
    """Wire the parts together, and run them until a signal ends the command."""
    first = Configuration.from_command(command)
    pool = _build_pool(first)
    async with AsyncExitStack() as opened:
        route = _listen_for_workers(first.settings, pool, opened)
        verbose = first.logs.shows_everything
        launcher = Launcher(first.loads().models, route, pool, verbose, first.host_policy)
        control = Control(arguments, first, pool, launcher)
        control.service.tracer = opened.enter_context(open_tracer())
        server = Server(control.service)
        pool.on_change = launcher.wake
        opened.push_async_callback(launcher.stop)
        opened.push_async_callback(control.close)
        opened.push_async_callback(close_store, control.service)
        opened.push_async_callback(server.close)
        await opened.enter_async_context(running_stored_work(control.service))
        signals = catch_signals()  # before the open port tells anyone that the server is up
        await server.open()
        command.log_ignored()
        first.log_passed_over()
        gc.freeze()
        gc.set_threshold(20_000)  # each token leaves an object, and none of them is in a cycle
        sys.setswitchinterval(0.0005)  # for which a thread may keep the interpreter from the loop
        announce = partial(server.announce, launcher.started)
        await run_until_signal(
            signals,
            launcher,
            server.drain,
            pool.run_timer,
            announce,
            on_hangup=control.handle_sighup,
            on_change=control.apply_edits,
        )


async def _check(configuration: Configuration) -> None:
    """Print where the models would go, for --check."""
    if configuration.router:
        configuration.log_passed_over()
        await print_places(configuration.loads().models, configuration.host_policy)
    else:
        print(await plan_placement([model.settings for model in configuration.models]))


def main() -> None:
    arguments = sys.argv[1:]
    try:
        select_named_engine(arguments)
        answer_help(arguments, __doc__, *FLAG_CLASSES)
        raise_file_limit()
        if "--list-devices" in arguments:
            print(asyncio.run(list_devices()))
            return
        command = parse(arguments)
        settings = build(ServerSettings, command.shared)
        if settings.make_key is not None:
            _print_key(settings.make_key)
            return
        select_engine(settings.engine)  # a config file may name it too
        start_logging(build(LogSettings, command.shared))
        if settings.media_path and not Path(settings.media_path).is_dir():
            raise StartError(f"--media-path {settings.media_path} is not a folder")
        if settings.check:
            command.log_ignored()
            asyncio.run(_check(Configuration.from_command(command)))
            return
        uvloop.run(_serve(command, arguments))
    except (SettingsError, EngineError, LaunchError, StartError) as error:
        sys.exit(f"slotpool: {error}")


if __name__ == "__main__":
    main()
