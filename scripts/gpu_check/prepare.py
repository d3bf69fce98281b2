"""The stages before slotpool can run. What they print is for the report; logs go to stderr."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path

from gateway.engines.build import JOBS, assemble_engine, compiler_version, native_recipe
from gateway.engines.cache import output_of
from gateway.engines.shim import compile_shim
from gateway.engines.sources import BINDINGS, BINDINGS_VERSION, pinned_source
from gateway.engines.toolchain import backend
from scripts import native
from scripts.gpu_check import bundle

_SURVEYS = (
    "nvidia-smi --query-gpu=name,memory.total,compute_cap,driver_version --format=csv",
    "rocm-smi --showproductname --showdriverversion",
    "vulkaninfo --summary",
)


def machine(tree: Path) -> None:
    gpu = backend()
    print(f"{BINDINGS} {BINDINGS_VERSION}")
    print(f"{platform.platform()}, {JOBS} CPUs, Python {platform.python_version()}")
    print(compiler_version().partition("\n")[0] or sys.exit("There is no C++ compiler."))
    print(f"Back end {gpu.name}, in {tree.name}: {shlex.join(native_recipe().flags)}")
    surveys = (output_of(*survey.split()) for survey in _SURVEYS)
    print(gpu.toolchain, next(filter(None, surveys), ""), *gpu.advice, sep="\n")


def card(tree: Path) -> None:
    machine(tree)
    if backend().name == "CPU":
        sys.exit("There is no GPU to build for. To rehearse without one, add --simulated.")


def fetch(folder: Path) -> None:
    for old in (folder / "wheels", bundle.source_in(folder)):
        shutil.rmtree(old, ignore_errors=True)
    if (wanted := bundle.bundle_for(bundle.THIS_PYTHON)).exists():
        bundle.unpack(wanted, folder)
        print(f"From {wanted.name}, {wanted.stat().st_size / 2**20:.1f} MiB")
    elif other := next(bundle.BUNDLES.glob("*.tar.xz"), None):
        sys.exit(
            f"The bundle is {other.name}, but this machine needs {wanted.name}. Make it with "
            f"`make gpu-bundle ARGS=--python={bundle.THIS_PYTHON}`, or remove {other} to download."
        )
    else:
        bundle.download(folder, bundle.THIS_PYTHON)


def install(folder: Path) -> None:
    """Install slotpool without an engine. `compile_all` makes one of llama-server's libraries."""
    os.environ["SLOTPOOL_BUILD"] = "none"
    venv.create(folder / "venv", clear=True, symlinks=True)  # some Pythons cannot install pip
    source, wheels = bundle.source_in(folder), folder / "wheels"
    pip = [folder / "venv/bin/python", next(wheels.glob("pip-*.whl")) / "pip", "--isolated"]
    offline = [*pip, "install", "--no-index", "--no-cache-dir", f"--find-links={wheels}"]
    _run(*offline, f"--constraint={native.CONSTRAINTS}", *bundle.requirements(source))
    _run(*offline, "--no-build-isolation", "--config-settings=wheel.cmake=false", source)
    _run(*offline, "--no-build-isolation", "--editable", bundle.ROOT)


def compile_all(folder: Path, tree: Path) -> None:
    """The tree is kept, so an interrupted build goes on from where it was."""
    os.environ["PATH"] = f"{folder}/venv/bin{os.pathsep}{os.environ['PATH']}"
    os.environ["GIT_CEILING_DIRECTORIES"] = str(folder)  # or llama.cpp takes our commit for its own
    # Toolkits that were made for PyTorch lack nvml.h. It comes last in the search, so theirs wins.
    for header in folder.glob("venv/lib/*/site-packages/nvidia/*/include/nvml.h"):
        os.environ["NVCC_APPEND_FLAGS"] = f"-Xcompiler=-idirafter,{header.parent}"
    source = bundle.source_in(folder) / "vendor/llama.cpp"
    pruned = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "APP")]
    options = [*native.PEER_OPTIONS, *pruned, *native_recipe().flags]
    _run("cmake", "-G", "Ninja", "-S", source, "-B", tree, *options)
    _run("cmake", "--build", tree, "--target", "llama-server", "-j", JOBS)
    os.environ["SLOTPOOL_CACHE"] = str(folder)
    os.environ["SLOTPOOL_ENGINE"] = str(tree / "engine")
    assemble_engine(pinned_source(), tree / "bin", compile_shim(source, tree), tree / "engine")
    _run(folder / "venv/bin/python", "-m", "worker.engine")


def _run(*command: object) -> None:
    if status := subprocess.call(list(map(str, command)), stdout=sys.stderr):
        sys.exit(f"{command[0]} ended with status {status}.")


_STAGES: dict[str, Callable[..., None]] = {
    "machine": machine,
    "card": card,
    "fetch": fetch,
    "install": install,
    "compile": compile_all,
}

if __name__ == "__main__":
    _STAGES[sys.argv[1]](*map(Path, sys.argv[2:]))
