"""What each caller has used of each model, since the start."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gateway.http.caller import Caller
from gateway.pool.request import Job
from protocol.tokens import count

REMOVED_KEYS = 64  # whose totals are still shown


@dataclass(slots=True)
class Totals:
    requests: int = 0
    refusals: int = 0
    prompt_tokens: int = 0  # the cached ones included
    cached_tokens: int = 0
    generated_tokens: int = 0
    waiting_seconds: float = 0.0

    def add(self, jobs: Sequence[Job], now: float, *, refused: bool) -> None:
        """A request that has ended, however it did."""
        started = [job for job in jobs if job.has_started]
        self.requests += 1
        self.refusals += refused
        self.prompt_tokens += sum(count(job.prompt) for job in started)
        self.cached_tokens += sum(job.n_cached for job in started)
        self.generated_tokens += sum(count(job.generated) for job in started)
        if jobs:
            first_slot = min((job.started_at for job in started), default=now)
            self.waiting_seconds += first_slot - jobs[0].request.arrived


UsageRows = Sequence[tuple[str, str, Totals]]  # with the key's name, and the model's


class UsageTable:
    def __init__(self) -> None:
        self._totals: dict[str, defaultdict[str, Totals]] = {}
        self._removed: list[str] = []  # oldest first

    def of(self, name: str, model: str) -> Totals:
        return self._totals.setdefault(name, defaultdict(Totals))[model]

    def seen_by(self, caller: Caller) -> UsageRows:
        return [
            (name, model, totals)
            for name, models in self._totals.items()
            if caller.admin or name == caller.name
            for model, totals in models.items()
        ]

    def keep(self, names: Collection[str]) -> None:
        """Forget all others but the latest, so that editing keys cannot add labels for ever."""
        removed = [n for n in dict.fromkeys([*self._removed, *self._totals]) if n not in names]
        for name in removed[:-REMOVED_KEYS]:
            del self._totals[name]
        self._removed = removed[-REMOVED_KEYS:]
