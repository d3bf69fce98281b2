"""The choice of a back end, on machines made of fake tools and a fake /sys."""

import shlex
from pathlib import Path

import pytest

from gateway.engines import toolchain
from gateway.engines.build import Recipe, native_recipe
from scripts.gpu_check.cublas import borrowed_cublas

CUDA_12, CUDA_13 = (50, 61, 70, 75, 90), (75, 80, 90, 120)


class Machine:
    def __init__(self, root: Path):
        self.root = root

    def file(self, path, text=""):
        (file := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def tool(self, path, answers):
        """A program that prints the answer to its first argument."""
        cases = "".join(f"{flag}) echo '{text}';;\n" for flag, text in answers.items())
        (file := self.file(path, f'#!/bin/sh\ncase "$1" in\n{cases}esac\n')).chmod(0o755)
        return file

    def card(self, vendor):
        self.file(f"sys/bus/pci/devices/{vendor}/vendor", f"{vendor}\n")
        self.file(f"sys/bus/pci/devices/{vendor}/class", "0x030000\n")

    def nvidia(self, *capabilities):
        self.tool("usr/bin/nvidia-smi", {"--query-gpu=compute_cap": "\n".join(capabilities)})

    def nvcc(self, folder="usr/bin", knows=CUDA_13, version="13.0", cublas=True):
        listed = "\n".join(f"compute_{n}" for n in knows)
        answers = {"--version": version, "--list-gpu-arch": listed}
        return self.tool(f"{folder}/nvcc", answers | ({"-M": "cublas_v2.h"} if cublas else {}))

    def amd(self, *versions):
        for node, version in enumerate([0, *versions]):  # the first node is the CPU
            text = f"simd_count 8\ngfx_target_version {version}\n"
            self.file(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", text)

    def rocm(self, version="6.4.43482"):
        self.tool("opt/rocm/bin/hipconfig", {"--version": version, "--hipclangpath": "/llvm"})

    def vulkan(self, prefix="usr", headers=toolchain.VULKAN_HEADERS):
        self.tool(f"{prefix}/bin/glslc", {"--version": "shaderc 2025"})
        for header in headers:
            self.file(f"{prefix}/include/{header}")

    def host(self, **env):
        variables = {name: str(value) for name, value in env.items()}
        return toolchain.Host({"PATH": str(self.root / "usr/bin"), **variables}, self.root)

    def choice(self, **env):
        return toolchain.choose_backend(self.host(**env))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_toolchains_without_a_card_give_a_plain_cpu_build(machine):
    machine.nvcc(), machine.rocm(), machine.vulkan(), machine.amd()
    machine.card("0x1a03")  # a server's management chip
    assert machine.choice() == toolchain.Backend("CPU", (), "", ())


def test_cuda_is_built_for_each_kind_of_card(machine):
    machine.nvidia("9.0", "12.0", "9.0"), machine.nvcc(), machine.vulkan()
    choice = machine.choice()
    assert (choice.name, choice.advice) == ("CUDA", ())
    assert {"-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=90;120"} < set(choice.flags)


def test_nvcc_is_taken_from_cudacxx_cuda_home_path_or_the_usual_folder(machine):
    def uses(nvcc, **env):
        return f"-DCMAKE_CUDA_COMPILER={nvcc}" in machine.choice(**env).flags

    machine.nvidia("9.0")
    assert uses(machine.nvcc("usr/local/cuda/bin"))
    assert uses(machine.nvcc("usr/bin"))
    assert uses(machine.nvcc("home/bin"), CUDA_HOME=machine.root / "home")
    assert uses(named := machine.nvcc("named"), CUDA_HOME=machine.root / "home", CUDACXX=named)


def test_another_nvcc_gives_another_cache_key(machine):
    def key(version):
        machine.nvcc(version=version)
        choice = machine.choice()
        return Recipe(choice.flags, "", choice.toolchain).key

    machine.nvidia("9.0")
    assert key("13.0") == key("13.0") != key("13.1")


@pytest.mark.parametrize(
    ("card", "knows", "remedy"),
    [("7.0", CUDA_13, "CUDA 12"), ("6.1", CUDA_13, "CUDA 12"), ("12.0", CUDA_12, "newer CUDA")],
)
def test_an_nvcc_that_does_not_know_the_card_is_explained(machine, card, knows, remedy):
    machine.nvidia(card), machine.nvcc(knows=knows)
    choice = machine.choice()
    assert choice.name == "CPU"
    assert f"compute capability {card}" in choice.advice[0]
    assert remedy in choice.advice[0]
    machine.vulkan()
    assert (machine.choice().name, machine.choice().advice) == ("VULKAN", choice.advice[:1])


@pytest.mark.parametrize(
    ("n_cards", "missing", "said"),
    [(1, "nvml.h", "nvml"), (3, "nccl.h", "NCCL"), (2, "nccl.h", "")],
)
def test_a_missing_header_is_named_before_the_build(machine, monkeypatch, n_cards, missing, said):
    machine.nvidia(*["9.0"] * n_cards), machine.nvcc()
    monkeypatch.setattr(toolchain.Host, "has_cuda_header", lambda _, name: name != missing)
    choice = machine.choice()
    assert (choice.name, [said in line for line in choice.advice]) == ("CUDA", [True] * bool(said))


def test_a_toolkit_without_cublas_is_explained_and_the_check_borrows_a_package(machine):
    machine.nvidia("9.0"), machine.nvcc(version="release 13.0", cublas=False)
    assert "libcublas-dev" in machine.choice().advice[0]
    packages = [str(machine.root / "site")]
    machine.file("site/nvidia/cublas/lib/libcublas.so.12")
    assert borrowed_cublas(machine.host(), packages) == []
    library = machine.file("site/nvidia/cu13/lib/libcublas.so.13")
    flags = borrowed_cublas(machine.host(), packages)
    assert f"-DCUDA_cublas_LIBRARY={library}" in flags
    assert machine.choice(CMAKE_ARGS=shlex.join(flags)).name == "CUDA"
    machine.nvcc(version="release 13.0")
    assert borrowed_cublas(machine.host(), packages) == []


def test_hip_is_built_for_each_kind_of_card(machine):
    machine.amd(90010, 110000, 110000), machine.rocm(), machine.vulkan()
    flags = ("-DGGML_HIP=ON", "-DCMAKE_HIP_COMPILER=/llvm/clang++", "-DGPU_TARGETS=gfx1100;gfx90a")
    assert machine.choice() == toolchain.Backend("HIP", flags, "6.4.43482")


def test_an_old_rocm_gives_way_to_vulkan(machine):
    machine.amd(110000), machine.rocm("5.7.1"), machine.vulkan()
    choice = machine.choice()
    assert (choice.name, choice.flags) == ("VULKAN", ("-DGGML_VULKAN=ON",))
    assert "ROCm is 5.7.1" in choice.advice[0]


def test_a_vulkan_sdk_is_shown_to_cmake(machine):
    machine.file("dev/dri/renderD128"), machine.vulkan("sdk")
    sdk = machine.root / "sdk"
    assert machine.choice(VULKAN_SDK=sdk).flags[-1] == f"-DCMAKE_PREFIX_PATH={sdk}"


@pytest.mark.parametrize(
    ("vendor", "lack"),
    [("0x10de", "NVIDIA's driver"), ("0x1002", "hipconfig"), ("0x8086", "spirv.hpp")],
)
def test_a_card_never_gets_a_cpu_build_in_silence(machine, vendor, lack):
    machine.card(vendor), machine.nvcc(), machine.vulkan(headers=["vulkan/vulkan.hpp"])
    choice = machine.choice()
    assert choice.name == "CPU"
    assert lack in choice.advice[0]
    assert "ONLY THE CPU" in choice.advice[-1]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("-DGGML_VULKAN=ON", "VULKAN"),
        ("-DGGML_CUDA=OFF -D GGML_VULKAN:BOOL=1", "VULKAN"),
        ("-DGGML_SYCL=on", "SYCL"),
        ("-DGGML_CUDA=OFF", "CPU"),
        ("-DGGML_CUDA_FA=OFF", "CUDA"),
    ],
)
def test_a_back_end_in_cmake_args_wins(machine, arguments, name):
    machine.nvidia("9.0"), machine.nvcc(), machine.vulkan()
    choice = machine.choice(CMAKE_ARGS=arguments)
    assert (choice.name, choice.advice) == (name, ())
    assert ("-DGGML_CUDA=ON" in choice.flags) == (name == "CUDA")


def test_an_image_is_built_for_cards_that_are_not_there(machine):
    arguments = "-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=80;90"
    assert "nvcc was not found" in machine.choice(CMAKE_ARGS=arguments).advice[0]
    machine.nvcc()
    choice = machine.choice(CMAKE_ARGS=arguments)
    assert (choice.name, choice.toolchain.strip(), choice.advice) == ("CUDA", "13.0", ())


def test_code_for_this_cpu_is_not_taken_from_a_compiler_cache(monkeypatch):
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    assert {"-DGGML_NATIVE=ON", "-DGGML_CCACHE=OFF"} <= set(native_recipe().flags)
