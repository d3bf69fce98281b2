"""Parses the value of `-hf`, and chooses among a repository's files by their names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from worker.models.errors import ModelError

PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
# Case counts: a model that includes a draft head has MTP in its name.
DRAFT_HEAD_PREFIXES = ("mtp-", "dflash-", "eagle3-", "dspark-")
_COMPANION_WORDS = ("mmproj", "imatrix", *DRAFT_HEAD_PREFIXES)

HUB_ADDRESS = re.compile(r"(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_SPEC = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:\s*:\s*(?P<quant>[\w.-]*)"
    r"|/(?:blob|resolve)/(?P<revision>[^/]+)/(?P<file>.+)"
    r"|/tree/(?P<branch>[^/]+))?",
    re.ASCII,
)
_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.gguf")


@dataclass(frozen=True)
class RepoSpec:
    """A parsed value of `-hf`. Its `repr` goes into cache keys, so a rename invalidates them."""

    repo: str
    quant: str = ""
    file: str = ""
    revision: str = "main"

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def parse_spec(text: str, file: str = "") -> RepoSpec:
    """Parse `owner/name[:quant]`, or the URL of a repository or file as a browser shows it."""
    bare = text.strip()
    if address := HUB_ADDRESS.match(bare):
        bare = unquote(urlsplit("/" + bare[address.end() :].lstrip("/")).path[1:])
    match = _SPEC.fullmatch(bare.rstrip("/"))
    if not match:
        raise ModelError(
            f"{text!r} is not a repository: -hf takes owner/name or owner/name:quant, "
            "and -m takes a local path"
        )
    quant = (match["quant"] or "").upper()
    return RepoSpec(
        repo=match["repo"],
        quant="" if quant == "LATEST" else quant,
        file=file.strip() or match["file"] or "",
        revision=match["revision"] or match["branch"] or "main",
    )


def part_names(name: str) -> list[str]:
    """Return every part of the split file that `name` belongs to, or `name` if it is not split."""
    match = _PART.fullmatch(name)
    if not match or int(match["count"]) == 0:
        return [name]
    count = int(match["count"])
    return [f"{match['stem']}-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)]


def first_parts(files: Iterable[str]) -> list[str]:
    """Return the GGUF files among `files`, with only the first part of each split one."""
    ggufs = (file for file in files if file.lower().endswith(".gguf"))
    return list(dict.fromkeys(part_names(file)[0] for file in ggufs))


def gguf_models(files: Sequence[str]) -> list[str]:
    """Return the first part of each GGUF file that is not named like a companion of a model."""
    return first_parts(
        file
        for file in files
        if file.endswith(".gguf")
        and not any(word in PurePosixPath(file).name for word in _COMPANION_WORDS)
    )


def choose_projector(files: Sequence[str], model: str) -> str | None:
    return choose_companion(files, model, "mmproj")


def choose_companion(files: Sequence[str], model: str, word: str) -> str | None:
    """Choose a GGUF file with `word` in its path to go with `model`, as llama-server does.

    It is from the model's folder or the nearest one above, with the nearest bits per weight.
    """

    def bits(file: str) -> int:
        found = re.findall(r"(?<![^-._/])(?:I?Q|B?F|MXFP|TQ)(\d+)", file, re.IGNORECASE)
        return int(found[-1]) if found else 0

    folders = PurePosixPath(model).parents
    candidates = [
        file
        for file in files
        if file.endswith(".gguf") and word in file and PurePosixPath(file).parent in folders
    ]

    def distance(file: str) -> tuple[int, int]:
        return folders.index(PurePosixPath(file).parent), abs(bits(file) - bits(model))

    return min(candidates, key=distance, default=None)


def choose_sidecar(files: Sequence[str], model: str, kind: str) -> str | None:
    """Choose the projector (`mmproj`) or the draft head (`mtp`, ...) that goes with `model`."""
    if kind == "mmproj":
        return choose_projector(files, model)
    pattern = re.compile(rf"(^|[-._]){kind}[-._]", re.IGNORECASE)
    ggufs = (file for file in files if file.endswith(".gguf"))
    return next((file for file in ggufs if pattern.search(PurePosixPath(file).name)), None)


def choose_gguf(files: Sequence[str], quant: str) -> str | None:
    """Choose the model file that llama-server would take for `quant`, which may be empty."""
    models = gguf_models(files)
    quants = (quant,) if quant else PREFERRED_QUANTS
    for wanted in quants:
        # Without both delimiters, F16 would find BF16, and Q6_K would find Q6_K_L.
        pattern = re.compile(rf"(?<![^-./]){re.escape(wanted)}(?=[-.])", re.IGNORECASE)
        if found := next(filter(pattern.search, models), None):
            return found
    return models[0] if models and not quant else None
