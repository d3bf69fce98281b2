"""Looks at this machine's GPUs and compilers, and chooses the llama.cpp back end to build.

It is the first of CUDA, HIP and Vulkan that has both a card and a toolchain. CMAKE_ARGS adds
flags, and a back end that is set there, ON or OFF, ends that search.
"""

import os
import re
import shlex
import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from gateway.engines.cache import output_of, say

VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
BACKENDS = ("CUDA", "HIP", "VULKAN", "SYCL", "MUSA", "CANN", "OPENCL", "METAL")  # as in GGML_CUDA
OLDEST_ROCM = (6, 3)
VULKAN_HEADERS = ("vulkan/vulkan.hpp", "spirv/unified1/spirv.hpp")


@dataclass(frozen=True)
class Backend:
    """A back end to build, with its CMake flags."""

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
        """Find a program under the folder in the variable `home`, on PATH, or in `usual`."""
        folders = [f"{self.env[home]}/bin"] if self.env.get(home) else []
        folders.append(self.env.get("PATH", ""))
        if usual:
            folders.append(str(self.root / usual))
        return shutil.which(name, path=os.pathsep.join(folders)) or ""

    def nvcc(self) -> str:
        named = self.settings.get("CMAKE_CUDA_COMPILER") or self.env.get("CUDACXX")
        return named or self.tool("nvcc", "CUDA_HOME", "usr/local/cuda/bin")

    def has_cublas(self) -> bool:
        return "CUDA_cublas_LIBRARY" in self.settings or self.has_cuda_header("cublas_v2.h")

    def has_cuda_header(self, name: str) -> bool:
        return bool(output_of(self.nvcc(), "-M", "-x", "c++", "-include", name, os.devnull))

    def nvidia_capabilities(self) -> list[int]:
        """Return each card's compute capability, as in 86 for 8.6."""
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
        """Return the makers of the GPUs, whether or not those have a driver."""
        found = {
            VENDORS.get((device / "vendor").read_text().strip(), "")
            for device in self.root.glob("sys/bus/pci/devices/*")
            if (device / "class").read_text().startswith("0x03")
        }
        if self.nvidia_architectures():
            found.add("NVIDIA")
        if self.amd_architectures():
            found.add("AMD")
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
    system = host.root / "usr"
    sdk = Path(glslc).resolve().parent.parent
    for header in VULKAN_HEADERS:
        if not any((prefix / "include" / header).exists() for prefix in (sdk, system)):
            raise Unusable(f"{header} was not found. {remedy}")
    hint = () if sdk == system else (f"-DCMAKE_PREFIX_PATH={sdk}",)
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
        "Mend one of the above, and build again (with make, remove .venv first)."
    )
    return Backend(advice=tuple(advice))


@cache
def backend() -> Backend:
    """Return this machine's back end, and print its advice once."""
    chosen = choose_backend(Host(dict(os.environ)))
    for line in chosen.advice:
        say(line)
    return chosen
