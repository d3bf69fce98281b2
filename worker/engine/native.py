"""Start llama.cpp, take over its log, and reach the parts of ggml that the bindings leave out."""

import ctypes
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llama_cpp

log = logging.getLogger("llama.cpp")

Pointer = Any

_WARNING, _ERROR, _CONTINUED = 3, 4, 5  # ggml_log_level
_HARMLESS = re.compile(
    "not in special_eog_ids"  # said of every encoder
    "|no (CUDA|ROCm)-capable device"  # in a process that is meant to see none
    "|Flash Attention over K/V rows"  # placement has asked, and chosen the cache for it
    "|possible training context overflow"  # no slot gets more than the training context
)


class EngineError(Exception):
    """A failure of llama.cpp, with a cause that the operator can mend."""


class _NativeLog:
    """Joins the pieces that llama.cpp logs into lines, and passes them to Python's logging."""

    def __init__(self) -> None:
        self.level = 0
        self.line = b""
        self.captured: list[str] | None = None

    def write(self, level: int, text: bytes, _: Pointer) -> None:
        if level != _CONTINUED:
            self.level = level
        *lines, self.line = (self.line + text).split(b"\n")
        for line in filter(None, lines):
            self._emit(line.decode(errors="replace"))

    def _emit(self, line: str) -> None:
        if self.level == _ERROR and self.captured is not None:
            self.captured.append(line)
        elif self.level in (_WARNING, _ERROR) and not _HARMLESS.search(line):
            log.warning("%s", line)
        else:
            log.debug("%s", line)


_native_log = _NativeLog()
log_callback = llama_cpp.llama_log_callback(_native_log.write)


@cache
def start() -> None:
    """Initialize the library, once in a process."""
    llama_cpp.llama_log_set(log_callback, None)
    llama_cpp.llama_backend_init()
    # llama.cpp itself reads this variable only in a build that has no back end linked in.
    if path := os.environ.get("GGML_BACKEND_PATH"):
        with captured_errors() as errors:
            loaded = ggml("backend_load", ctypes.c_void_p, ctypes.c_char_p)(os.fsencode(path))
        if not loaded:
            raise explain_failure(
                f"GGML_BACKEND_PATH names {path}, which is no ggml back end", errors
            )


@contextmanager
def captured_errors() -> Iterator[list[str]]:
    """Collect the library's error lines instead of logging them, to explain a failure."""
    lines: list[str] = []
    _native_log.captured = lines
    try:
        yield lines
    finally:
        _native_log.captured = None


def explain_failure(failure: str, errors: list[str]) -> EngineError:
    """Return an error that gives the first captured lines as its cause."""
    cause = "; ".join(line.partition(": ")[2] or line for line in errors[:2])
    return EngineError(f"{failure}: {cause}" if cause else failure)


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """Return a function of the ggml that libllama uses.

    The wheel has that library under several names. Another copy would have its own list of devices.
    """
    function = getattr(llama_cpp.llama_cpp._lib, f"ggml_{name}")
    function.restype, function.argtypes = result, arguments
    return function


def c_array(kind: Any, values: list[Any]) -> Any:
    return (kind * len(values))(*values)


def as_void_pointer(array: Any) -> ctypes.c_void_p:
    return ctypes.cast(array, ctypes.c_void_p)


def use_numa(strategy: int) -> None:
    start()
    llama_cpp.llama_numa_init(strategy)


def build() -> str:
    return f"llama-cpp-python {llama_cpp.__version__}"
