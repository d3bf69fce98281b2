"""slotpool -m MODEL | -hf OWNER/NAME[:QUANT] | --config FILE  [FLAGS]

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

from gateway.chat.errors import ChatError
from gateway.chat.template import Template
from gateway.generation.catalog import Catalog, Offer
from gateway.http.caller import Caller
from gateway.http.keys import BadKey, make_key, read_keys
from gateway.pool.link import Link
from gateway.pool.model import Admission
from gateway.pool.pool import Pool
from gateway.pool.remote import RemoteDoor
from gateway.routes.call import Service
from gateway.server import Server, StartError
from gateway.settings import Presentation, ServerSettings
from protocol.params import Params
from worker.launcher.discovery import list_devices
from worker.launcher.facts import LaunchError
from worker.launcher.host import raise_file_limit
from worker.launcher.launcher import Launcher, choose
from worker.launcher.signals import run_until_signal
from worker.settings.command import Command, answer_help, read_command
from worker.settings.config import tables_of
from worker.settings.flags import Given, SettingsError, build, values_for
from worker.settings.logs import LogSettings, start_logging
from worker.settings.model import ModelSettings
from worker.settings.spec import GatewayAddress

log = logging.getLogger("slotpool")

_OWNERS = (ServerSettings, Presentation, Params)
_SOCKET_FOLDER_BYTES = 80  # the whole path of a socket has room for 107


def parse(arguments: Sequence[str]) -> Command:
    command = read_command(arguments, *_OWNERS)
    settings = build(ServerSettings, command.shared)
    if settings.make_key is not None:
        return command
    if not command.models and not settings.listen_workers:
        raise SettingsError(
            "name a model with -m FILE or -hf OWNER/NAME, or in a [[models]] table of --config;"
            " --help lists the flags"
        )
    # A file that was emptied revokes its keys at SIGHUP. It must not open the next start.
    if command.shared.get((ServerSettings, "file_keys")) == ():
        raise SettingsError("--api-key-file: it holds no key")
    named, file = _named_keys(command, command.models), command.config
    if file and not (named or settings.api_keys or settings.file_keys or tables_of(file, "models")):
        raise file.error("it has no [[models]] table and no [[keys]] table")
    return command


def _named_keys(command: Command, models: Sequence[Given]) -> list[Caller]:
    if not (file := command.config):
        return []
    served = [build(ModelSettings, given) for given in models]
    names = dict.fromkeys(name for model in served for name in (model.name, *model.aliases))
    try:
        return read_keys(tables_of(file, "keys"), build(ServerSettings, command.shared), names)
    except BadKey as error:
        raise file.error(str(error), "keys", *error.path) from None


def _reload_keys(arguments: Sequence[str], models: Sequence[Given], service: Service) -> bool:
    """Returns whether the workers are to be replaced, which a change of keys is not worth."""
    try:
        command = read_command(arguments, *_OWNERS)
        named = _named_keys(command, models)
    except SettingsError as error:
        log.error("nothing was reloaded, and the old keys still hold: %s", error)
        return False
    if not service.set_keys(build(ServerSettings, command.shared), named):
        return True
    n_keys = len(service.keyring.callers)
    log.info("applied %d key(s); to replace the workers too, send SIGHUP again", n_keys)
    if not n_keys:
        log.warning("no key is left, so all that needed one is refused; add one before a restart")
    return False


def _print_key(name: str) -> None:
    """Only the table is on standard output, so that it can be appended to a config file."""
    try:
        key, table = make_key(name)
    except BadKey as error:
        raise SettingsError(f"--make-key: {error.problem}") from None
    print(f"The key, which is shown only now: {key}", file=sys.stderr)
    print(table)


def _offer(given: Given, model: ModelSettings | None) -> Offer:
    presentation = build(Presentation, given)
    try:
        if presentation.template:
            Template(presentation.template)
    except ChatError as error:
        raise SettingsError(f"--chat-template: {error}") from None
    params = values_for(Params, given)
    return (
        Offer(presentation, params, model.aliases, model.purpose)
        if model
        else Offer(presentation, params)
    )


async def _serve(command: Command, arguments: Sequence[str]) -> None:
    settings = build(ServerSettings, command.shared)
    models = [build(ModelSettings, given) for given in command.models]
    offers = {
        model.name: _offer(given, model)
        for given, model in zip(command.models, models, strict=True)
    }
    # A worker of another host outlives this gateway, and must never see a task id twice.
    first_id = time.time_ns() // 1000 if settings.listen_workers else 1
    pool = Pool(
        offers,
        Admission(settings.max_queue, settings.queue_timeout),
        settings.drain_timeout,
        first_id,
    )
    service = Service(settings, pool, Catalog(pool, offers, _offer(command.shared, None)))
    service.set_keys(settings, _named_keys(command, command.models))
    server = Server(service)
    async with AsyncExitStack() as opened:
        too_deep = len(tempfile.gettempdir().encode()) > _SOCKET_FOLDER_BYTES
        folder = opened.enter_context(
            tempfile.TemporaryDirectory(prefix="slotpool-", dir="/tmp" if too_deep else None)
        )
        route = GatewayAddress(f"ipc://{folder}/pool")
        opened.callback(Link(route.endpoint, pool.receive).close)
        if endpoint := settings.listen_workers:
            try:
                opened.callback(
                    RemoteDoor(endpoint, settings.key_file, settings.allowed_keys, pool).close
                )
            except ValueError as error:
                raise StartError(f"--listen-workers {endpoint}: {error}") from None
        launcher = Launcher(
            models, route, pool, build(LogSettings, command.shared).shows_everything
        )
        opened.push_async_callback(launcher.stop)
        opened.push_async_callback(server.close)
        await server.listen()
        command.log_ignored()
        gc.freeze()
        gc.set_threshold(20_000)  # each token leaves an object, and none of them is in a cycle
        sys.setswitchinterval(0.0005)  # for which a thread may keep the interpreter from the loop
        reload = partial(_reload_keys, arguments, command.models, service)
        await run_until_signal(
            launcher, server.drain, pool.keep_time, server.announce, on_hangup=reload
        )


def main() -> None:
    arguments = sys.argv[1:]
    answer_help(arguments, __doc__, *_OWNERS)
    try:
        raise_file_limit()
        if "--list-devices" in arguments:
            print(asyncio.run(list_devices()))
            return
        command = parse(arguments)
        settings = build(ServerSettings, command.shared)
        if settings.make_key is not None:
            _print_key(settings.make_key)
            return
        start_logging(build(LogSettings, command.shared))
        if settings.media_path and not Path(settings.media_path).is_dir():
            raise StartError(f"--media-path {settings.media_path} is not a folder")
        if settings.check:
            print(asyncio.run(choose([build(ModelSettings, given) for given in command.models])))
            return
        uvloop.run(_serve(command, arguments))
    except (SettingsError, LaunchError, StartError) as error:
        sys.exit(f"slotpool: {error}")


if __name__ == "__main__":
    main()
