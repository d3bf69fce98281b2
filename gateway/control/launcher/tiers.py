"""The cache tiers that this host's workers share, and the folders of their slot files."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from protocol.launch.facts import LaunchError
from protocol.launch.model import ModelSettings
from protocol.launch.spec import DiskTier, HostTier
from worker.kv.disk import disk_tier
from worker.kv.host import host_tier
from worker.kv.store import FAULTS

log = logging.getLogger("slotpool")

_DEFAULT_DISK_BYTES = 20 * 2**30


class CacheTiers:
    """The host tier and the disk tiers, which the launcher holds open for its workers."""

    def __init__(self) -> None:
        self.host: HostTier | None = None
        self.disks: dict[str, DiskTier] = {}  # by --cache-dir
        self.host_is_sized = False  # an empty tier gives way to the first model that wants one
        self._opened = ExitStack()

    def open_host(self, capacity: int) -> None:
        """Open the host tier. If that fails, the workers run without one."""
        self.host_is_sized = capacity > 0
        if self.host and not capacity:
            return
        try:
            self.host = self._opened.enter_context(host_tier(capacity))
        except FAULTS as error:
            if capacity:
                log.warning("the host tier is off: %s", error)

    async def open_disks(self, models: Sequence[ModelSettings]) -> None:
        """Open each --cache-dir that is not open yet."""
        for folder, size in disk_sizes(models).items():
            if folder not in self.disks:
                self.disks[folder] = await asyncio.to_thread(_open_disk, folder, size)

    def close(self) -> None:
        self._opened.close()


def disk_sizes(models: Sequence[ModelSettings]) -> dict[str, int]:
    """Return the largest --cache-disk of each --cache-dir, which its models share."""
    sizes: dict[str, int] = {}
    for settings in models:
        if settings.cache_dir and settings.generates:
            sizes[settings.cache_dir] = max(sizes.get(settings.cache_dir, 0), settings.cache_disk)
    return sizes


def check_cache_flags(models: Sequence[ModelSettings]) -> None:
    if any(settings.cache_disk and not settings.cache_dir for settings in models):
        raise LaunchError("--cache-disk needs --cache-dir, the folder that it limits")


def make_slot_folders(models: Sequence[ModelSettings]) -> None:
    for folder in filter(None, (settings.slot_save_path for settings in models)):
        try:
            Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        except FileExistsError:
            raise LaunchError(f"--slot-save-path {folder} is not a folder") from None
        except OSError as error:
            raise LaunchError(f"--slot-save-path {folder}: {error.strerror}") from None


def _open_disk(folder: str, size: int) -> DiskTier:
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise LaunchError(f"--cache-dir {folder} is not a folder")
    return disk_tier(path, size or _DEFAULT_DISK_BYTES)
