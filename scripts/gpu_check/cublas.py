"""Images made for PyTorch often have nvcc, but cuBLAS only as the Python package nvidia-cublas."""

import re
from collections.abc import Sequence
from pathlib import Path

from gateway.engines.cache import output_of
from gateway.engines.toolchain import Host


def borrowed_cublas(host: Host, package_folders: Sequence[str]) -> list[str]:
    """CMake's flags for that package, if the toolkit needs it and is of the same major version."""
    release = re.search(r"release (\d+)", output_of(host.nvcc(), "--version"))
    if not release or host.has_cublas():
        return []
    for folder in package_folders:
        for library in Path(folder).glob(f"nvidia/*/lib/libcublas.so.{release[1]}"):
            return [
                f"-DCUDA_cublas_LIBRARY={library}",
                f"-DCUDA_cublasLt_LIBRARY={library.with_name(f'libcublasLt.so.{release[1]}')}",
                # Last in the search, as the folder may hold another runtime's headers too.
                f"-DCMAKE_CUDA_FLAGS=-Xcompiler=-idirafter,{library.parents[1]}/include",
            ]
    return []
