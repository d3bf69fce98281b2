"""Counts what each key has used of each model, since the server started."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gateway.http.caller import Caller
from gateway.pool.request import Job
from protocol.tokens import count

REMOVED_KEYS = 64  # so many removed keys still have their totals shown


@dataclass(slots=True)
class Totals:
    """What one key has used of one model."""

    requests: int = 0
    refusals: int = 0
    prompt_tokens: int = 0  # the cached ones included
    cached_tokens: int = 0
    generated_tokens: int = 0
    waiting_seconds: float = 0.0

    def add_request(self, *, refused: bool) -> None:
        """Count a request that has ended, however it did."""
        self.requests += 1
        if refused:
            self.refusals += 1

    def add_jobs(self, jobs: Sequence[Job]) -> None:
        """Count the tokens of one request's jobs, and its wait for a first slot."""
        if not jobs:
            return
        first_slot_at = time.monotonic()
        for job in jobs:
            if job.timings.started_at is not None:
                first_slot_at = min(first_slot_at, job.timings.started_at)
                self.prompt_tokens += count(job.prompt)
                self.cached_tokens += job.cache.n_cached
                self.generated_tokens += count(job.generated)
        self.waiting_seconds += first_slot_at - jobs[0].request.arrived_at


UsageRows = Sequence[tuple[str, str, Totals]]  # with the key's name, and the model's


class UsageTable:
    """The totals, by a key's name and by model."""

    def __init__(self) -> None:
        self._totals: dict[str, defaultdict[str, Totals]] = {}
        self._removed: list[str] = []  # oldest first

    def of(self, name: str, model: str) -> Totals:
        return self._totals.setdefault(name, defaultdict(Totals))[model]

    def add_jobs(self, name: str, model: str, jobs: Sequence[Job]) -> None:
        self.of(name, model).add_jobs(jobs)

    def seen_by(self, caller: Caller) -> UsageRows:
        """Return the caller's own rows, or for an admin all of them."""
        return [
            (name, model, totals)
            for name, models in self._totals.items()
            if caller.admin or name == caller.name
            for model, totals in models.items()
        ]

    def forget_removed_keys(self, names: Collection[str]) -> None:
        """Forget keys that are not in `names`, but for those that were removed last.

        Otherwise editing the keys would add metric labels without end.
        """
        removed = [n for n in dict.fromkeys([*self._removed, *self._totals]) if n not in names]
        for name in removed[:-REMOVED_KEYS]:
            del self._totals[name]
        self._removed = removed[-REMOVED_KEYS:]
