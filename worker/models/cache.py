"""The cache folder: files that are built once, and notes of where each `-hf` value led."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from worker.models.container import read_parts
from worker.models.errors import ModelError, reason

# Raise this whenever the converter would write a different file for the same checkpoint.
FORMAT_VERSION = 1

log = logging.getLogger(__name__)


def models_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = Path(os.environ.get("SLOTPOOL_CACHE") or shared / "slotpool")
    return root.expanduser().absolute() / "models"


def cache_key(*facts: object) -> str:
    return hashlib.sha256(repr((FORMAT_VERSION, *facts)).encode()).hexdigest()[:16]


def build_once(name: str, build: Callable[[Path], None]) -> Path:
    """The cached GGUF file `name`, which `build` writes first if it is missing or damaged.

    `build` is given a path in a scratch folder, and may leave other files beside it.
    """
    target = models_folder() / name
    if _is_whole(target):
        return target
    try:
        with _scratch_for(target) as scratch:
            if not _is_whole(target):  # Whoever held the lock before us may have built it.
                draft = scratch / name
                build(draft)
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                draft.replace(target)
    except OSError as error:
        raise ModelError(
            f"cannot write to {target.parent}: {reason(error)}; "
            "set SLOTPOOL_CACHE to a writable folder with room for the model"
        ) from error
    return target


def remember(key: str, path: Path) -> None:
    """Note where a request led. A read-only cache still serves, so failing to is no error."""
    note = _note(key)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        draft = note.with_suffix(f".{os.getpid()}")
        # Relative where it can be, so that a cache still works when mounted somewhere else.
        inside = path.parent == models_folder()
        draft.write_bytes(os.fsencode(path.name if inside else path))
        draft.replace(note)


def recall(key: str) -> Path | None:
    """Where a request last led, if that file is still there and whole."""
    try:
        path = models_folder() / os.fsdecode(_note(key).read_bytes())
    except OSError:
        return None
    return path if _is_whole(path) else None


def _note(key: str) -> Path:
    return models_folder() / "resolved" / key


def _is_whole(path: Path) -> bool:
    try:
        read_parts(path)
    except ModelError:
        return False
    return True


@contextmanager
def _scratch_for(target: Path) -> Iterator[Path]:
    """An empty folder, held under a lock that the kernel frees if this process is killed."""
    from filelock import FileLock, Timeout

    scratch = target.with_suffix(".partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.warning("waiting for another process that is writing %s", target)
        lock.acquire()
    try:
        shutil.rmtree(scratch, ignore_errors=True)  # What a killed conversion left.
        scratch.mkdir()
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
