"""Stops this process from running code that is not part of an installed library."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

_CODE_SUFFIXES = (".py", ".pyc", ".so")
# Python's audit events, and what each would do.
_REFUSED_EVENTS = {
    "pickle.find_class": "load a pickle",
    "socket.connect": "use the network",
    "socket.getaddrinfo": "use the network",
    "subprocess.Popen": "start a program",
    "os.exec": "start a program",
    "os.posix_spawn": "start a program",
    "os.system": "start a program",
}


def refuse(action: str) -> NoReturn:
    # Libraries that only probe their surroundings expect an OSError, and carry on.
    raise PermissionError(f"slotpool does not let the converter {action}")


def install_guard(trusted: Iterable[str], untrusted: Iterable[str]) -> None:
    """Refuse pickles, programs, the network, and code from outside the trusted folders.

    Either kind of folder may lie in the other, so the nearest one above a file decides.
    Python has no way to remove an audit hook.
    """
    trust = {_normalize(folder): True for folder in trusted}
    trust |= {_normalize(folder): False for folder in untrusted}

    def check_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _REFUSED_EVENTS:
            refuse(_REFUSED_EVENTS[event])
        if file := _code_file(event, arguments):
            verdicts = (trust[folder] for folder in _normalize(file).parents if folder in trust)
            if not next(verdicts, False):
                refuse(f"run {file}")

    sys.addaudithook(check_event)


def _code_file(event: str, arguments: tuple[Any, ...]) -> str | None:
    """Return the file from which an event is about to read or run code, if any."""
    if event == "open" and not isinstance(arguments[0], int):
        file = os.fsdecode(arguments[0])
        return file if file.endswith(_CODE_SUFFIXES) else None
    if event == "exec":  # Generated code, such as a dataclass's, names no real file.
        file = getattr(arguments[0], "co_filename", "")
        return file if os.path.isfile(file) else None  # noqa: PTH113 (pathlib raises on long names)
    if event == "import" and arguments[1]:  # a native module
        return str(arguments[1])
    return None


def _normalize(path: str) -> Path:
    # Links are not followed, as some installers fill site-packages with them.
    return Path(os.path.abspath(path))  # noqa: PTH100
