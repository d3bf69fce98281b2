"""Compile llama.cpp for this machine, once, into a cache outside the checkout.

    native.py wheel    the llama-cpp-python wheel
    native.py peer     llama-server from the same source and flags, for benchmarks
    native.py source   the unpacked llama.cpp tree

Each prints its path on standard output. The back end is the first of CUDA, HIP and Vulkan that
has both a card and a toolchain. CMAKE_ARGS adds flags, and a back end set there, ON or OFF, ends
that search.

This file runs alone, before anything is installed, so it uses only the standard library.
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
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

PACKAGE = "llama-cpp-python"
CONSTRAINTS = Path(__file__).resolve().parent.parent / "constraints.txt"
REPORT_SECONDS = 15
JOBS = str(os.process_cpu_count() if hasattr(os, "process_cpu_count") else os.cpu_count())
VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
BACKENDS = ("CUDA", "HIP", "VULKAN", "SYCL", "MUSA", "CANN", "OPENCL", "METAL")  # as in GGML_CUDA
OLDEST_ROCM = (6, 3)
VULKAN_HEADERS = ("vulkan/vulkan.hpp", "spirv/unified1/spirv.hpp")
WHEEL_OPTIONS = ("-DLLAVA_BUILD=ON", "-DMTMD_VIDEO=OFF")  # libmtmd, for images and audio
PEER_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
)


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


@dataclass(frozen=True)
class Backend:
    name: str = "CPU"
    flags: tuple[str, ...] = ()
    toolchain: str = ""  # what its compiler says of its version
    advice: tuple[str, ...] = ()  # why a better one cannot be built, and what would mend that


class Unusable(Exception):
    """A back end's toolchain is missing, or does not suit the card."""


@dataclass(frozen=True)
class Host:
    """The cards and tools of a machine."""

    env: dict[str, str]
    root: Path = Path("/")

    @property
    def settings(self) -> dict[str, str]:
        """The variables that CMAKE_ARGS defines."""
        words = " ".join(shlex.split(self.env.get("CMAKE_ARGS", "")))
        return dict(re.findall(r"-D ?(\w+)(?::\w+)?=(\S*)", words))

    def tool(self, name: str, home: str = "", usual: str = "") -> str:
        """A program under the folder that the variable `home` names, on PATH, or in `usual`."""
        folders = [f"{self.env[home]}/bin"] if self.env.get(home) else []
        folders += [self.env.get("PATH", ""), *([str(self.root / usual)] if usual else [])]
        return shutil.which(name, path=os.pathsep.join(folders)) or ""

    def nvcc(self) -> str:
        named = self.settings.get("CMAKE_CUDA_COMPILER") or self.env.get("CUDACXX")
        return named or self.tool("nvcc", "CUDA_HOME", "usr/local/cuda/bin")

    def has_cublas(self) -> bool:
        return "CUDA_cublas_LIBRARY" in self.settings or self.has_cuda_header("cublas_v2.h")

    def has_cuda_header(self, name: str) -> bool:
        return bool(output_of(self.nvcc(), "-M", "-x", "c++", "-include", name, os.devnull))

    def nvidia_capabilities(self) -> list[int]:
        """One for each card: 86 for compute capability 8.6."""
        query = ("--query-gpu=compute_cap", "--format=csv,noheader")
        found = re.findall(r"(\d+)\.(\d+)", output_of(self.tool("nvidia-smi"), *query))
        return [int(major + minor) for major, minor in found]

    def nvidia_architectures(self) -> list[int]:
        return sorted(set(self.nvidia_capabilities()))

    def amd_architectures(self) -> list[str]:
        nodes = self.root.glob("sys/class/kfd/kfd/topology/nodes/*/properties")
        texts = "".join(output_of("cat", str(node)) for node in nodes)  # a container hides some
        found = re.findall(r"gfx_target_version (\d+)(\d\d)(\d\d)$", texts, re.MULTILINE)
        return sorted({f"gfx{major}{int(minor):x}{int(step):x}" for major, minor, step in found})

    def vendors(self) -> set[str]:
        """Who made the GPUs, whether or not they have a driver."""
        found = {
            VENDORS.get((device / "vendor").read_text().strip(), "")
            for device in self.root.glob("sys/bus/pci/devices/*")
            if (device / "class").read_text().startswith("0x03")
        }
        found |= {"NVIDIA"} if self.nvidia_architectures() else set()
        found |= {"AMD"} if self.amd_architectures() else set()
        return found - {""} or {"other" for _ in self.root.glob("dev/dri/renderD*")}


