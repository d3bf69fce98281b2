"""Compiles the shim (worker/engine/shim) against one llama.cpp's headers.

Beside the shim's own files, it compiles a table of every function, struct and constant in the
headers. At load, worker/engine/abi.py compares the bindings with that table.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

from gateway.engines.cache import BuildError, say

SHIM_SOURCES = Path(__file__).parents[2] / "worker" / "engine" / "shim"
SHIM_LIBRARY = "libslotpool.so"

# An engine does without these, and the worker falls back, if they do not compile.
_OPTIONAL = {"sampler_hooks.cpp": "top-k on the GPU"}
_INCLUDED = ("include", "src", "ggml/include", "tools/mtmd")
_OUR_NAME = r"(?:llama|mtmd|ggml|slotpool)_\w+"
_EXPORTED = re.compile(rf'visibility ?\("default"\)\)\)[^;(]*?\b({_OUR_NAME})\s*\(')
_STRUCT = re.compile(rf"\bstruct\s+({_OUR_NAME})\s*\{{((?:[^{{}}]|\{{[^{{}}]*\}})*)\}}")
_ENUM = re.compile(rf"\benum\s+{_OUR_NAME}\s*\{{([^}}]*)\}}")
_FUNCTION_POINTER = re.compile(r"\(\s*\*\s*(\w+)\s*\)")


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def compile_shim(tree: Path, scratch: Path) -> list[Path]:
    """Compile the shim into object files. This needs only the headers, and takes seconds."""
    flags = [f"-I{tree / folder}" for folder in _INCLUDED]
    flags += [f"-I{SHIM_SOURCES}", "-DLLAMA_SHARED", "-DGGML_SHARED", "-w"]
    headers = _compile(*flags, "-E", "-P", "-x", "c", SHIM_SOURCES / "shim.h")
    (scratch / "abi_table.inc").write_text("\n".join(_table_rows(headers)))
    objects = []
    for source in sorted(SHIM_SOURCES.glob("*.cpp")):
        target = scratch / f"{source.stem}.o"
        try:
            _compile(
                *flags, f"-I{scratch}", "-std=c++17", "-O1", "-fPIC", "-c", source, "-o", target
            )
        except BuildError as error:
            if source.name not in _OPTIONAL:
                raise
            say(f"This engine will do without {_OPTIONAL[source.name]}, as {error}")
        else:
            objects.append(target)
    return objects


def link_shim(objects: list[Path], folder: Path) -> None:
    """Link the shim to the libraries in an engine's folder. All their symbols are found by it."""
    libraries = ("-Wl,--no-as-needed", f"-L{folder}", "-lllama", "-lmtmd", "-lggml", "-lggml-base")
    linker = "-Wl,--no-undefined,--disable-new-dtags,-rpath,$ORIGIN"
    _compile("-shared", *objects, *libraries, linker, "-o", folder / SHIM_LIBRARY)


def _compile(*arguments: str | Path) -> str:
    environment = os.environ | {"LC_ALL": "C"}
    done = subprocess.run(
        [*compiler(), *arguments], capture_output=True, text=True, env=environment
    )
    if done.returncode:
        errors = re.findall(r"(?:error: |(?=undefined ))(.+)", done.stderr)
        cause = errors[0] if errors else done.stderr.strip()
        raise BuildError(f"this llama.cpp does not match slotpool: {cause}")
    return done.stdout


def _table_rows(headers: str) -> Iterator[str]:
    """Yield a macro call of abi_table.cpp for each declaration in the preprocessed headers."""
    for function in _EXPORTED.findall(headers):
        yield f"FUNCTION({function})"
    for struct, body in _STRUCT.findall(headers):
        yield f"STRUCT({struct})"
        for field in _field_names(body):
            yield f"FIELD({struct}, {field})"
    for body in _ENUM.findall(headers):
        for constant in re.findall(r"(?:^|,)\s*(\w+)", body):
            yield f"CONSTANT({constant})"


def _field_names(body: str) -> Iterator[str]:
    """Yield the fields of a struct. Those of an anonymous union count as its own."""
    body = re.sub(r"\bunion\s*\{([^}]*)\}\s*;", r"\1", body)
    body = re.sub(r"\{[^}]*\}|\[[^]]*\]", "", body)
    for declaration in body.split(";"):
        if pointer := _FUNCTION_POINTER.search(declaration):
            yield pointer[1]
        else:
            yield from re.findall(r"(\w+)\s*(?:,|$)", declaration)
