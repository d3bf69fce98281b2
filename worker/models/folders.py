"""Finds the models under --models-dir, as laid out by hand, by LM Studio or by `hf download`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from worker.models import downloads
from worker.models.companions import companion_kind
from worker.models.errors import ModelError, summarize_error
from worker.models.header import read_header
from worker.models.names import choose_sidecar, first_parts

_MAX_DEPTH = 4  # folders down, as in publisher/repository/quant
_ENDING = re.compile(r"(-00001-of-\d{5})?\.gguf$", re.IGNORECASE)
# The words in which the file names of one model differ: the kind of file and the quant.
_VARIANT = re.compile(r"(?<![^-._])(mmproj|mtp|ud|(i?q|b?f|mxfp|tq)\d\w*)(?![^-._])")


@dataclass(frozen=True, slots=True)
class FoundModel:
    """A GGUF file or a checkpoint's folder, with the companions that were found for it."""

    path: Path
    projector: Path | None = None
    draft: Path | None = None
    alias: str = ""  # a shorter name, if no other model has it


@dataclass(slots=True)
class Scan:
    """The models that a folder holds, and the files that were skipped."""

    models: dict[str, FoundModel] = field(default_factory=dict)  # by name
    passed_over: list[str] = field(default_factory=list)  # for the log, each with its reason


def scan_folder(root: Path) -> Scan:
    """Find the models under `root`. Raise OSError if `root` itself cannot be read."""
    scanner = _Scanner(root)
    scanner.scan(root, ())
    for download in downloads.list_downloads(root):
        model = FoundModel(download.path, download.sidecar("mmproj"), download.sidecar("mtp"))
        scanner.add(download.name, model)
    return scanner.finish()


class _Scanner:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._scan = Scan()
        self._companions: dict[Path, str] = {}  # The kind of each.

    def scan(self, folder: Path, parents: tuple[Path, ...], *, in_checkpoint: bool = False) -> None:
        """Add the models in and below a folder. `parents` has the real paths that lead to it."""
        entries = list(self._list_entries(folder))
        names = [entry.name for entry in entries if not entry.is_dir()]
        models = self._find_models(folder, names)
        is_checkpoint = bool(parents) and any(name.endswith(".safetensors") for name in names)
        if is_checkpoint and not (models or in_checkpoint):
            self.add(self._name_of(folder), FoundModel(folder))
        elif is_checkpoint and models:
            self._skip(folder / "*.safetensors", "the GGUF files beside them are served")
        if parents and models:
            self._add_folder(folder, models)

        parents = (*parents, folder.resolve())
        for entry in filter(Path.is_dir, entries):
            if folder == self._root and entry.name.startswith("models--"):
                continue  # This is the layout of the hub's cache, which `scan_folder` reads.
            if entry.resolve() in parents:
                self._skip(entry, "it links to a folder above it")
            elif len(parents) > _MAX_DEPTH:
                self._skip(entry, f"it lies more than {_MAX_DEPTH} folders down")
            else:
                try:
                    self.scan(entry, parents, in_checkpoint=in_checkpoint or is_checkpoint)
                except OSError as error:
                    self._skip(entry, summarize_error(error))
        if folder == self._root:  # Its files come last, so that a folder wins a name.
            for path in models:
                name = self._name_of(path)
                self.add(path.name if name in self._scan.models else name, FoundModel(path))

    def add(self, name: str, model: FoundModel) -> None:
        if name in self._scan.models:
            self._skip(model.path, f"{self._scan.models[name].path} has the name {name}")
        else:
            self._scan.models[name] = model

    def finish(self) -> Scan:
        """Report the companions that no model uses, and sort the models by name."""
        used = {
            path for each in self._scan.models.values() for path in (each.projector, each.draft)
        }
        for path, kind in self._companions.items():
            if path not in used:
                advice = "name it in a preset, or put it in a folder with its model"
                self._skip(path, f"it is {kind}, and no model uses it; {advice}")
        self._scan.models = dict(sorted(self._scan.models.items()))
        return self._scan

    def _list_entries(self, folder: Path) -> Iterator[Path]:
        """List a folder without hidden files, which rsync is writing or macOS and `hf` leave."""
        for entry in sorted(folder.iterdir()):
            if not entry.name.isprintable():
                self._skip(entry, "its name has characters that cannot be typed")
            elif not entry.name.startswith("."):
                yield entry

    def _find_models(self, folder: Path, names: list[str]) -> list[Path]:
        """Return the GGUF models among a folder's files, and record the companions."""
        models = []
        for path in (folder / name for name in first_parts(names)):
            if kind := companion_kind(path):
                self._companions[path] = kind
            else:
                models.append(path)
        return models

    def _add_folder(self, folder: Path, models: list[Path]) -> None:
        """Add a folder's models. As in llama-server, a top-level folder names one of them."""
        quants = _quants_of_largest(models)
        main = min(quants, key=lambda path: "-00001-of-" not in path.name)
        for path in models:
            is_main_model = path in quants
            projector = self._find_companion(path, "mmproj", is_main_model)
            draft = self._find_companion(path, "mtp", is_main_model)
            if path == main and folder.parent == self._root:
                name, alias = folder.name, self._name_of(path)
            else:
                name = self._name_of(path)
                alias = self._name_of(folder) if len(models) == 1 else ""
            self.add(name, FoundModel(path, projector, draft, alias))

    def _find_companion(self, model: Path, kind: str, is_main_model: bool) -> Path | None:
        """Find a companion that is named after the model. A main model may take any other."""
        folders = {model.parent, model.parent.parent} - {self._root}
        near = [path for path in self._companions if path.parent in folders]
        named = [path for path in near if _base_name(path) == _base_name(model)]
        for candidates in (named, near if is_main_model else []):
            files = [path.relative_to(self._root).as_posix() for path in candidates]
            if file := choose_sidecar(files, model.relative_to(self._root).as_posix(), kind):
                return self._root / file
        return None

    def _name_of(self, path: Path) -> str:
        return _ENDING.sub("", path.relative_to(self._root).as_posix())

    def _skip(self, path: Path, why: str) -> None:
        self._scan.passed_over.append(f"{path} is passed over: {why}")


def _quants_of_largest(models: list[Path]) -> list[Path]:
    """Return the files of the folder's largest model, and not those of a small draft model."""
    if len(models) == 1:
        return models
    sizes = {path: _estimate_parameters(path) for path in models}
    return [path for path in models if sizes[path] == max(sizes.values())]


def _estimate_parameters(path: Path) -> int:
    """Return a measure of a model's size that is the same for all of its quants."""
    try:
        header = read_header(path)
    except ModelError:
        return 0
    return header.n_layer * header.n_embd**2


def _base_name(path: Path) -> str:
    words = _VARIANT.sub("", _ENDING.sub("", path.name.lower()))
    return re.sub(r"[-._]+", "-", words).strip("-")