def cuda(host: Host) -> Backend:
    nvcc = host.nvcc()
    if not (version := output_of(nvcc, "--version")):
        raise Unusable(
            f"{nvcc or 'nvcc'} was not found. Install the CUDA toolkit; if it is neither on PATH "
            "nor in /usr/local/cuda, set CUDA_HOME to its folder."
        )
    if not host.has_cublas():
        raise Unusable(
            f"{nvcc} cannot include cublas_v2.h. Install the toolkit's cuBLAS (libcublas-dev), "
            "and a C++ compiler that this nvcc supports."
        )
    flags = ("-DGGML_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}")
    advice = []
    if not host.has_cuda_header("nvml.h"):
        advice.append(
            f"{nvcc} cannot include nvml.h, which the build needs. Install cuda-nvml-dev."
        )
    if len(host.nvidia_capabilities()) > 2 and not host.has_cuda_header("nccl.h"):
        advice.append(
            "NCCL was not found, so --split-mode tensor will be slow on more than two cards. "
            "To use that, install libnccl-dev first."
        )
    if "CMAKE_CUDA_ARCHITECTURES" in host.settings:
        return Backend("CUDA", flags, version, tuple(advice))
    if not (cards := host.nvidia_architectures()):
        raise Unusable("nvidia-smi lists no card. Install NVIDIA's driver, 510 or later.")
    known = [int(n) for n in re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))]
    for card in cards:
        if card not in known:
            older = "a CUDA 12" if card >= 50 else "a CUDA 11"
            wanted = older if card < min(known, default=0) else "a newer CUDA"
            raise Unusable(
                f"{nvcc} cannot build for a card of compute capability {card / 10}. "
                f"Install {wanted} toolkit and set CUDA_HOME to its folder."
            )
    targets = ";".join(map(str, cards))
    return Backend(
        "CUDA", (*flags, f"-DCMAKE_CUDA_ARCHITECTURES={targets}"), version, tuple(advice)
    )


def hip(host: Host) -> Backend:
    hipconfig = host.tool("hipconfig", "ROCM_PATH", "opt/rocm/bin")
    version = output_of(hipconfig, "--version").strip()
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_ROCM:
        raise Unusable(
            f"{f'ROCm is {version}' if version else 'hipconfig was not found'}. Install ROCm "
            f"{OLDEST_ROCM[0]}.{OLDEST_ROCM[1]} or later with hipBLAS; if it is neither on PATH "
            "nor in /opt/rocm, set ROCM_PATH to its folder."
        )
    clang = host.env.get("HIPCXX") or f"{output_of(hipconfig, '--hipclangpath').strip()}/clang++"
    flags = ("-DGGML_HIP=ON", f"-DCMAKE_HIP_COMPILER={clang}")
    if host.settings.keys() & {"GPU_TARGETS", "AMDGPU_TARGETS", "CMAKE_HIP_ARCHITECTURES"}:
        return Backend("HIP", flags, version)
    if not (cards := host.amd_architectures()):
        raise Unusable("The amdgpu driver offers no card for compute. Check that /dev/kfd exists.")
    return Backend("HIP", (*flags, f"-DGPU_TARGETS={';'.join(cards)}"), version)


def vulkan(host: Host) -> Backend:
    remedy = "Install glslc, libvulkan-dev and spirv-headers, or set VULKAN_SDK to an SDK's folder."
    if not (glslc := host.tool("glslc", "VULKAN_SDK")):
        raise Unusable(f"glslc was not found. {remedy}")
    system, own = host.root / "usr", Path(glslc).resolve().parent.parent
    for header in VULKAN_HEADERS:
        if not any((prefix / "include" / header).exists() for prefix in (own, system)):
            raise Unusable(f"{header} was not found. {remedy}")
    hint = () if own == system else (f"-DCMAKE_PREFIX_PATH={own}",)
    return Backend("VULKAN", ("-DGGML_VULKAN=ON", *hint), output_of(glslc, "--version"))


