"""Run a launcher until the command is told to end."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable

from gateway.control.launcher.launcher import Launcher

log = logging.getLogger("slotpool")


async def run_until_signal(
    launcher: Launcher,
    drain: Callable[[], Awaitable[None]],
    *others: Callable[[], Awaitable[None]],
    on_hangup: Callable[[], bool] = lambda: True,
) -> None:
    """SIGHUP reloads. SIGTERM or SIGINT drains, and a second one cuts the drain short.

    `on_hangup` is called first at every SIGHUP, and says whether to replace all processes.
    Raises the first error of the launch or of the `others`. The caller stops the launcher.
    """
    heard: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, heard.put_nowait, number)
    launch = asyncio.ensure_future(launcher.start())
    tasks: set[asyncio.Future[None]] = {
        launch,
        *(asyncio.ensure_future(other()) for other in (launcher.run, *others)),
    }

    async def drain_and_save() -> None:
        await drain()
        await launcher.save()

    async def obey() -> None:
        while await heard.get() == signal.SIGHUP:
            if on_hangup() and launch.done():
                log.info("reloading, one process at a time")
                tasks.add(asyncio.create_task(launcher.roll()))
        draining = asyncio.ensure_future(drain_and_save())
        draining.add_done_callback(lambda _: heard.put_nowait(signal.SIGTERM))
        tasks.add(draining)
        while await heard.get() == signal.SIGHUP:
            on_hangup()

    tasks.add(obeying := asyncio.create_task(obey()))
    try:
        while not obeying.done():
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            tasks -= done
            for task in done:
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
