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
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


async def run_until_signal(
    signals: asyncio.Queue[int],
    launcher: Launcher,
    drain: Callable[[], Awaitable[None]],
    *others: Callable[[], Awaitable[None]],
    on_hangup: Callable[[], bool] = lambda: True,
) -> None:
    """Run the launcher and the `others`, and raise the first error of any.

    SIGHUP calls `on_hangup`, which says whether to replace all processes. SIGTERM or SIGINT
    drains, and a second one cuts the drain short. The caller stops the launcher.
    """
    starting = asyncio.create_task(launcher.start())
    tasks: set[asyncio.Future[None]] = {starting, asyncio.create_task(launcher.run())}
    tasks.update(asyncio.ensure_future(other()) for other in others)

    async def drain_and_save() -> None:
        await drain()
        await launcher.save()

    async def handle_signals() -> None:
        while await signals.get() == signal.SIGHUP:
            replaces_all = on_hangup()
            if replaces_all and starting.done():
                log.info("reloading, one process at a time")
                tasks.add(asyncio.create_task(launcher.reload()))
        draining = asyncio.create_task(drain_and_save())
        # The end of the drain counts as the second signal.
        draining.add_done_callback(lambda _: signals.put_nowait(signal.SIGTERM))
        tasks.add(draining)
        while await signals.get() == signal.SIGHUP:
            on_hangup()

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