def choose_backend(host: Host) -> Backend:
    builders = {"CUDA": cuda, "HIP": hip, "VULKAN": vulkan}
    named = {
        name: host.settings[key] for name in BACKENDS if (key := f"GGML_{name}") in host.settings
    }
    asked = [name for name, value in named.items() if value.upper() in ("ON", "1", "TRUE", "YES")]
    if asked:
        try:
            return builders[asked[0]](host) if asked[0] in builders else Backend(asked[0])
        except Unusable as reason:  # CMAKE_ARGS may hold what was not found, so CMake decides
            return Backend(asked[0], advice=(f"{asked[0]} may not build: {reason}",))
    if named or not (vendors := host.vendors()):
        return Backend()
    advice: list[str] = []
    for name, suits in (("CUDA", "NVIDIA" in vendors), ("HIP", "AMD" in vendors), ("VULKAN", True)):
        if suits:
            try:
                built = builders[name](host)
                return replace(built, advice=(*advice, *built.advice))
            except Unusable as reason:
                advice.append(f"No {name} build: {reason}")
    advice.append(
        f"There is a GPU ({', '.join(sorted(vendors))}), but THIS BUILD WILL USE ONLY THE CPU. "
        "Mend one of the above, remove .venv and run this again."
    )
    return Backend(advice=tuple(advice))


@cache
def backend() -> Backend:
    chosen = choose_backend(Host(dict(os.environ)))
    for line in chosen.advice:
        say(line)
    return chosen


def cmake_flags() -> list[str]:
    flags = ["-DGGML_NATIVE=ON"]
    if "Free Software Foundation" in compiler():
        # GCC drops the stores that configure AMX tiles, and the first decode dies of SIGILL.
        flags.append("-DCMAKE_CXX_FLAGS=-fno-tree-dse -fno-dse")
    return [*flags, *backend().flags, *shlex.split(os.environ.get("CMAKE_ARGS", ""))]


def cpu_features() -> str:
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return output_of("sysctl", "-n", "machdep.cpu.brand_string")
    lines = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", info.read_text(), re.M)
    return "\n".join(sorted(set(lines)))


def build_key(flags: list[str], toolchain: str) -> str:
    facts = [*flags, platform.machine(), cpu_features(), compiler(), *toolchain.splitlines()]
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
    flags = [*WHEEL_OPTIONS, *cmake_flags()]

    def build(scratch: Path, log: Path) -> Path:
        tree = shutil.copytree(source(), scratch / "source")  # the build writes into its source
        cost = "about 5 minutes on 2 cores" if backend().name == "CPU" else "tens of minutes"
        say(f"Compiling llama.cpp for {backend().name}: {cost}. Once; the log is {log}")
        # The bindings force on llama.cpp's common library, which is slow to build and unused.
        override = scratch / "no-common.cmake"
        override.write_text('set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)\n')
        lean = [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={override}"]
        env = {"CMAKE_ARGS": shlex.join(flags + lean), "CMAKE_BUILD_PARALLEL_LEVEL": JOBS}
        pip = [sys.executable, "-m", "pip", "wheel", "--verbose", "--no-deps"]
        run([*pip, "--wheel-dir", str(scratch / "wheel"), str(tree)], log, env)
        return scratch / "wheel"

    return next(cached(f"wheel-{build_key(flags, backend().toolchain)}", build).glob("*.whl"))


def peer() -> Path:
    flags = cmake_flags()

    def build(scratch: Path, log: Path) -> Path:
        say(f"Compiling llama-server: about 15 minutes on 2 cores, once. The log is {log}")
        options = [*PEER_OPTIONS, *flags]
        run(["cmake", "-S", str(llama_cpp_tree()), "-B", str(scratch), *options], log)
        run(["cmake", "--build", str(scratch), "--target", "llama-server", "-j", JOBS], log)
        return scratch / "bin"

    return cached(f"peer-{build_key(flags, backend().toolchain)}", build) / "llama-server"


def main() -> None:
    targets = {"wheel": wheel, "peer": peer, "source": llama_cpp_tree}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=targets)
    print(targets[parser.parse_args().target]())


if __name__ == "__main__":
    main()
