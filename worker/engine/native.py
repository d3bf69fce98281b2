"""The library itself: its log, and the parts of ggml that the bindings leave out."""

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
    """A failure with a cause that the operator can mend."""


class _NativeLog:
    def __init__(self) -> None:
        self.level = 0
        self.line = b""
        self.captured: list[str] | None = None

    def write(self, level: int, text: bytes, _: Pointer) -> None:
        self.level = self.level if level == _CONTINUED else level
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
    llama_cpp.llama_log_set(log_callback, None)
    llama_cpp.llama_backend_init()
    # llama.cpp itself reads this variable only in a build that has no back end linked in.
    if path := os.environ.get("GGML_BACKEND_PATH"):
        with captured_errors() as errors:
            loaded = ggml("backend_load", ctypes.c_void_p, ctypes.c_char_p)(os.fsencode(path))
        if not loaded:
            raise explained(f"GGML_BACKEND_PATH names {path}, which is no ggml back end", errors)


@contextmanager
def captured_errors() -> Iterator[list[str]]:
    """Collect the library's error lines instead of logging them, to explain a failure."""
    _native_log.captured = lines = list[str]()
    try:
        yield lines
    finally:
        _native_log.captured = None


def explained(failure: str, errors: list[str]) -> EngineError:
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


def address(array: Any) -> ctypes.c_void_p:
    return ctypes.cast(array, ctypes.c_void_p)


def use_numa(strategy: int) -> None:
    start()
    llama_cpp.llama_numa_init(strategy)


def build() -> str:
    return f"llama-cpp-python {llama_cpp.__version__}"
