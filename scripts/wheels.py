"""Builds the wheels that install with no compiler, into dist. `make wheel` runs this.

They are slotpool with an engine for any CPU, and the bindings without their own llama.cpp.
--cuda adds slotpool-cuda, which holds the CUDA back end and requires NVIDIA's packages.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import replace
from pathlib import Path

from gateway.engines.build import build_engine, build_libraries, portable_recipe, write_manifest
from gateway.engines.cache import BuildError, output_of
from gateway.engines.sources import pinned_source
from gateway.engines.toolchain import Host
from protocol.launch.engine import PACKAGED_FOLDER
from scripts import native
from scripts.gpu_check.cublas import borrowed_cublas

_ARCHITECTURES = "75;80;86;89;90;120"  # from the T4 to Blackwell
# Where NVIDIA's packages put their libraries: from CUDA 13 on in one folder, and before in two.
_NVIDIA_FOLDERS = ("cu{major}", "cublas", "cuda_runtime")


def build_slotpool_wheel(folder: Path) -> Path:
    build_engine(pinned_source(), portable_recipe())  # here, because pip would hide the progress
    _pip("wheel", "--no-deps", f"--wheel-dir={folder}", str(native.ROOT))
    return next(folder.glob("slotpool-*.whl"))


def build_cuda_wheel(slotpool_wheel: Path, architectures: str) -> None:
    """Write slotpool-cuda beside slotpool's wheel. It installs into the same engine's folder."""
    host = Host(dict(os.environ))
    nvcc_version = output_of(host.nvcc(), "--version")
    if not (release := re.search(r"release (\d+)\.(\d+)", nvcc_version)):
        raise BuildError("nvcc was not found; install the CUDA toolkit, or set CUDA_HOME")
    major = int(release[1])
    requirements = _nvidia_requirements(major, int(release[2]))
    if not host.has_cublas():
        _pip("install", *requirements, "nvidia-nvml-dev")  # such a toolkit lacks nvml.h too
    folders = [f"$ORIGIN/../nvidia/{name.format(major=major)}/lib" for name in _NVIDIA_FOLDERS]
    recipe = portable_recipe()
    flags = (
        "-DGGML_CUDA=ON",
        "-DGGML_CUDA_NCCL=OFF",
        f"-DCMAKE_CUDA_COMPILER={host.nvcc()}",
        f"-DCMAKE_CUDA_ARCHITECTURES={architectures}",
        f"-DCMAKE_INSTALL_RPATH={';'.join(['$ORIGIN', *folders])}",
        *borrowed_cublas(host, [sysconfig.get_path("purelib")]),
        *recipe.flags,
    )
    description = "for CUDA: about an hour for each architecture on 2 cores"
    recipe = replace(recipe, flags=flags, description=description, machine=nvcc_version)
    libraries = build_libraries(pinned_source(), recipe, ("ggml-cuda",))
    _pack_cuda_wheel(libraries / "libggml-cuda.so", slotpool_wheel, requirements)


def _nvidia_requirements(major: int, minor: int) -> list[str]:
    suffix = "" if major >= 13 else f"-cu{major}"
    versions = f">={major}.{minor},<{major + 1}"
    return [f"nvidia-{name}{suffix}{versions}" for name in ("cublas", "cuda-runtime")]


def _pack_cuda_wheel(library: Path, slotpool_wheel: Path, requirements: list[str]) -> None:
    _, version, tag = slotpool_wheel.stem.split("-", 2)
    metadata = [
        "Metadata-Version: 2.1",
        "Name: slotpool-cuda",
        f"Version: {version}",
        "Summary: The CUDA back end of slotpool's engine, which holds its licence",
        *(f"Requires-Dist: {each}" for each in (f"slotpool=={version}", *requirements)),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        engine = Path(scratch, PACKAGED_FOLDER)
        engine.mkdir()
        shutil.copy(library, engine)
        write_manifest(engine / "cuda.toml", pinned_source(), [library])
        info = Path(scratch, f"slotpool_cuda-{version}.dist-info")
        info.mkdir()
        (info / "METADATA").write_text("\n".join(metadata) + "\n")
        (info / "WHEEL").write_text(f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
        pack = [sys.executable, "-m", "wheel", "pack", f"--dest-dir={slotpool_wheel.parent}"]
        subprocess.run([*pack, scratch], check=True, stdout=subprocess.DEVNULL)


def _pip(command: str, *arguments: str) -> None:
    environment = os.environ | {"SLOTPOOL_BUILD": "portable"}
    pip = [sys.executable, "-m", "pip", command, "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*pip, *arguments], env=environment):
        raise BuildError(f"pip {command} failed, as it says above")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make wheel ARGS=", description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="also build slotpool-cuda")
    parser.add_argument("--architectures", default=_ARCHITECTURES, help="default: %(default)s")
    options = parser.parse_args()
    dist = native.ROOT / "dist"
    with tempfile.TemporaryDirectory() as scratch:
        try:
            shutil.copy(native.bindings(), scratch)
            wheel = build_slotpool_wheel(Path(scratch))
            if options.cuda:
                build_cuda_wheel(wheel, options.architectures.replace(",", ";"))
        except BuildError as error:
            sys.exit(f"make wheel: {error}")
        dist.mkdir(exist_ok=True)
        for outdated in dist.glob("*.whl"):
            outdated.unlink()
        for built in sorted(Path(scratch).iterdir()):
            print(shutil.move(built, dist))


if __name__ == "__main__":
    main()
