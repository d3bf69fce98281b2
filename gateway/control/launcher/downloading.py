"""A download that a client asked for, in a child."""

from collections.abc import AsyncGenerator

from gateway.control.launcher.child import Child
from protocol.codec import decode
from protocol.launch.facts import LaunchError
from protocol.launch.probes import DownloadNews, DownloadOrder
from worker.models.downloads import downloads_folder
from worker.parent import Signal

_PATIENCE = 60


async def download(order: DownloadOrder) -> AsyncGenerator[DownloadNews, None]:
    """The first news comes before any file is touched. Raises LaunchError."""
    environment = {"HF_XET_CACHE": str(downloads_folder() / ".xet")}
    child = await Child.start("worker.probe download", "download", order, environment)
    try:
        while heard := await child.listen(_PATIENCE):
            if heard[0] is Signal.ANSWER:
                return
            if heard[0] is Signal.PROGRESS:
                yield (news := decode(DownloadNews, bytes.fromhex(heard[1])))
                if not news.file:
                    child.write()  # it waits for this
    finally:
        reason = await child.end()
    raise LaunchError(reason)
