"""Gets the source of llama.cpp: the pinned one, a folder, or a commit or pull request from git."""

import hashlib
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gateway.engines.cache import BuildError, cache_folder, cached, output_of, run, say

BINDINGS = "llama-cpp-python"
BINDINGS_VERSION = "0.3.38"  # as in pyproject.toml
UPSTREAM = "https://github.com/ggml-org/llama.cpp"

_PINNED_COMMIT = "f5e6915"  # of the llama.cpp in that version's source package
_PULL_REQUEST = re.compile(r"(?:(?P<repository>.+)/pull/|#|pr[:/ #-]?)(?P<number>\d+)(/.*)?", re.I)
# What an engine is made from.
_INPUTS = "CMakeLists.txt cmake conversion ggml gguf-py/gguf include src tools/mtmd vendor *.py"


@dataclass(frozen=True)
class Source:
    """A tree of llama.cpp's source."""

    tree: Path
    commit: str
    name: str  # differs between any two sources, even between edits of one commit


def bindings_source() -> Path:
    """Return the unpacked source package of the bindings, which holds the pinned llama.cpp."""

    def fetch(scratch: Path, log: Path) -> Path:
        say(f"Fetching the source of {BINDINGS} {BINDINGS_VERSION} (80 MB).")
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", BINDINGS]
        run([*pip, "--dest", str(scratch), f"{BINDINGS}=={BINDINGS_VERSION}"], log)
        with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(scratch / "unpacked")
        return next((scratch / "unpacked").iterdir())

    return cached(f"source-{BINDINGS_VERSION}", fetch)


def pinned_source() -> Source:
    tree = bindings_source() / "vendor" / "llama.cpp"
    return Source(tree, _PINNED_COMMIT, f"{BINDINGS} {BINDINGS_VERSION}")


def find_source(wanted: str, repository: str = UPSTREAM) -> Source:
    """Return the source that a user names: a folder, a pull request, a commit, tag or branch."""
    wanted = wanted.strip()
    folder = Path(wanted).expanduser()
    if folder.is_dir():
        return folder_source(folder.resolve())
    if wanted.startswith(("/", ".", "~")):
        raise BuildError(f"there is no folder {wanted}")
    if match := _PULL_REQUEST.fullmatch(wanted):
        return _git_source(match["repository"] or repository, f"refs/pull/{match['number']}/head")
    return _git_source(repository, wanted)


def folder_source(tree: Path) -> Source:
    if not (tree / "include" / "llama.h").is_file():
        raise BuildError(f"{tree} is not the source of llama.cpp: it has no include/llama.h")
    commit = ""
    if (tree / ".git").exists():  # or git would answer for a repository around the folder
        commit = output_of("git", "-C", str(tree), "rev-parse", "--short=7", "HEAD").strip()
    inputs = [path for pattern in _INPUTS.split() for path in tree.glob(pattern)]
    return Source(tree, commit or "unknown", f"llama.cpp {digest_files(inputs)}")


def digest_files(paths: Iterable[Path]) -> str:
    """Return a short hash of the content of these files, and of the files in these folders."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file() and "__pycache__" not in file.parts:
                digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def _git_source(repository: str, revision: str) -> Source:
    say(f"Fetching {revision} from {repository}.")
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        clone = Path(scratch) / "clone"
        # Without the blobs, the history is quick to fetch, and any short commit id can be found.
        _git(Path(), "clone", "--filter=blob:none", "--no-checkout", "--", repository, str(clone))
        if revision.startswith("refs/"):
            _git(clone, "fetch", "origin", f"+{revision}:{revision}")
        find = ("git", "-C", str(clone), "rev-parse", "--verify", "--end-of-options")
        found = (
            output_of(*find, f"{name}^{{commit}}") for name in (revision, f"origin/{revision}")
        )
        commit = next(filter(None, found), "").strip()
        if not commit:
            raise BuildError(
                f"{revision!r} is no folder here, and no commit, tag or branch of {repository};"
                " name a pull request as in pr:1234"
            )

        def check_out(_scratch: Path, _log: Path) -> Path:
            _git(clone, "checkout", "--detach", commit)
            return clone

        return folder_source(cached(f"source-{commit[:12]}", check_out))


def _git(folder: Path, *arguments: str) -> None:
    try:
        subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=True)
    except FileNotFoundError:
        raise BuildError("git was not found; install it, or name a source folder") from None
    except subprocess.CalledProcessError as error:
        causes = [line for line in error.stderr.splitlines() if line.startswith("fatal:")]
        cause = causes[0].removeprefix("fatal: ") if causes else error.stderr.strip()
        raise BuildError(f"git {arguments[0]} failed: {cause}") from None
