"""The host tier: one store in RAM for all the workers of a launcher, which holds it open.

States lie in a sparse file with no name. It ends with its last process, and the size of /dev/shm
does not limit it. SQLite needs a path, so only the index is there.
"""

import fcntl
import mmap
import os
import resource
import shutil
import struct
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from protocol.launch.spec import HostTier
from worker.kv.store import Store, lock_folder

_SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "slotpool-cache-"
_FILE_BYTES = 2**62  # places are never used again, so the file must not run out of them
_LOCK = struct.Struct("hhqqi4x")  # struct flock


class Arena:
    """The host tier's `Blobs`: ranges of one sparse file.

    A reader maps a state and copies nothing. Its lock keeps the pages from being freed.
    """

    def __init__(self, descriptor: int) -> None:
        # A queued write may outlive the tier, whose descriptor may by then be another file's.
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)

    def write(self, place: int, state: memoryview) -> None:
        done = 0
        while done < len(state):  # one call moves at most 2 GiB
            done += os.pwrite(self._descriptor, state[done:], place + done)

    def read(self, place: int, n_bytes: int) -> memoryview:
        with self._lock_range(place, n_bytes, fcntl.F_RDLCK) as descriptor:
            # This walks over every page up to the hole, so there must be one after each state.
            if os.lseek(descriptor, place, os.SEEK_HOLE) < place + n_bytes:
                raise OSError("it was evicted")
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            # Nothing writes to it, but CUDA can pin only writable pages for a batch of copies.
            return memoryview(mmap.mmap(descriptor, n_bytes, flags, offset=place))

    def checksummed_part(self, state: memoryview) -> memoryview:
        """Return one page: RAM is trusted, and a pass over all would cost more than the load."""
        return state[: mmap.PAGESIZE]

    def free(self, place: int, n_bytes: int) -> None:
        n_bytes += -n_bytes % mmap.PAGESIZE  # up to whole pages
        with (
            self._lock_range(place, n_bytes, fcntl.F_WRLCK) as descriptor,
            mmap.mmap(descriptor, n_bytes, offset=place) as pages,
        ):
            pages.madvise(mmap.MADV_REMOVE)

    def overhead(self, log_bytes: int) -> int:
        """Return 0, as the index lies in /dev/shm, which has a limit of its own."""
        return 0

    def free_orphans(self, store: Store) -> None:
        """Free what a killed worker had written for an entry that was evicted meanwhile."""
        for unused in store.index.unused_ranges():
            with suppress(OSError):  # ENXIO says that no data is left
                while (start := os.lseek(self._descriptor, unused.start, os.SEEK_DATA)) in unused:
                    end = os.lseek(self._descriptor, start, os.SEEK_HOLE)
                    if end > start:
                        self.free(start, min(end, unused.stop) - start)

    @contextmanager
    def _lock_range(self, place: int, n_bytes: int, kind: int) -> Iterator[int]:
        """Open the file anew and lock a range, until that descriptor is closed and unmapped."""
        descriptor = os.open(f"/dev/fd/{self._descriptor}", os.O_RDWR)
        try:
            lock = _LOCK.pack(kind, os.SEEK_SET, place, n_bytes, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, lock)
            yield descriptor
        finally:
            os.close(descriptor)


def host_store(tier: HostTier) -> Store:
    """Open a host tier that `host_tier` has created."""
    return Store(Path(tier.folder, "index").as_uri(), Arena(tier.descriptor), tier.capacity)


@contextmanager
def host_tier(capacity: int) -> Iterator[HostTier]:
    """Create an empty host tier, which lasts for the context. The launcher calls this."""
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        raise OSError("it is a sparse file, which needs ulimit -f unlimited, or no LimitFSIZE")
    if not os.access(_SHARED_MEMORY, os.W_OK):
        raise OSError(f"its index needs a writable {_SHARED_MEMORY}")
    with ExitStack() as opened:
        descriptor = os.memfd_create("slotpool-cache")
        opened.callback(os.close, descriptor)
        os.ftruncate(descriptor, _FILE_BYTES)
        folder = opened.enter_context(
            tempfile.TemporaryDirectory(prefix=_PREFIX, dir=_SHARED_MEMORY)
        )
        opened.enter_context(lock_folder(Path(folder)))
        _remove_abandoned_indexes()
        tier = HostTier(descriptor, folder, capacity)
        _create_index(tier)
        yield tier


def _remove_abandoned_indexes() -> None:
    """Remove the folders of killed launchers. A folder with no index is yet to be locked."""
    for index in _SHARED_MEMORY.glob(f"{_PREFIX}*/index"):
        with suppress(OSError), lock_folder(index.parent, fcntl.LOCK_NB):
            shutil.rmtree(index.parent)


def _create_index(tier: HostTier) -> None:
    with closing(host_store(tier)) as store:
        store.index.create()
