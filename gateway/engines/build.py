"""Compiles llama.cpp, and puts its libraries, the shim and the converter into one folder."""

import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gateway.engines.cache import BuildError, cached, output_of, run, say
from gateway.engines.shim import SHIM_SOURCES, compile_shim, compiler, link_shim
from gateway.engines.sources import Source, digest_files
from gateway.engines.toolchain import backend
from protocol.launch.engine import FORMAT, MANIFEST, EngineError, open_engine

JOBS = str(len(os.sched_getaffinity(0)))
# Each library has one name, and finds the others beside it whatever LD_LIBRARY_PATH says.
RELOCATABLE = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",
    "-DCMAKE_SHARED_LINKER_FLAGS=-Wl,--disable-new-dtags",
    "-DCMAKE_MODULE_LINKER_FLAGS=-Wl,--disable-new-dtags",
)
# llama.cpp uses ccache if it finds it. ccache takes -march=native to mean the same on every CPU, so
# a home folder that has served another machine would give code that dies of SIGILL here.
_NATIVE = ("-DGGML_NATIVE=ON", "-DGGML_CCACHE=OFF")
# A GPU's toolkit may lie in a folder that the loader does not search.
_FIND_TOOLKIT = "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON"
_LIBRARIES_ONLY = (
    "-DLLAMA_BUILD_COMMON=OFF",
    "-DLLAMA_BUILD_TOOLS=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_MTMD=ON",
    "-DMTMD_VIDEO=OFF",
)
_LIBRARIES = ("libllama.so", "libmtmd.so", "libggml*.so", "libgomp.so.1")
_CONVERTER = (
    "convert_hf_to_gguf.py",
    "conversion/**/*.py",
    "gguf-py/gguf/**/*.py",
    "models/templates/*.jinja",
    "models/ggml-vocab-gpt-neox.gguf",  # for checkpoints that have no tokenizer, such as Mamba
    "models/ggml-vocab-llama-spm.gguf",
)
_LICENSES = ("LICENSE", "licenses/*", "vendor/**/LICENSE*")
_LICENSED_IN_A_COMMENT = "ggml/src/ggml-cpu/llamafile/sgemm.cpp"
_OPENMP_NOTICE = (
    "GCC's OpenMP runtime is under the GNU General Public License, version 3, with the GCC\n"
    "Runtime Library Exception, version 3.1. Its source and both texts are at gcc.gnu.org.\n"
)


@dataclass(frozen=True)
class Recipe:
    """How llama.cpp is compiled."""

    flags: tuple[str, ...]  # CMake's
    description: str
    machine: str = ""  # what else the result depends on, such as the CPU and the GPU's compiler
    is_portable: bool = False

    @property
    def key(self) -> str:
        facts = (self.flags, self.machine, platform.machine(), compiler_version())
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def native_recipe() -> Recipe:
    """Return the recipe for this machine's own CPU, and for its GPU if it can be built for."""
    gpu = backend()
    flags = (*_NATIVE, _FIND_TOOLKIT, *_compiler_flags(), *gpu.flags, *_user_flags())
    duration = "about 5 minutes on 2 cores" if gpu.name == "CPU" else "tens of minutes"
    return Recipe(flags, f"for {gpu.name}: {duration}", _cpu_features() + gpu.toolchain)


def portable_recipe() -> Recipe:
    """Return the recipe for any CPU. Each back end is a library that is chosen at run time."""
    flags = ("-DGGML_NATIVE=OFF", "-DGGML_BACKEND_DL=ON", "-DGGML_CPU_ALL_VARIANTS=ON")
    description = "for every kind of CPU: about 15 minutes on 2 cores"
    return Recipe((*flags, *_compiler_flags(), *_user_flags()), description, is_portable=True)


def compiler_version() -> str:
    return output_of(*compiler(), "--version")


def build_engine(source: Source, recipe: Recipe) -> Path:
    """Return the folder of an engine. Build it if the cache lacks it, or has it damaged."""
    if not compiler_version():
        raise BuildError("no C++ compiler was found; install one, such as g++")

    def build(scratch: Path, _log: Path) -> Path:
        objects = compile_shim(source.tree, scratch)  # first, as most mismatches show at once here
        libraries = build_libraries(source, recipe, ("llama", "mtmd"))
        assemble_engine(source, libraries, objects, scratch / "engine")
        return scratch / "engine"

    ours = digest_files([SHIM_SOURCES, Path(__file__), Path(__file__).with_name("shim.py")])
    name = f"engine-{source.commit}-{_key(source, recipe)}-{ours[:6]}"
    folder = cached(name, build)
    try:
        open_engine(folder, "")
    except EngineError:
        shutil.rmtree(folder)
        return cached(name, build)
    return folder


