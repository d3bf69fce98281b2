"""What names mean: the value of `-hf`, the parts of a split file, a quant in a file's name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from worker.models.errors import ModelError

PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
# GGUF files that accompany a model: projectors, importance matrices and draft heads. Case
# counts: a whole model that includes a draft head has MTP in its name.
COMPANIONS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")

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
    repo: str
    quant: str = ""
    file: str = ""
    revision: str = "main"

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def parse_spec(text: str, file: str = "") -> RepoSpec:
    """Read `owner/name[:quant]`, or the address of a repository or file as a browser shows it."""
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
    """Every part of the split file that `name` belongs to; just `name` if it is not split."""
    match = _PART.fullmatch(name)
    if not match or not (count := int(match["count"])):
        return [name]
    return [f"{match['stem']}-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)]


def gguf_models(files: Sequence[str]) -> list[str]:
    """The GGUF models among `files`, each by its first part."""
    models = (
        part_names(file)[0]
        for file in files
        if file.endswith(".gguf")
        and not any(word in PurePosixPath(file).name for word in COMPANIONS)
    )
    return list(dict.fromkeys(models))


def choose_projector(files: Sequence[str], model: str) -> str | None:
    return choose_companion(files, model, "mmproj")


def choose_companion(files: Sequence[str], model: str, word: str) -> str | None:
    """As in llama-server: from the model's folder or the nearest above, with the nearest bits."""

    def bits(file: str) -> int:
        found = re.findall(r"(?<![^-._/])(?:I?Q|B?F|MXFP|TQ)(\d+)", file, re.IGNORECASE)
        return int(found[-1]) if found else 0

    folders = PurePosixPath(model).parents
    near = [
        (folders.index(PurePosixPath(file).parent), abs(bits(file) - bits(model)), place, file)
        for place, file in enumerate(files)
        if file.endswith(".gguf") and word in file and PurePosixPath(file).parent in folders
    ]
    return min(near)[-1] if near else None


def choose_gguf(files: Sequence[str], quant: str) -> str | None:
    """The file that llama-server would take for `quant`, or by default if that is empty."""
    models = gguf_models(files)
    for wanted in [quant] if quant else PREFERRED_QUANTS:
        # Delimited on both sides, or F16 would find BF16, and Q6_K would find Q6_K_L.
        pattern = re.compile(rf"(?<![^-./]){re.escape(wanted)}(?=[-.])", re.IGNORECASE)
        if found := next(filter(pattern.search, models), None):
            return found
    return models[0] if models and not quant else None
