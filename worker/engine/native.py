"""Starts llama.cpp with its back ends, and takes over its log."""

import ctypes
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from protocol.launch.engine import EngineError
from protocol.launch.model import Numa
from worker.engine.library import ENGINE, constant, declare, llama_cpp

log = logging.getLogger("llama.cpp")

Pointer = Any

_WARNING = constant("GGML_LOG_LEVEL_WARN")
_ERROR = constant("GGML_LOG_LEVEL_ERROR")
_CONTINUED = constant("GGML_LOG_LEVEL_CONT")
_PLUG_IN = "GGML_BACKEND_PATH"
_HARMLESS = re.compile(
    "not in special_eog_ids"  # said of every encoder
    "|no (CUDA|ROCm)-capable device"  # in a process that is meant to see none
    "|Flash Attention over K/V rows"  # placement has asked, and chosen the cache for it
    "|possible training context overflow"  # no slot gets more than the training context
)


n_backends = declare("ggml_backend_reg_count", ctypes.c_size_t)
load_backend = declare("ggml_backend_load", ctypes.c_void_p, ctypes.c_char_p)
_load_backends_in = declare("ggml_backend_load_all_from_path", None, ctypes.c_char_p)
_device_of_type = declare("ggml_backend_dev_by_type", ctypes.c_void_p, ctypes.c_int)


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
def start() -> list[str]:
    """Initialize the library, once in a process. Return why any back end failed to start."""
    llama_cpp.llama_log_set(log_callback, None)
    with captured_errors() as errors:
        if not n_backends():
            errors += _load_packaged_backends()
    if not _device_of_type(constant("GGML_BACKEND_DEVICE_TYPE_CPU")):
        raise explain_failure(f"the engine {ENGINE.path} has no back end for this CPU", errors)
    llama_cpp.llama_backend_init()
    if path := os.environ.get(_PLUG_IN):
        with captured_errors() as causes:
            loaded = load_backend(os.fsencode(path))
        if not loaded:
            raise explain_failure(f"{_PLUG_IN} names {path}, which is no ggml back end", causes)
    return [error.partition(": ")[2] or error for error in errors if not _HARMLESS.search(error)]


def _load_packaged_backends() -> list[str]:
    """Load a portable engine's GPU back ends and its best CPU one. Return why any did not load.

    Left to itself, llama.cpp would load libraries from the working directory.
    """
    plug_in = os.environ.pop(_PLUG_IN, None)  # or ggml would load it too, and in silence
    _load_backends_in(os.fsencode(ENGINE.path))
    if plug_in:
        os.environ[_PLUG_IN] = plug_in
    errors = []
    for library in ENGINE.path.glob("libggml-*.so"):
        if not library.name.startswith("libggml-cpu"):
            try:
                ctypes.CDLL(str(library))
            except OSError as error:
                errors.append(f"ggml: {library.name} needs {error}")
    return errors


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


def c_array(kind: Any, values: list[Any]) -> Any:
    return (kind * len(values))(*values)


def as_void_pointer(array: Any) -> ctypes.c_void_p:
    return ctypes.cast(array, ctypes.c_void_p)


def use_numa(strategy: Numa) -> None:
    start()
    llama_cpp.llama_numa_init(constant(f"GGML_NUMA_STRATEGY_{strategy.name}"))
