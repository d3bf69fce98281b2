"""Counts what each key has used of each model: in memory for the metrics, and in the store."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from gateway.http.caller import Caller
from gateway.pool.request import Job
from gateway.store import usage
from gateway.store.errors import StoreError
from gateway.store.store import Store
from gateway.store.usage import HOUR, Bucket, Totals
from protocol.tokens import count

REMOVED_KEYS = 64  # so many removed keys still have their totals shown
MAX_USERS = 1000  # of one key in one hour; a client chooses these names, so they need a limit
OTHER_USERS = "(others)"
_FLUSH_SECONDS = 2.0

UsageRows = Sequence[tuple[str, str, Totals]]  # with the key's name, and the model's


def totals_of_jobs(jobs: Sequence[Job]) -> Totals:
    """Return the tokens of those jobs that got a slot."""
    totals = Totals()
    for job in jobs:
        if job.has_started:
            totals.prompt_tokens += count(job.prompt)
            totals.cached_tokens += job.cache.n_cached
            totals.generated_tokens += count(job.generated)
    return totals


class UsageTable:
    """The totals since the server started, and those that the store has yet to get."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._totals: dict[str, defaultdict[str, Totals]] = {}  # by a key's name, and by model
        self._removed: list[str] = []  # oldest first
        self._unsaved: defaultdict[Bucket, Totals] = defaultdict(Totals)
        self._unconfirmed: dict[Bucket, Totals] = {}  # the last save, until the store confirms it
        self._n_saves = 0
        self._saving = asyncio.Lock()
        self._hour = 0
        self._users: defaultdict[str, set[str]] = defaultdict(set)  # of that hour, by owner

    def add(self, caller: Caller, user: str, model: str, totals: Totals) -> None:
        self._totals.setdefault(caller.name, defaultdict(Totals))[model].add(totals)
        if self._store.is_enabled:
            self._unsaved[self._find_bucket(caller.owner, user, model)].add(totals)

    def add_request(
        self, caller: Caller, user: str, model: str, *, refused: bool, waiting_seconds: float = 0.0
    ) -> None:
        """Count a request that has ended, however it did."""
        totals = Totals(requests=1, refusals=1 if refused else 0, waiting_seconds=waiting_seconds)
        self.add(caller, user, model, totals)

    def add_jobs(self, caller: Caller, model: str, user: str, jobs: Sequence[Job]) -> None:
        self.add(caller, user, model, totals_of_jobs(jobs))

    def seen_by(self, caller: Caller) -> UsageRows:
        """Return the caller's own rows since the start, or for an admin all of them."""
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

    async def save(self) -> None:
        """Add the new totals to the store's. After a StoreError they wait for the next call."""
        await asyncio.shield(self._save())

    async def save_for_ever(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            with suppress(StoreError):
                await self.save()

    async def _save(self) -> None:
        async with self._saving:
            await self._write_unconfirmed()
            self._unconfirmed = self._unsaved
            self._unsaved = defaultdict(Totals)
            self._n_saves += 1
            await self._write_unconfirmed()

    async def _write_unconfirmed(self) -> None:
        """Write the last save under its number, as a failed write may have been only late."""
        if self._unconfirmed:
            add = partial(usage.add, node_id=self._store.node_id, number=self._n_saves)
            await self._store.write(partial(add, buckets=self._unconfirmed))
            self._unconfirmed = {}

    def _find_bucket(self, owner: str, user: str, model: str) -> Bucket:
        hour = int(time.time()) // HOUR * HOUR
        if hour != self._hour:
            self._hour = hour
            self._users.clear()
        users = self._users[owner]
        if len(users) < MAX_USERS:
            users.add(user)
        if user not in users:
            user = OTHER_USERS
        return Bucket(hour, owner, user.encode(errors="replace"), model)
