"""The build hook that puts an engine into slotpool's wheel. pip runs it for any source install.

SLOTPOOL_BUILD chooses the engine: `native` (the default) for this machine's CPU and GPU,
`portable` for any CPU, or `none`.
"""

import os
import platform
import shutil
import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class EngineHook(BuildHookInterface):  # type: ignore[type-arg]
    """Builds the pinned llama.cpp, or finds it in the cache, and adds its folder to the wheel."""

    def dependencies(self) -> list[str]:
        if _kind() == "none":
            return []
        return ["pip"] if shutil.which("cmake") else ["pip", "cmake"]  # pip fetches the source

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if _kind() == "none":
            return
        sys.path.insert(0, self.root)
        from gateway.engines.build import build_engine, native_recipe, portable_recipe
        from gateway.engines.cache import BuildError
        from gateway.engines.sources import pinned_source
        from protocol.launch.engine import PACKAGED_FOLDER

        recipe = portable_recipe() if _kind() == "portable" else native_recipe()
        try:
            folder = build_engine(pinned_source(), recipe)
        except BuildError as error:
            sys.exit(f"slotpool: {error}")
        system = "linux"
        libc, libc_version = platform.libc_ver()
        if recipe.is_portable and libc == "glibc":
            system = f"manylinux_{libc_version.replace('.', '_')}"
        build_data["force_include"][str(folder)] = PACKAGED_FOLDER
        build_data["tag"] = f"py3-none-{system}_{platform.machine()}"
        build_data["pure_python"] = False


def _kind() -> str:
    kind = os.environ.get("SLOTPOOL_BUILD") or "native"
    if kind not in ("native", "portable", "none"):
        sys.exit(f"slotpool: SLOTPOOL_BUILD is {kind!r}; choose from native, portable and none")
    return kind
