"""Run a launcher until a signal ends the command."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable

from gateway.control.launcher.launcher import Launcher

log = logging.getLogger("slotpool")


def catch_signals() -> asyncio.Queue[int]:
    """Queue the signals for `run_until_signal`. Until this call, each of them ends the process."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


async def run_until_signal(
    signals: asyncio.Queue[int],
    launcher: Launcher,
    drain: Callable[[], Awaitable[None]],
    *others: Callable[[], Awaitable[None]],
    on_hangup: Callable[[], bool] = lambda: True,
    on_change: Callable[[], None] | None = None,
) -> None:
    """Run the launcher and the `others`, and raise the first error of any.

    SIGHUP calls `on_hangup`, which says whether to replace all processes. SIGUSR1 calls
    `on_change`, or else reloads the models whose files have changed. SIGTERM or SIGINT drains, and
    a second one cuts the drain short. The caller stops the launcher.
    """
    starting = asyncio.create_task(launcher.start())
    tasks: set[asyncio.Future[None]] = {starting, asyncio.create_task(launcher.run())}
    tasks.update(asyncio.ensure_future(other()) for other in others)

    async def drain_and_save() -> None:
        await drain()
        await launcher.save()

    async def reload_until_stopped(*, is_draining: bool) -> None:
        while (number := await signals.get()) in (signal.SIGHUP, signal.SIGUSR1):
            if number == signal.SIGHUP:
                replaces_all = on_hangup()
                if replaces_all and starting.done() and not is_draining:
                    log.info("reloading, one process at a time")
                    tasks.add(asyncio.create_task(launcher.reload()))
            elif on_change:
                on_change()
            elif not is_draining:
                tasks.add(asyncio.create_task(launcher.reload(everything=False, quietly=True)))

    async def handle_signals() -> None:
        await reload_until_stopped(is_draining=False)
        draining = asyncio.create_task(drain_and_save())
        # The end of the drain counts as the second signal.
        draining.add_done_callback(lambda _: signals.put_nowait(signal.SIGTERM))
        tasks.add(draining)
        await reload_until_stopped(is_draining=True)

    handling = asyncio.create_task(handle_signals())
    tasks.add(handling)
    try:
        while not handling.done():
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            tasks -= done
            for task in done:
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
