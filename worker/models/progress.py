"""Progress bars on stderr."""

import sys
from typing import Any, NoReturn

from tqdm import tqdm


def progress_bar(**options: Any) -> "tqdm[NoReturn]":
    """A bar that counts bytes. It redraws rarely when stderr is a log and not a terminal."""
    interval = 0.1 if sys.stderr.isatty() else 5.0
    defaults: dict[str, Any] = {"unit": "B", "unit_scale": True, "mininterval": interval}
    return tqdm(**(defaults | options))
