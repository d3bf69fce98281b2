"""Run llama.cpp's quantizer, for the types that our converter does not write itself."""

import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path

from worker.engine import native
from worker.engine.library import constant, llama_cpp

BUFFER_BYTES = 256 << 20
# The C API has no progress callback, but logs "[  12/ 272] name" for each tensor.
_PROGRESS = re.compile(r"\[\s*(\d+)/\s*(\d+)\]")


class QuantizeError(Exception):
    """A failure to quantize, with the last line that llama.cpp logged."""


def quantize(source: Path, target: Path, quant: str, progress: Callable[[int, int], None]) -> None:
    """Rewrite `source` as `quant`, such as "Q4_K_M", reporting tensors reached and their total."""
    native.start()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = constant(f"LLAMA_FTYPE_MOSTLY_{quant}")
    params.max_buf_size = BUFFER_BYTES
    last_line = ""

    def listen(_level: int, text: bytes, _user_data: object) -> None:
        nonlocal last_line
        last_line = text.decode(errors="replace").strip() or last_line
        if match := _PROGRESS.match(last_line):
            progress(int(match[1]), int(match[2]))

    listener = llama_cpp.llama_log_callback(listen)
    previous = llama_cpp.llama_log_callback()
    previous_data = ctypes.c_void_p()
    llama_cpp.llama_log_get(ctypes.byref(previous), ctypes.byref(previous_data))
    llama_cpp.llama_log_set(listener, ctypes.c_void_p())
    try:
        status = llama_cpp.llama_model_quantize(
            os.fsencode(source), os.fsencode(target), ctypes.byref(params)
        )
    finally:
        llama_cpp.llama_log_set(previous, previous_data)
    if status:
        raise QuantizeError(last_line)
