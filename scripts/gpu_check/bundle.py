"""Pack the wheels and the source that `make gpu-check` needs on a machine with no network."""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import venv
import zipfile
from collections.abc import Iterable
from pathlib import Path

from gateway.engines.cache import say
from gateway.engines.sources import BINDINGS, BINDINGS_VERSION
from gateway.engines.toolchain import backend
from scripts import native

ROOT = native.ROOT
BUNDLES = ROOT / ".gpu-bundle"
THIS_PYTHON = "{}.{}".format(*sys.version_info)
BUILD_TOOLS = ("pip", "cmake", "ninja", "scikit-build-core", "editables", "nvidia-nvml-dev")
TEST_TOOLS = ("hypothesis", "pytest", "pytest-aiohttp", "pytest-timeout", "pytest-xdist")
_MOST_MIB = 58  # with the checkout, under 64
_GLIBC_MINORS = range(5, 32)  # pip takes only the manylinux tags that it is given

# What is left out of the source: these paths, hidden files, and other back ends.
_UNUSED = re.compile(
    r"docs|examples|tests|docker|vendor/llama\.cpp/"
    r"(benches|conversion|docs|examples|gguf-py|media|models|pocs|tests|tools/server/tests"
    r"|ui/(?!apps$|apps/chat$|apps/chat/(CMakeLists\.txt|ui\.\w+\.in)$).*)"
)
_UNUSED_PROGRAMS = ("cmake/data/bin/ctest", "cmake/data/bin/cpack")  # 21 MiB each
_BACKEND = re.compile(r"vendor/llama\.cpp/ggml/src/ggml-(\w+)")
_BACKENDS = ("cpu", "cuda", "hip", "vulkan")


def bundle_for(python: str) -> Path:
    return BUNDLES / f"python{python}-{platform.machine()}.tar.xz"


def source_in(folder: Path) -> Path:
    """Where `bindings_source` looks for it, when SLOTPOOL_CACHE is the folder."""
    return folder / "build" / f"source-{BINDINGS_VERSION}"


def copy_pruned(source: Path, target: Path, backends: Iterable[str]) -> None:
    def unused(path: Path) -> bool:
        name = path.relative_to(source).as_posix()
        if path.is_dir() and (backend := _BACKEND.fullmatch(name)):
            return backend[1] not in backends
        return path.name.startswith(".") or bool(_UNUSED.fullmatch(name))

    shutil.copytree(source, target, ignore=lambda at, all: [n for n in all if unused(Path(at, n))])


def requirements(source: Path) -> list[str]:
    """Of slotpool, of the bindings in `source`, and of the check."""
    ours, theirs = (tomllib.loads((at / "pyproject.toml").read_text()) for at in (ROOT, source))
    wanted = [*ours["project"]["dependencies"], *theirs["project"]["dependencies"]]
    wanted += [*ours["build-system"]["requires"], *BUILD_TOOLS, *TEST_TOOLS]
    return [line for line in wanted if not line.startswith(BINDINGS)]


def download(folder: Path, python: str) -> None:
    """Fill a folder with what a bundle holds."""
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(scratch, with_pip=True)
        own = f"{scratch}/bin/python"
        tree = subprocess.check_output(
            [own, "-m", "scripts.native", "source"], text=True, cwd=ROOT
        ).strip()
        source = Path(tree).parent.parent
        copy_pruned(source, source_in(folder), {*_BACKENDS, backend().name.lower()})
        tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
        pip = [own, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        pip += [f"--platform={tag}_{platform.machine()}" for tag in tags]
        pip += [f"--python-version={python}", f"--constraint={native.CONSTRAINTS}"]
        subprocess.run([*pip, f"--dest={folder}/wheels", *requirements(source)], check=True)


def pack(folder: Path, bundle: Path) -> None:
    """Wheels are inflated first: xz over them all does far better than zip on each."""
    for wheel in folder.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as deflated:
            members = [(member, deflated.read(member)) for member in deflated.infolist()]
        with zipfile.ZipFile(wheel, "w") as inflated:
            for member, data in members:
                if member.filename not in _UNUSED_PROGRAMS:
                    inflated.writestr(member, data, zipfile.ZIP_STORED)
    bundle.parent.mkdir(exist_ok=True)
    with tarfile.open(partial := bundle.with_suffix(".partial"), "w:xz") as archive:
        archive.add(folder, ".")
    partial.rename(bundle)


def unpack(bundle: Path, folder: Path) -> None:
    with tarfile.open(bundle) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)


def _python_version(text: str) -> str:
    if not (match := re.fullmatch(r"3\.(\d+)", text)) or int(match[1]) < 11:
        raise argparse.ArgumentTypeError(f"{text!r} is not a version such as 3.12, from 3.11 on")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-bundle ARGS=", description=__doc__)
    parser.add_argument(
        "--python", type=_python_version, default=THIS_PYTHON, help="the other machine's version"
    )
    python = parser.parse_args().python
    with tempfile.TemporaryDirectory() as folder:
        say(f"Downloading for Python {python}, and compressing: a few minutes.")
        try:
            download(Path(folder), python)
        except subprocess.CalledProcessError:
            sys.exit("The download failed, as said above.")
        shutil.rmtree(BUNDLES, ignore_errors=True)  # two would be too large
        pack(Path(folder), bundle := bundle_for(python))
    print(f"{bundle}: {(mib := bundle.stat().st_size / 2**20):.1f} MiB")
    if mib > _MOST_MIB:
        sys.exit(f"That is over {_MOST_MIB} MiB, so with the checkout it may pass 64.")


if __name__ == "__main__":
    main()
