"""Files that stay open from when they are accepted, so that a restart loads what was accepted."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from protocol.launch.spec import HeldFile, Spec
from protocol.messages import TOKENIZER
from worker.models.container import part_paths, read_part
from worker.models.digests import digest_of
from worker.models.errors import ModelError, reading
from worker.models.header import fingerprint, read_header
from worker.models.overwriting import overwritten


def hold(path: str, accepted: str) -> HeldFile:
    with reading(Path(path)):
        descriptors = tuple(os.open(part, os.O_RDONLY) for part in part_paths(Path(path)))
    return HeldFile(path, descriptors, accepted, _stamp(descriptors))


def is_outdated(file: HeldFile) -> bool:
    """Whether its path now leads to another file, or the file was written to."""
    try:
        return _stamp(part_paths(Path(file.path))) != file.stamp
    except OSError:
        return True


def is_overwritten(file: HeldFile) -> bool:
    try:
        return _stamp(file.descriptors) != file.stamp
    except OSError:
        return True


def have_same_bytes(old: HeldFile, new: HeldFile) -> bool:
    """It may hash both, which takes seconds."""
    if is_overwritten(old):
        return False
    if old.stamp == new.stamp:
        return True
    digests = {digest_of([f"/dev/fd/{n}" for n in file.descriptors]) for file in (old, new)}
    return len(digests) == 1


def _stamp(parts: Sequence[int | Path]) -> str:
    return str([(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(os.stat, parts)])


def release(file: HeldFile) -> None:
    for descriptor in file.descriptors:
        os.close(descriptor)


def check_unchanged(spec: Spec) -> None:
    """An open file outlives a rename or a deletion, but not a write."""
    # A header is slow to read. Costs come from an earlier worker, which has read these.
    vouched_for = spec.on_demand and (spec.costs or spec.status.worker == TOKENIZER)
    for file in spec.held:
        if is_overwritten(file):
            raise overwritten(file.path)
        if vouched_for:
            continue
        with suppress(ModelError):
            parts = [read_part(Path(part)) for part in spec.parts(file.path)]
            if fingerprint(parts) == file.fingerprint:
                continue
        raise overwritten(file.path)


def fingerprint_of(spec: Spec, path: str) -> str:
    held = next((file for file in spec.held if file.path == path), None)
    return held.fingerprint if held else read_header(Path(path)).fingerprint
