"""Marks and deletes files in the Hugging Face cache, which other programs use too."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from worker.models.errors import ModelError, summarize_error

# This folder in a repository's folder has an empty COMMIT/FILE for each file that slotpool fetched.
_MARKS = ".slotpool/fetched-1"


def is_ours(repo_folder: Path, commit: str, file: str) -> bool:
    """Whether slotpool has fetched this file, and so may delete it."""
    return (repo_folder / _MARKS / commit / file).exists()


def mark_ours(repo_folder: Path, commit: str, file: str) -> None:
    mark = repo_folder / _MARKS / commit / file
    with suppress(OSError):  # An unmarked file works, but is never deleted.
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def write_ref(repo_folder: Path, revision: str, commit: str) -> None:
    """Record the commit of a branch or tag. Without it, `hf cache prune` deletes the files."""
    ref = repo_folder / "refs" / revision
    if revision == commit or ".." in ref.parts:
        return
    with suppress(OSError):  # A read-only cache still works.
        if ref.is_file() and ref.read_text() == commit:
            return
        ref.parent.mkdir(parents=True, exist_ok=True)
        temporary = repo_folder / f".ref-{os.getpid()}"
        temporary.write_text(commit)
        temporary.replace(ref)


def delete_abandoned(repo_folder: Path) -> None:
    """Delete the partial files that no process is writing. The client never resumes from one."""
    from filelock import FileLock, Timeout

    locks = repo_folder.parent / ".locks" / repo_folder.name
    for partial in repo_folder.glob("blobs/*.incomplete"):
        etag = partial.name.partition(".")[0]
        with suppress(Timeout, OSError), FileLock(locks / f"{etag}.lock", blocking=False):
            _check_inside(partial, repo_folder.parent)
            partial.unlink(missing_ok=True)


def delete_files(repo_folder: Path, commit: str, files: Iterable[str]) -> None:
    """Delete a snapshot's files, and their blobs unless another snapshot or repository has them."""
    from huggingface_hub import DeleteCacheStrategy

    cache = repo_folder.parent.resolve()
    try:
        for file in files:
            link = repo_folder / "snapshots" / commit / file
            _check_inside(link, cache)
            blob = _blob_of(link)
            link.unlink(missing_ok=True)
            (repo_folder / _MARKS / commit / file).unlink(missing_ok=True)
            used = set(map(_blob_of, repo_folder.glob("snapshots/**/*")))
            if blob.parent == cache / repo_folder.name / "blobs" and blob not in used:
                # The blob may itself link to the store that all repositories share.
                none: frozenset[Path] = frozenset()
                DeleteCacheStrategy(
                    0, frozenset({blob}), none, none, none, cache_dir=cache
                ).execute()
    except OSError as error:
        raise ModelError(f"cannot delete from {repo_folder}: {summarize_error(error)}") from None


def _blob_of(link: Path) -> Path:
    """Follow a snapshot's link by one step."""
    target = link.parent / link.readlink() if link.is_symlink() else link
    return target.parent.resolve() / target.name


def _check_inside(path: Path, cache: Path) -> None:
    if not path.parent.resolve().is_relative_to(cache.resolve()):
        raise ModelError(f"{path} lies outside {cache}, behind a link, and is not deleted")