def build_libraries(source: Source, recipe: Recipe, targets: Sequence[str]) -> Path:
    """Compile these CMake targets, and return the folder of their libraries."""

    def build(scratch: Path, log: Path) -> Path:
        cmake = find_cmake()
        say(f"Compiling llama.cpp {recipe.description}. Once; the log is {log}")
        options = [*RELOCATABLE, *_LIBRARIES_ONLY, *recipe.flags]
        options.append(f"-DLLAMA_BUILD_COMMIT={source.commit}")
        if shutil.which("ninja"):
            options.append("-GNinja")
        run([cmake, "-S", source.tree, "-B", scratch, *options], log)
        run([cmake, "--build", scratch, "-j", JOBS, "--target", *targets], log)
        # A machine without a compiler often lacks the OpenMP runtime.
        openmp = Path(output_of(*compiler(), "-print-file-name=libgomp.so.1").strip())
        if recipe.is_portable and openmp.is_file():
            shutil.copy(openmp, scratch / "bin")
        return scratch / "bin"

    return cached(f"libraries-{targets[0]}-{_key(source, recipe)}", build)


def assemble_engine(
    source: Source, libraries: Path, shim_objects: list[Path], folder: Path
) -> None:
    """Make an engine's folder from compiled parts."""
    _copy_files(libraries, _LIBRARIES, folder)
    link_shim(shim_objects, folder)
    write_manifest(folder / MANIFEST, source, folder.glob("lib*"))
    _copy_files(source.tree, _CONVERTER, folder / "converter")
    (folder / "THIRD-PARTY-NOTICES.txt").write_text(_notices(source.tree, folder))


def write_manifest(path: Path, source: Source, libraries: Iterable[Path]) -> None:
    """Write the file that `protocol.launch.engine.open_engine` checks a folder against."""
    lines = [f"format = {FORMAT}"]
    lines += [f"commit = {json.dumps(source.commit)}", f"source = {json.dumps(source.name)}"]
    lines += ["", "[sizes]"]
    lines += [f"{json.dumps(file.name)} = {file.stat().st_size}" for file in sorted(libraries)]
    path.write_text("\n".join(lines) + "\n")


def find_cmake() -> str:
    """Return CMake from PATH, or from this Python's environment."""
    folders = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if cmake := shutil.which("cmake", path=folders):
        return cmake
    raise BuildError(f"CMake was not found; run: {sys.executable} -m pip install cmake")


def _key(source: Source, recipe: Recipe) -> str:
    facts = (source.name, recipe.key, RELOCATABLE, _LIBRARIES_ONLY)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _compiler_flags() -> list[str]:
    # GCC drops the stores that configure AMX tiles, and then the first decode dies of SIGILL.
    if "Free Software Foundation" in compiler_version():
        return ["-DCMAKE_CXX_FLAGS=-fno-tree-dse -fno-dse"]
    return []


def _user_flags() -> list[str]:
    return shlex.split(os.environ.get("CMAKE_ARGS", ""))


def _cpu_features() -> str:
    info = Path("/proc/cpuinfo").read_text()
    lines = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", info, re.MULTILINE)
    return "\n".join(sorted(set(lines)))


def _copy_files(origin: Path, patterns: Iterable[str], target: Path) -> None:
    for pattern in patterns:
        for file in origin.glob(pattern):
            copy = target / file.relative_to(origin)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)


def _notices(tree: Path, folder: Path) -> str:
    """Return the licences of the code that an engine holds."""
    files = [file for pattern in _LICENSES for file in sorted(tree.glob(pattern))]
    notices = {f"llama.cpp: {file.relative_to(tree)}": file.read_text() for file in files}
    for file in tree.glob(_LICENSED_IN_A_COMMENT):
        notices[f"llama.cpp: {_LICENSED_IN_A_COMMENT}"] = file.read_text().partition("\n\n")[0]
    if (folder / "libgomp.so.1").exists():
        notices["libgomp.so.1"] = _OPENMP_NOTICE
    return "\n".join(f"==== {name} ====\n\n{text}\n" for name, text in notices.items())
