"""Starts the converter's process, and reads its progress and its error."""

import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from worker.parent import PARENT_VARIABLE

_PROGRESS = re.compile(r"Writing: +(\d+)%")
_ERROR_PREFIX = f"<{logging.ERROR}>"
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_MODULES_CACHE": os.devnull,  # transformers copies a repository's code there to import it
    "PYTHONIOENCODING": "utf-8",
}


def run_converter(
    command: Sequence[str], origin: Path, scratch: Path, progress: Callable[[int], None]
) -> str | None:
    """Run the converter's command line, and return why it failed, or None if it did not.

    `origin` is the folder of the checkpoint's own files. `progress` is given a percentage.
    """
    error = ""
    last_line = ""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "worker.models.upstream.child", str(origin), *command],
        cwd=scratch,
        env=os.environ | _ENVIRONMENT | {PARENT_VARIABLE: str(os.getpid())},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as child:
        try:
            for line in child.stdout or ():
                if match := _PROGRESS.match(line):
                    progress(int(match[1]))
                if _ERROR_PREFIX in line:  # It may follow a progress bar on the same line.
                    error = line.partition(_ERROR_PREFIX)[2].strip()
                last_line = line.strip() or last_line
            status = child.wait()
        finally:
            child.kill()
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    if status < 0:
        return f"it crashed ({signal.strsignal(-status)})"
    if status > 0:
        return (error or last_line or f"exit status {status}")[:300]
    return None
