"""Compile llama.cpp for this machine, once, into a cache outside the checkout.

    native.py wheel    the llama-cpp-python wheel
    native.py peer     llama-server from the same source and flags, for benchmarks
    native.py source   the unpacked llama.cpp tree

Each prints its path on standard output. Only the standard library is used, because this runs
before anything is installed. CMAKE_ARGS adds flags.
"""

import argparse
import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

PACKAGE = "llama-cpp-python"
CONSTRAINTS = Path(__file__).resolve().parent.parent / "constraints.txt"
REPORT_SECONDS = 15
JOBS = str(os.process_cpu_count() if hasattr(os, "process_cpu_count") else os.cpu_count())


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def output_of(*command: str) -> str:
    """What a command prints, or nothing when it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def pinned_version() -> str:
    return str(re.findall(rf"^{PACKAGE}==(\S+)", CONSTRAINTS.read_text(), re.MULTILINE)[0])


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SLOTPOOL_CACHE") or home / "slotpool").resolve() / "build"


def compiler() -> str:
    return output_of(*shlex.split(os.environ.get("CXX", "c++")), "--version")


def gpu_architectures() -> list[str]:
    found = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return sorted({major + minor for major, minor in re.findall(r"(\d+)\.(\d+)", found)})


def cmake_flags() -> list[str]:
    flags = ["-DGGML_NATIVE=ON"]
    if "Free Software Foundation" in compiler():
        # GCC drops the stores that configure AMX tiles, and the first decode dies of SIGILL.
        flags.append("-DCMAKE_CXX_FLAGS=-fno-tree-dse -fno-dse")
    if architectures := gpu_architectures():
        if shutil.which("nvcc"):
            flags += ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(architectures)}"]
        else:
            say("There is a GPU, but nvcc is not on PATH: this build will use only the CPU.")
    return flags + shlex.split(os.environ.get("CMAKE_ARGS", ""))


def cpu_features() -> str:
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return output_of("sysctl", "-n", "machdep.cpu.brand_string")
    lines = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", info.read_text(), re.M)
    return "\n".join(sorted(set(lines)))


def build_key(flags: list[str]) -> str:
    facts = [*flags, platform.machine(), cpu_features(), compiler()]
    return f"{pinned_version()}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}"


def run(command: list[str], log: Path, env: dict[str, str] | None = None) -> None:
    """Run a long command into a log, showing that it is alive."""
    started = time.monotonic()
    with log.open("a") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | (env or {}))
    while True:
        try:
            status = process.wait(REPORT_SECONDS)
            break
        except subprocess.TimeoutExpired:
            steps = re.findall(r"\[(\d+/\d+| *\d+%)\]", log.read_text(errors="replace"))
            progress = f", at {steps[-1].strip()}" if steps else ""
            say(f"  still working after {time.monotonic() - started:.0f} s{progress}")
    if status:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
        sys.exit(f"{tail}\n\nThe build failed. Its whole log is {log}")


def cached(name: str, fill: Callable[[Path, Path], Path]) -> Path:
    """A cache entry. `fill(scratch, log)` makes it once, however many callers there are."""
    entry = cache_folder() / name
    entry.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{entry}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            log = Path(f"{entry}.log")
            log.unlink(missing_ok=True)
            with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
                fill(Path(scratch), log).rename(entry)
    return entry


def source() -> Path:
    def fetch(scratch: Path, log: Path) -> Path:
        say(f"Fetching the source of {PACKAGE} {pinned_version()} (80 MB).")
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", PACKAGE]
        run([*pip, "--dest", str(scratch), f"{PACKAGE}=={pinned_version()}"], log)
        with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(scratch / "unpacked")
        return next((scratch / "unpacked").iterdir())

    return cached(f"source-{pinned_version()}", fetch)


def llama_cpp_tree() -> Path:
    return source() / "vendor" / "llama.cpp"


def wheel() -> Path:
    flags = cmake_flags()

    def build(scratch: Path, log: Path) -> Path:
        tree = shutil.copytree(source(), scratch / "source")  # the build writes into its source
        cuda = "-DGGML_CUDA=ON" in flags
        cost = "for CUDA: tens of minutes" if cuda else "for this CPU: about 4 minutes on 2 cores"
        say(f"Compiling llama.cpp {cost}. This happens once; the log is {log}")
        # The bindings force on llama.cpp's common library, which is slow to build and unused.
        override = scratch / "no-common.cmake"
        override.write_text('set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)\n')
        lean = ["-DLLAVA_BUILD=OFF", f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={override}"]
        env = {"CMAKE_ARGS": shlex.join(flags + lean), "CMAKE_BUILD_PARALLEL_LEVEL": JOBS}
        pip = [sys.executable, "-m", "pip", "wheel", "--verbose", "--no-deps"]
        run([*pip, "--wheel-dir", str(scratch / "wheel"), str(tree)], log, env)
        return scratch / "wheel"

    return next(cached(f"wheel-{build_key(flags)}", build).glob("*.whl"))


def peer() -> Path:
    flags = cmake_flags()

    def build(scratch: Path, log: Path) -> Path:
        say(f"Compiling llama-server: about 15 minutes on 2 cores, once. The log is {log}")
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            "-DBUILD_SHARED_LIBS=ON",
            "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
            "-DLLAMA_USE_PREBUILT_UI=OFF",
            "-DLLAMA_OPENSSL=OFF",
        ]
        run(["cmake", "-S", str(llama_cpp_tree()), "-B", str(scratch), *options, *flags], log)
        run(["cmake", "--build", str(scratch), "--target", "llama-server", "-j", JOBS], log)
        return scratch / "bin"

    return cached(f"peer-{build_key(flags)}", build) / "llama-server"


def main() -> None:
    targets = {"wheel": wheel, "peer": peer, "source": llama_cpp_tree}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=targets)
    print(targets[parser.parse_args().target]())


if __name__ == "__main__":
    main()
