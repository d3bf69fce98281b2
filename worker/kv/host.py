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
from worker.kv.store import Store, locked

_SHARED_MEMORY, _PREFIX = Path("/dev/shm"), "slotpool-cache-"
_ADDRESSES = 2**62
_LOCK = struct.Struct("hhqqi4x")  # struct flock


class Arena:
    """A reader maps a state and copies nothing. Its lock keeps the pages from being freed."""

    def __init__(self, descriptor: int) -> None:
        # A queued write may outlive the tier, whose descriptor may by then be another file's.
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)

    def write(self, place: int, state: memoryview) -> None:
        done = 0
        while done < len(state):  # one call moves at most 2 GiB
            done += os.pwrite(self._descriptor, state[done:], place + done)

    def read(self, place: int, n_bytes: int) -> memoryview:
        with self._holding(place, n_bytes, fcntl.F_RDLCK) as own:
            # This walks over every page up to the hole, so there must be one after each state.
            if os.lseek(own, place, os.SEEK_HOLE) < place + n_bytes:
                raise OSError("it was evicted")
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            # Nothing writes to it, but CUDA can pin only writable pages for a batch of copies.
            return memoryview(mmap.mmap(own, n_bytes, flags, offset=place))

    def checked(self, state: memoryview) -> memoryview:
        """RAM is trusted as the device's is. A pass over all of it would cost more than a load."""
        return state[: mmap.PAGESIZE]

    def free(self, place: int, n_bytes: int) -> None:
        n_bytes += -n_bytes % mmap.PAGESIZE
        with (
            self._holding(place, n_bytes, fcntl.F_WRLCK) as own,
            mmap.mmap(own, n_bytes, offset=place) as pages,
        ):
            pages.madvise(mmap.MADV_REMOVE)

    def overhead(self, log_bytes: int) -> int:
        """Its index lies in /dev/shm, which has a limit of its own."""
        return 0

    def free_orphans(self, store: Store) -> None:
        """Free what a killed worker had written for an entry that was evicted meanwhile."""
        for unused in store.unused_ranges():
            with suppress(OSError):  # ENXIO says that no data is left
                while (start := os.lseek(self._descriptor, unused.start, os.SEEK_DATA)) in unused:
                    end = os.lseek(self._descriptor, start, os.SEEK_HOLE)
                    if end > start:
                        self.free(start, min(end, unused.stop) - start)

    @contextmanager
    def _holding(self, place: int, n_bytes: int, kind: int) -> Iterator[int]:
        """The file, opened anew. The lock lasts until that is closed and unmapped."""
        own = os.open(f"/dev/fd/{self._descriptor}", os.O_RDWR)
        try:
            fcntl.fcntl(own, fcntl.F_OFD_SETLKW, _LOCK.pack(kind, os.SEEK_SET, place, n_bytes, 0))
            yield own
        finally:
            os.close(own)


def host_store(tier: HostTier) -> Store:
    return Store(Path(tier.folder, "index").as_uri(), Arena(tier.descriptor), tier.capacity)


@contextmanager
def host_tier(capacity: int) -> Iterator[HostTier]:
    """An empty one. Making it also removes the indexes that killed launchers have left."""
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        raise OSError("it is a sparse file, which needs ulimit -f unlimited, or no LimitFSIZE")
    if not os.access(_SHARED_MEMORY, os.W_OK):
        raise OSError(f"its index needs a writable {_SHARED_MEMORY}")
    with ExitStack() as opened:
        opened.callback(os.close, descriptor := os.memfd_create("slotpool-cache"))
        os.ftruncate(descriptor, _ADDRESSES)
        folder = opened.enter_context(
            tempfile.TemporaryDirectory(prefix=_PREFIX, dir=_SHARED_MEMORY)
        )
        opened.enter_context(locked(Path(folder)))
        for index in _SHARED_MEMORY.glob(f"{_PREFIX}*/index"):  # one without is yet to be locked
            with suppress(OSError), locked(index.parent, fcntl.LOCK_NB):
                shutil.rmtree(index.parent)
        tier = HostTier(descriptor, folder, capacity)
        _create_index(tier)
        yield tier


def _create_index(tier: HostTier) -> None:
    with closing(host_store(tier)) as store:
        store.create()
