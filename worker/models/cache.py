"""The model cache: GGUF files that are built once, and the file that each `-hf` resolved to."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from worker.models.errors import ModelError, summarize_error
from worker.models.gguf_file import read_parts

# Raise this whenever the converter would write a different file for the same checkpoint.
FORMAT_VERSION = 1

log = logging.getLogger(__name__)


def models_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = Path(os.environ.get("SLOTPOOL_CACHE") or user_cache / "slotpool")
    return root.expanduser().absolute() / "models"


def cache_key(*inputs: object) -> str:
    """Hash the inputs by their `repr`, so the names of their classes and fields count too."""
    return hashlib.sha256(repr((FORMAT_VERSION, *inputs)).encode()).hexdigest()[:16]


def cache_file_name(label: str, *inputs: object) -> str:
    """Name a cached GGUF file by a readable label and the key of its inputs."""
    safe_label = re.sub(r"[^\w.-]", "_", label, flags=re.ASCII)
    return f"{safe_label}-{cache_key(*inputs)}.gguf"


def build_once(name: str, build: Callable[[Path], None]) -> Path:
    """Return the cached GGUF file `name`, which `build` writes first if it is missing or damaged.

    `build` is given a path in a scratch folder, and may leave other files beside it.
    """
    target = models_folder() / name
    if _is_complete(target):
        return target
    try:
        with _locked_scratch_folder(target) as scratch:
            if not _is_complete(target):  # The lock's last holder may have built it.
                temporary = scratch / name
                build(temporary)
                with temporary.open("rb") as file:
                    os.fsync(file.fileno())
                temporary.replace(target)
    except OSError as error:
        raise ModelError(
            f"cannot write to {target.parent}: {summarize_error(error)}; "
            "set SLOTPOOL_CACHE to a writable folder with room for the model"
        ) from error
    return target


def save_resolved(key: str, path: Path) -> None:
    """Record that `key` resolved to `path`. Errors are ignored, so a read-only cache works."""
    record = _record_path(key)
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        temporary = record.with_suffix(f".{os.getpid()}")
        # A relative path keeps the cache working when it is mounted somewhere else.
        is_in_cache = path.parent == models_folder()
        temporary.write_bytes(os.fsencode(path.name if is_in_cache else path))
        temporary.replace(record)


def load_resolved(key: str) -> Path | None:
    """Return the file that `key` last resolved to, if it is still there and complete."""
    try:
        path = models_folder() / os.fsdecode(_record_path(key).read_bytes())
    except OSError:
        return None
    return path if _is_complete(path) else None


def _record_path(key: str) -> Path:
    return models_folder() / "resolved" / key


def _is_complete(path: Path) -> bool:
    try:
        read_parts(path)
    except ModelError:
        return False
    return True


@contextmanager
def _locked_scratch_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder, under a lock that the kernel frees if this process is killed."""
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
        shutil.rmtree(scratch, ignore_errors=True)  # A killed conversion leaves its folder.
        scratch.mkdir()
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
