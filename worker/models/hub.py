"""Lists and downloads repositories on the Hugging Face hub, and finds their cached copies."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.file_download import repo_folder_name
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from worker.models import hub_cache
from worker.models.downloads import downloads_folder, repo_cache_folder
from worker.models.errors import ModelError, reading, summarize_error
from worker.models.names import RepoSpec
from worker.models.progress import progress_bar
from worker.models.source import Folder

LISTING_TIMEOUT = 10.0
LISTING_TRIES = 4
FIRST_PAUSE = 1.0  # seconds, doubled after each try
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_WRITABLE = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)


class HubError(ModelError):
    """A request to the hub failed. The caller may fall back on a cached copy."""


@dataclass(frozen=True)
class Repository:
    """A `Source` on the hub. It is one commit, so a push cannot mix two versions in a download."""

    name: str
    revision: str
    files: Sequence[str]
    token: str | None
    ref: str  # the branch or tag that led to the commit

    def fetch(self, file: str, bar: Any = None) -> Path:
        """Download a file unless it is cached, and return its path. `bar` stands in for tqdm."""
        if file.startswith("/") or ".." in f"{self.revision}/{file}".split("/"):
            raise ModelError(f"{self.name} lists {file!r}, which would lie outside its folder")
        bar = bar or partial(progress_bar, disable=not file.endswith((".gguf", ".safetensors")))
        folder = repo_cache_folder(self.name)
        with _translate_errors(self.name):
            is_new = not (folder / "snapshots" / self.revision / file).exists()
            if is_new:
                hub_cache.delete_abandoned(folder)
            path = hf_hub_download(
                self.name,
                file,
                revision=self.revision,
                token=self.token,
                tqdm_class=bar,
                cache_dir=downloads_folder(),
                endpoint=_endpoint(),
            )
        if is_new:
            hub_cache.mark_ours(folder, self.revision, file)
        return Path(path)

    def write_ref(self) -> None:
        """Point the cached ref at this commit. Call it last, or others may find files missing."""
        folder = repo_cache_folder(self.name)
        if (folder / "snapshots" / self.revision).is_dir():
            hub_cache.write_ref(folder, self.ref, self.revision)


def open_repository(spec: RepoSpec, token: str, *, retries: bool = False) -> Repository:
    """List a repository. With no token, the client uses HF_TOKEN or the saved login.

    `retries` is for a caller that has no cached copy to fall back on.
    """
    credential = token.strip() or None
    if credential and not (credential.isascii() and credential.isprintable()):
        raise ModelError("the hub token holds characters that no token has: copy it again")
    revision = None if spec.revision == "main" else spec.revision
    hub = HfApi(_endpoint())
    retrying = Retrying(
        retry=retry_if_exception(_is_transient),
        stop=stop_after_attempt(LISTING_TRIES if retries else 1),
        wait=wait_exponential(FIRST_PAUSE),
        reraise=True,
    )
    with _translate_errors(spec.repo):
        info = retrying(
            hub.model_info, spec.repo, revision=revision, token=credential, timeout=LISTING_TIMEOUT
        )
    files = sorted(sibling.rfilename for sibling in info.siblings or ())
    return Repository(spec.repo, info.sha or spec.revision, files, credential, spec.revision)


def cached_snapshots(spec: RepoSpec) -> list[Folder]:
    """Return the snapshots that any program has downloaded of a repository, the latest first."""
    root = downloads_folder()
    with _translate_errors(spec.repo):
        root /= repo_folder_name(repo_id=spec.repo, repo_type="model")
    with reading(root):
        paths = sorted(root.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)
        if spec.revision != "main":
            ref = root / "refs" / spec.revision
            commit = ref.read_text().strip() if ref.is_file() else spec.revision
            paths = [path for path in paths if path.name == commit]
        return [Folder(path, spec.repo, path.name, _list_files(path)) for path in paths]


def _is_transient(error: BaseException) -> bool:
    """Whether the hub was only busy or down, so that a retry may work."""
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    return error.response.status_code == 429 or error.response.status_code >= 500


def _endpoint() -> str:
    if not (address := os.environ.get("MODEL_ENDPOINT", "").strip()):
        return constants.ENDPOINT
    if not re.match(r"https?://[^/]", address):
        raise ModelError(f"MODEL_ENDPOINT is {address!r}: write an address, as in https://HOST")
    return address.rstrip("/")


def _list_files(path: Path) -> list[str]:
    return sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())


@contextmanager
def _translate_errors(repo: str) -> Iterator[None]:
    """Turn the exceptions of the hub's client into errors that tell the user what to do."""
    try:
        yield
    except errors.HFValidationError as error:
        raise ModelError(
            f"{repo!r} is not a repository's name: {summarize_error(error)}"
        ) from error
    except errors.GatedRepoError as error:
        raise HubError(
            f"{repo} is gated: accept its terms at {_endpoint()}/{repo}, "
            "then set HF_TOKEN to a token of that account"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise HubError(
            f"the hub has no repository {repo}: check the name, or set HF_TOKEN if it is private"
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        advice = "try again later" if _is_transient(error) else "check it and HF_TOKEN"
        raise HubError(f"the hub answered HTTP {status} for {repo}: {advice}") from error
    # The client passes on the exceptions of its transports, which differ between its releases.
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _DISK_FULL + _NOT_WRITABLE:
            variable = next(filter(os.environ.get, ("LLAMA_CACHE", "HF_HUB_CACHE")), "HF_HOME")
            raise ModelError(
                f"cannot download {repo} to {downloads_folder()}: {summarize_error(error)}; "
                f"set {variable} to a writable folder with room for the model"
            ) from error
        raise HubError(
            f"cannot get {repo} from {_endpoint()} ({summarize_error(error)}): check the network"
        ) from error
