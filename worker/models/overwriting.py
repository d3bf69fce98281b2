"""Detects a write to a model's file while a worker uses it.

Mapped weights change under the worker at once. The kernel sets a file's times before it changes
any byte. So what was computed before a check that passes was computed from the original weights.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from protocol.launch.spec import HeldFile
from worker.models.digests import digest_of
from worker.models.errors import ModelError

# The launcher looks for these words in a worker's error, and then loads the model again.
OVERWRITTEN = "was overwritten in place"


def overwritten_error(path: str) -> ModelError:
    return ModelError(f"{path} {OVERWRITTEN}; to replace a file, rename the new one over it")


def descriptor_paths(descriptors: Iterable[int]) -> list[str]:
    return [f"/dev/fd/{descriptor}" for descriptor in descriptors]


class _FileState(NamedTuple):
    size: int
    mtime: int
    ctime: int  # This changes even when a copy puts mtime back.
    attributes: tuple[object, ...]  # Everything else whose change moves ctime.


class FileWatch:
    """Detects writes to open files, from the moment when it is made. Any thread may use it."""

    def __init__(self, files: Sequence[HeldFile]) -> None:
        self._paths = {fd: file.path for file in files for fd in file.descriptors}
        self._states = {fd: _read_state(fd) for fd in self._paths}
        # Once the files' digest is set, a change of their times alone is not taken for a write.
        self.digest: str | None = None

    def check(self) -> None:
        """Raise ModelError if a file was written to. A rename or a deletion does no harm."""
        for descriptor, known in self._states.items():
            try:
                status = os.fstat(descriptor)
                stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
                if stamp == (known.size, known.mtime, known.ctime):
                    continue
                now = _read_state(descriptor)
            except OSError:  # Another client of a network file system has replaced the file.
                raise overwritten_error(self._paths[descriptor]) from None
            may_be_written = now.mtime != known.mtime or now.attributes == known.attributes
            if now.size != known.size or (may_be_written and not self._has_same_bytes()):
                raise overwritten_error(self._paths[descriptor])
            self._states[descriptor] = now

    def _has_same_bytes(self) -> bool:
        """Hash the files again, which takes seconds. touch and chown move their times too."""
        parts = descriptor_paths(self._paths)
        try:
            return self.digest is not None and digest_of(parts) == self.digest
        except OSError:
            return False


def _read_state(descriptor: int) -> _FileState:
    status = os.fstat(descriptor)
    name = Path(f"/proc/self/fd/{descriptor}").readlink()
    attributes = name, status.st_nlink, status.st_mode, status.st_uid, status.st_gid
    return _FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns, attributes)
