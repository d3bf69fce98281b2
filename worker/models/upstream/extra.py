"""Checks for the `convert` extra, which holds the packages that the converter imports."""

import shlex
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_MODULES = ("torch", "transformers", "sentencepiece")


def has_extra() -> bool:
    return all(find_spec(module) for module in _MODULES)


def install_command() -> str:
    """Return the command that adds the extra to this Python.

    No package index has slotpool, so pip knows the name only if it is installed.
    """
    is_installed = any(metadata.distributions(name="slotpool"))
    project = "slotpool" if is_installed else Path(__file__).parents[3]
    return shlex.join([sys.executable, "-m", "pip", "install", f"{project}[convert]"])
