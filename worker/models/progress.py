"""Progress bars for downloads and conversions."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from tqdm import tqdm


def progress_bar(**options: Any) -> "tqdm[NoReturn]":
    """Return a bar that counts bytes. It redraws rarely when stderr is not a terminal."""
    interval = 0.1 if sys.stderr.isatty() else 5.0
    defaults: dict[str, Any] = {"unit": "B", "unit_scale": True, "mininterval": interval}
    return tqdm(**(defaults | options))


def reporting_bar(report: Callable[[int, int], None]) -> Callable[..., "tqdm[NoReturn]"]:
    """Return a stand-in for tqdm that draws nothing, and calls `report(done, total)` instead."""

    class Reporting(tqdm):  # type: ignore[type-arg]
        def display(self, *_: Any, **__: Any) -> None:
            report(int(self.n), int(self.total or 0))

    return partial(Reporting, leave=False, mininterval=0.25)
