"""Check that a build's libraries export every function that slotpool calls.

A missing one would otherwise show only when its feature is first used.
"""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from scripts import native

_ENGINE = native.CONSTRAINTS.parent / "worker/engine"
_CALLS = (  # each pattern, with what comes before the name that it finds
    (r"\bllama_cpp\.(llama_\w+)\(", ""),
    (r"\bmtmd(?:_cpp)?\.(mtmd_\w+)\(", ""),
    (r'"(_Z\w+|llama_sampler_init)"', ""),
    (r'\bggml\(\s*"(\w+)"', "ggml_"),
)
# These are called to make a value.
_TYPES = """
    llama_batch llama_embd llama_log_callback llama_sampler_chain_params llama_token_data_array
    mtmd_input_part
"""


def called_symbols() -> set[str]:
    source = "".join(path.read_text() for path in _ENGINE.glob("*.py"))
    names = {prefix + name for pattern, prefix in _CALLS for name in re.findall(pattern, source)}
    return names - {*_TYPES.split()}


def exported_symbols(libraries: Iterable[Path]) -> set[str]:
    listed = native.output_of("nm", "--dynamic", "--defined-only", "-j", *map(str, libraries))
    return set(listed.split())


def check_symbols(folder: Path) -> None:
    called = called_symbols()
    if missing := sorted(called - exported_symbols(folder.glob("lib*.so"))):
        sys.exit(f"The libraries in {folder} lack {', '.join(missing)}.")
    print(f"The libraries export all {len(called)} functions that slotpool calls.")
