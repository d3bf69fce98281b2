"""llama-server's `prompt_progress`, which a stream carries on request."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gateway.generation.choices import Choice, prompt_timings
from protocol.results import Progress


class ProgressReports:
    """Turns the progress of one request's prompts into the fields of stream events."""

    def __init__(self, *, timed: bool) -> None:
        self._timed = timed
        self._begun: set[int] = set()

    def fields_for(self, choice: Choice, progress: Progress) -> Iterator[dict[str, Any]]:
        """Yield each event's fields. A choice's first event shows only what was cached."""
        if choice.index not in self._begun:
            self._begun.add(choice.index)
            yield self._fields(choice, replace(progress, n_done=progress.n_cached, seconds=0.0))
        yield self._fields(choice, progress)

    def _fields(self, choice: Choice, progress: Progress) -> dict[str, Any]:
        shown = {
            "total": choice.n_prompt,
            "cache": progress.n_cached,
            "processed": progress.n_done,
            "time_ms": round(progress.seconds * 1000),
        }
        timings = {"timings": prompt_timings(progress)} if self._timed else {}
        return {"prompt_progress": shown, **timings}
