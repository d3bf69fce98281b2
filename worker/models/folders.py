"""The models under --models-dir, as people, LM Studio and `hf download` leave them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from worker.models import downloads
from worker.models.errors import ModelError, reason
from worker.models.header import read_header
from worker.models.kinds import companion_kind, first_parts

_DEEPEST = 4  # folders down, as in publisher/repository/quant
_ENDING = re.compile(r"(-00001-of-\d{5})?\.gguf$", re.IGNORECASE)
# What tells the files of one model apart: their kind and their quant.
_VARIANT = re.compile(r"(?<![^-._])(mmproj|mtp|ud|(i?q|b?f|mxfp|tq)\d\w*)(?![^-._])")


@dataclass(frozen=True, slots=True)
class FoundModel:
    path: Path
    projector: Path | None = None
    draft: Path | None = None
    alias: str = ""  # a shorter name, if no other model has it


@dataclass(slots=True)
class Scan:
    models: dict[str, FoundModel] = field(default_factory=dict)  # by name
    passed_over: list[str] = field(default_factory=list)  # for the log, each with its reason


def scan_folder(root: Path) -> Scan:
    """Raises OSError if the folder itself cannot be read."""
    scanner = _Scanner(root)
    scanner.visit(root, ())
    for download in downloads.listed(root):
        model = FoundModel(download.path, download.sidecar("mmproj"), download.sidecar("mtp"))
        scanner.add(download.name, model)
    return scanner.finish()


class _Scanner:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._scan = Scan()
        self._companions: dict[Path, str] = {}  # with their kinds

    def visit(self, folder: Path, above: tuple[Path, ...], *, in_checkpoint: bool = False) -> None:
        """`above` has the real paths of the folders that lead to it."""
        entries = list(self._entries(folder))
        names = [entry.name for entry in entries if not entry.is_dir()]
        models = self._models_among(folder, names)
        is_checkpoint = bool(above) and any(name.endswith(".safetensors") for name in names)
        if is_checkpoint and not (models or in_checkpoint):
            self.add(self._name_of(folder), FoundModel(folder))
        elif is_checkpoint and models:
            self._pass_over(folder / "*.safetensors", "the GGUF files beside them are served")
        if above and models:
            self._add_folder(folder, models)

        above = (*above, folder.resolve())
        for entry in filter(Path.is_dir, entries):
            if folder == self._root and entry.name.startswith("models--"):
                continue  # the layout of the hub's cache, which `scan_folder` reads
            if entry.resolve() in above:
                self._pass_over(entry, "it links to a folder above it")
            elif len(above) > _DEEPEST:
                self._pass_over(entry, f"it lies more than {_DEEPEST} folders down")
            else:
                try:
                    self.visit(entry, above, in_checkpoint=in_checkpoint or is_checkpoint)
                except OSError as error:
                    self._pass_over(entry, reason(error))
        if folder == self._root:  # last, as a folder of the same name keeps that name
            for path in models:
                name = self._name_of(path)
                self.add(path.name if name in self._scan.models else name, FoundModel(path))

    def add(self, name: str, model: FoundModel) -> None:
        if name in self._scan.models:
            self._pass_over(model.path, f"{self._scan.models[name].path} has the name {name}")
        else:
            self._scan.models[name] = model

    def finish(self) -> Scan:
        used = {
            path for each in self._scan.models.values() for path in (each.projector, each.draft)
        }
        for path, kind in self._companions.items():
            if path not in used:
                advice = "name it in a preset, or put it in a folder with its model"
                self._pass_over(path, f"it is {kind}, and no model uses it; {advice}")
        self._scan.models = dict(sorted(self._scan.models.items()))
        return self._scan

    def _entries(self, folder: Path) -> Iterator[Path]:
        """Hidden files are those that rsync is still writing, or that macOS and `hf` leave."""
        for entry in sorted(folder.iterdir()):
            if not entry.name.isprintable():
                self._pass_over(entry, "its name has characters that cannot be typed")
            elif not entry.name.startswith("."):
                yield entry

    def _models_among(self, folder: Path, names: list[str]) -> list[Path]:
        models = []
        for path in (folder / name for name in first_parts(names)):
            if kind := companion_kind(path):
                self._companions[path] = kind
            else:
                models.append(path)
        return models

    def _add_folder(self, folder: Path, models: list[Path]) -> None:
        """As in llama-server, a folder just below the top gives its name to one of its models."""
        quants = _quants_of_largest(models)
        main = min(quants, key=lambda path: "-00001-of-" not in path.name)
        for path in models:
            is_main_model = path in quants
            projector = self._companion(path, "mmproj", is_main_model)
            draft = self._companion(path, "mtp", is_main_model)
            if path == main and folder.parent == self._root:
                name, alias = folder.name, self._name_of(path)
            else:
                name = self._name_of(path)
                alias = self._name_of(folder) if len(models) == 1 else ""
            self.add(name, FoundModel(path, projector, draft, alias))

    def _companion(self, model: Path, kind: str, is_main_model: bool) -> Path | None:
        """Take one that is named after the model. The main model may take any other."""
        folders = {model.parent, model.parent.parent} - {self._root}
        near = [path for path in self._companions if path.parent in folders]
        named = [path for path in near if _base_name(path) == _base_name(model)]
        for candidates in (named, near if is_main_model else []):
            files = [path.relative_to(self._root).as_posix() for path in candidates]
            own = model.relative_to(self._root).as_posix()
            if file := downloads.sidecar_of(files, own, kind):
                return self._root / file
        return None

    def _name_of(self, path: Path) -> str:
        return _ENDING.sub("", path.relative_to(self._root).as_posix())

    def _pass_over(self, path: Path, why: str) -> None:
        self._scan.passed_over.append(f"{path} is passed over: {why}")


def _quants_of_largest(models: list[Path]) -> list[Path]:
    """Return the files of the folder's largest model, and not those of a small draft model."""
    if len(models) == 1:
        return models
    shapes = {path: _shape_of(path) for path in models}
    return [path for path in models if shapes[path] == max(shapes.values())]


def _shape_of(path: Path) -> int:
    try:
        header = read_header(path)
    except ModelError:
        return 0
    return header.n_layer * header.n_embd**2


def _base_name(path: Path) -> str:
    words = _VARIANT.sub("", _ENDING.sub("", path.name.lower()))
    return re.sub(r"[-._]+", "-", words).strip("-")
