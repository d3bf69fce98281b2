"""Keeps model files open once they are checked, so that a restarted worker loads the same bytes."""

import os
from collections.abc import Sequence
from pathlib import Path

from protocol.launch.spec import HeldFile, WorkerSpec
from protocol.messages import TOKENIZER
from worker.models.digests import digest_of
from worker.models.errors import ModelError, reading
from worker.models.gguf_file import part_paths, read_part
from worker.models.header import fingerprint, read_header
from worker.models.overwriting import descriptor_paths, overwritten_error


def hold(path: str, accepted: str) -> HeldFile:
    """Open every part of a file. `accepted` is the fingerprint that it had when it was checked."""
    with reading(Path(path)):
        descriptors = tuple(os.open(part, os.O_RDONLY) for part in part_paths(Path(path)))
    return HeldFile(path, descriptors, accepted, _stamp(descriptors))


def is_outdated(file: HeldFile) -> bool:
    """Whether the file was written to, or its path leads to another file."""
    try:
        return _stamp(part_paths(Path(file.path))) != file.stamp
    except OSError:
        return True


def is_overwritten(file: HeldFile) -> bool:
    """Whether the open file was written to."""
    try:
        return _stamp(file.descriptors) != file.stamp
    except OSError:
        return True


def have_same_bytes(old: HeldFile, new: HeldFile) -> bool:
    """Whether two files are equal. This may hash both, which takes seconds."""
    if is_overwritten(old):
        return False
    if old.stamp == new.stamp:
        return True
    old_digest = digest_of(descriptor_paths(old.descriptors))
    return digest_of(descriptor_paths(new.descriptors)) == old_digest


def _stamp(parts: Sequence[int | Path]) -> str:
    return str([(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(os.stat, parts)])


def release(file: HeldFile) -> None:
    for descriptor in file.descriptors:
        os.close(descriptor)


def check_unchanged(spec: WorkerSpec) -> None:
    """Raise ModelError if a held file was written to. A rename or a deletion does no harm."""
    # Headers are slow to read. If a spec has costs, an earlier worker has checked these files.
    skips_headers = spec.on_demand and (spec.costs or spec.status.worker == TOKENIZER)
    for file in spec.held:
        if is_overwritten(file) or not (skips_headers or _matches_fingerprint(spec, file)):
            raise overwritten_error(file.path)


def _matches_fingerprint(spec: WorkerSpec, file: HeldFile) -> bool:
    try:
        parts = [read_part(Path(part)) for part in spec.parts(file.path)]
        return fingerprint(parts) == file.fingerprint
    except ModelError:
        return False


def fingerprint_of(spec: WorkerSpec, path: str) -> str:
    held = next((file for file in spec.held if file.path == path), None)
    return held.fingerprint if held else read_header(Path(path)).fingerprint
