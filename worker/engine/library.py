"""Loads the engine's libraries and the bindings, and refuses an engine that does not match them.

All other code imports `llama_cpp` and `mtmd` from here. Importing this raises EngineError.
"""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from protocol.launch.engine import EngineError, find_engine
from worker.engine.abi import Abi

__all__ = ["ENGINE", "constant", "declare", "declare_optional", "llama_cpp", "mtmd"]

ENGINE = find_engine()


def _refuse(difference: str) -> NoReturn:
    raise EngineError(
        f"llama.cpp {ENGINE.commit} does not match this slotpool: {difference};"
        " choose a llama.cpp that is closer to this release, or upgrade slotpool"
    )


def _load_shim() -> ctypes.CDLL:
    """Load the shim. It links all of llama.cpp's libraries, so it finds their symbols too."""
    try:
        return ctypes.CDLL(str(ENGINE.path / "libslotpool.so"))
    except OSError as error:
        raise EngineError(f"cannot load the engine {ENGINE.path}: {error}") from None


class _LenientLibrary(ctypes.CDLL):
    """A library that has a placeholder for any function that it lacks.

    The bindings look up all of llama.cpp's functions as they are imported, and we call few of them.
    """

    def __getitem__(self, name: str) -> Any:
        try:
            return super().__getitem__(name)
        except AttributeError:
            return SimpleNamespace(argtypes=(), restype=None)


@contextmanager
def _bindings_use_the_engine() -> Iterator[None]:
    os.environ["LLAMA_CPP_LIB_PATH"] = os.environ["MTMD_CPP_LIB"] = str(ENGINE.path)
    strict = ctypes.CDLL
    ctypes.CDLL = _LenientLibrary  # type: ignore[misc]
    try:
        yield
    finally:
        ctypes.CDLL = strict  # type: ignore[misc]


_shim = _load_shim()
_shim.slotpool_abi_table.restype = ctypes.c_char_p
_abi = Abi(_shim.slotpool_abi_table().decode())
with _bindings_use_the_engine():
    import llama_cpp
    from llama_cpp import mtmd_cpp as mtmd


def declare(name: str, result: Any, *arguments: Any) -> Any:
    """Return a function of ggml or of the shim, once its signature has been checked."""
    for difference in _abi.compare_function(name, result, arguments):
        _refuse(difference)
    if not hasattr(_shim, name):
        _refuse(f"it was built without the function {name}")
    function = _shim[name]
    function.restype = result
    function.argtypes = arguments
    return function


def declare_optional(name: str, result: Any, *arguments: Any) -> Any:
    """Return a function as `declare` does, or None if this engine lacks it."""
    try:
        return declare(name, result, *arguments)
    except EngineError:
        return None


def constant(name: str) -> int:
    """Return the value that a member of one of llama.cpp's enums has in this engine."""
    if name not in _abi.constants:
        _refuse(f"it has no constant {name}")
    return _abi.constants[name]


def compare_bindings(abi: Abi) -> Iterator[str]:
    """Compare all that this package's source uses of the bindings with the engine's headers."""
    source = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    for module, name in sorted(set(re.findall(r"\b(llama_cpp|mtmd)\.(\w+)", source))):
        used: Any = getattr(llama_cpp if module == "llama_cpp" else mtmd, name, None)
        if isinstance(used, type):
            yield from abi.compare_structs_in(used)
        elif isinstance(used, int):
            yield from abi.compare_constant(name, used)
        elif isinstance(used, SimpleNamespace):
            yield f"it has no function {name}"
        elif hasattr(used, "argtypes"):
            yield from abi.compare_function(name, used.restype, used.argtypes)


for _difference in compare_bindings(_abi):
    _refuse(_difference)
