"""Notice a model's file that is written to while a worker uses it.

Mapped weights change under the worker at once. The kernel sets a file's times before it changes
any byte. So what was computed before a check that passes was computed from the accepted weights.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from protocol.launch.spec import HeldFile
from worker.models.digests import digest_of
from worker.models.errors import ModelError

OVERWRITTEN = "was overwritten in place"  # by these words a launcher knows to load the model anew


def overwritten(path: str) -> ModelError:
    return ModelError(f"{path} {OVERWRITTEN}; to replace a file, rename the new one over it")


class _State(NamedTuple):
    contents: tuple[int, int]  # its size and st_mtime
    changed_at: int  # st_ctime, which also moves when a copy has put st_mtime back
    attributes: tuple[object, ...]  # all else that moves st_ctime


class FileWatch:
    """Watches open files from the moment when it is made. Any thread may use it."""

    def __init__(self, files: Sequence[HeldFile]) -> None:
        self._paths = {number: file.path for file in files for number in file.descriptors}
        self.digest: str | None = None
        """Of the files' bytes. Once it is known, a change of their times alone is no fault."""
        self._states = {number: _state_of(number) for number in self._paths}

    def check(self) -> None:
        """Raise ModelError if one has been written to. It may be renamed or deleted."""
        for descriptor, known in self._states.items():
            try:
                status = os.fstat(descriptor)
                contents = status.st_size, status.st_mtime_ns
                if (contents, status.st_ctime_ns) == (known.contents, known.changed_at):
                    continue
                now = _state_of(descriptor)
            except OSError:  # another client of a network file system has replaced it
                raise overwritten(self._paths[descriptor]) from None
            may_be_written = now.contents != known.contents or now.attributes == known.attributes
            is_resized = now.contents[0] != known.contents[0]
            if is_resized or (may_be_written and not self._has_same_bytes()):
                raise overwritten(self._paths[descriptor])
            self._states[descriptor] = now

    def _has_same_bytes(self) -> bool:
        """Hash the files again, which takes seconds. touch and chown move their times too."""
        parts = [f"/dev/fd/{number}" for number in self._paths]
        try:
            return self.digest is not None and digest_of(parts) == self.digest
        except OSError:
            return False


def _state_of(descriptor: int) -> _State:
    status = os.fstat(descriptor)
    name = Path(f"/proc/self/fd/{descriptor}").readlink()
    attributes = name, status.st_nlink, status.st_mode, status.st_uid, status.st_gid
    return _State((status.st_size, status.st_mtime_ns), status.st_ctime_ns, attributes)
