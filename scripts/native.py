"""Builds what a checkout needs of llama.cpp, once, into a cache, and prints its path.

    python -m scripts.native engine     the engine for this machine
    python -m scripts.native bindings   a wheel of llama-cpp-python's Python code, with no library
    python -m scripts.native peer       llama-server, from the same source and flags, for benchmarks
    python -m scripts.native source     the pinned llama.cpp's source

This runs before anything is installed, so it uses only the standard library.
"""

import argparse
import sys
from pathlib import Path

from gateway.engines.build import JOBS, RELOCATABLE, build_engine, find_cmake, native_recipe
from gateway.engines.cache import BuildError, cached, run, say
from gateway.engines.sources import BINDINGS_VERSION, bindings_source, pinned_source

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
PEER_OPTIONS = (*RELOCATABLE, "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF")


def llama_cpp_tree() -> Path:
    return pinned_source().tree


def engine() -> Path:
    return build_engine(pinned_source(), native_recipe())


def bindings() -> Path:
    def build(scratch: Path, log: Path) -> Path:
        pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={scratch}/wheel"]
        run([*pip, "--config-settings=wheel.cmake=false", bindings_source()], log)
        return scratch / "wheel"

    return next(cached(f"bindings-{BINDINGS_VERSION}", build).glob("*.whl"))


def peer() -> Path:
    recipe = native_recipe()

    def build(scratch: Path, log: Path) -> Path:
        say(f"Compiling llama-server: about 15 minutes on 2 cores, once. The log is {log}")
        cmake = find_cmake()
        run([cmake, "-S", llama_cpp_tree(), "-B", scratch, *PEER_OPTIONS, *recipe.flags], log)
        run([cmake, "--build", scratch, "--target", "llama-server", "-j", JOBS], log)
        return scratch / "bin"

    return cached(f"peer-{BINDINGS_VERSION}-{recipe.key}", build) / "llama-server"


def main() -> None:
    targets = {"engine": engine, "bindings": bindings, "peer": peer, "source": llama_cpp_tree}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=targets)
    try:
        print(targets[parser.parse_args().target]())
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
