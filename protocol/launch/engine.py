"""Finds the engine: the folder that holds a build of llama.cpp, the shim and the converter.

This module uses only the standard library, as the build imports it before anything is installed.
"""

import importlib.util
import os
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ENGINE_VARIABLE = "SLOTPOOL_ENGINE"
PACKAGED_FOLDER = "slotpool_engine"  # in site-packages
MANIFEST = "engine.toml"  # an add-on, such as the CUDA wheel, brings another *.toml
FORMAT = 1  # of the folder and the manifest


class EngineError(Exception):
    """A failure of llama.cpp, with a cause that the operator can mend."""


@dataclass(frozen=True)
class EngineFolder:
    """An engine whose files are all there."""

    path: Path
    commit: str  # of llama.cpp
    source: str  # differs between any two sources, so that they never share a saved KV state

    @property
    def is_portable(self) -> bool:
        """Whether it loads its back ends at run time, so that the CUDA wheel can add one."""
        return any(self.path.glob("libggml-cpu-*.so"))

    @property
    def converter(self) -> Path:
        """llama.cpp's script that turns a checkpoint into a GGUF file."""
        return self.path / "converter" / "convert_hf_to_gguf.py"


def find_engine() -> EngineFolder:
    """Return the engine that --engine selects, or else the installed one. Raise EngineError."""
    if selected := os.environ.get(ENGINE_VARIABLE):
        advice = "build it again with slotpool-engine, or leave out --engine"
        return open_engine(Path(selected).expanduser().absolute(), advice)
    advice = "install slotpool again, or build an engine with slotpool-engine and give --engine"
    package = importlib.util.find_spec(PACKAGED_FOLDER)
    if package is None or not package.submodule_search_locations:
        raise EngineError(f"this installation has no engine; {advice}")
    return open_engine(Path(next(iter(package.submodule_search_locations))), advice)


@cache
def engine_commit() -> str:
    """Return the commit of this process's llama.cpp, or "none" if it has no usable engine."""
    try:
        return find_engine().commit
    except EngineError:
        return "none"


def select_engine(folder: str) -> None:
    """Have this process and its children use the engine of --engine, if that is given."""
    if folder:
        os.environ[ENGINE_VARIABLE] = str(Path(folder).expanduser().absolute())
        find_engine()


def open_engine(folder: Path, advice: str) -> EngineFolder:
    """Check a folder against its manifests. Loading a cut or foreign library could crash."""

    def refuse(problem: str) -> EngineError:
        return EngineError(f"cannot use the engine {folder}: {problem}; {advice}")

    if not (folder / MANIFEST).is_file():
        raise refuse(f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder")
    try:
        manifests = {path.name: tomllib.loads(path.read_text()) for path in folder.glob("*.toml")}
        main = manifests[MANIFEST]
        if main["format"] != FORMAT:
            raise refuse(f"it has format {main['format']}, and this slotpool reads {FORMAT}")
        for name, manifest in manifests.items():
            if manifest["source"] != main["source"]:
                raise EngineError(
                    f"cannot use the engine {folder}: its add-on {name} is for another llama.cpp;"
                    f" upgrade or uninstall slotpool-{Path(name).stem}"
                )
            for file, size in manifest["sizes"].items():
                if not (folder / file).is_file():
                    raise refuse(f"{file} is missing")
                if (folder / file).stat().st_size != size:
                    raise refuse(f"{file} is incomplete, or from another build")
        return EngineFolder(folder, main["commit"], main["source"])
    except (OSError, ValueError, KeyError) as error:
        raise refuse(f"its manifest cannot be read ({error})") from None
