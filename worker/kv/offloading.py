"""From the device to the shared tiers: behind the work while there is time, or else on eviction.

A copy holds the loop up, and most prompts never come again. So beside running tasks, a sequence
that has not shown that it will be wanted is copied only within a small share of the time.
"""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from protocol.costs import Costs
from protocol.tokens import common_prefix
from worker import buffers
from worker.kv.checkpoints import Checkpoints
from worker.kv.device import DeviceTier
from worker.kv.matching import SHORTEST
from worker.kv.names import BLOCK, Entry, checkpoint_of
from worker.kv.stored import StoredSequences
from worker.scheduling.sequence import Phase, Sequence

_SHARE = 0.01  # of the time, for the loop's copying and the threads' writing
_PAUSE = 0.03  # seconds; a longer copy waits for an idle loop, a drain or an eviction
_MOST_SAVED = 10.0  # seconds of computing that caches have saved, which evictions may spend


class _Cost(NamedTuple):
    """In seconds."""

    loop: float = 0.0
    threads: float = 0.0


class Offloader:
    def __init__(
        self, device: DeviceTier, stored: StoredSequences, checkpoints: Checkpoints, costs: Costs
    ) -> None:
        self._device, self._stored, self._tiers = device, stored, stored.tiers
        self._checkpoints, self._costs = checkpoints, costs
        self._due: dict[Sequence, deque[Entry]] = {}  # with its blocks to go, once looked up
        self._put_off: set[Sequence] = set()  # those of them that would take too long
        self._publishing: deque[tuple[Future[None], Sequence]] = deque()
        self._credit, self._saved, self._since = 0.0, _PAUSE, time.monotonic()
        if stored.tiers and stored.in_parts:
            buffers.prepare(BLOCK * costs.token_bytes)
        self.hurries = False
        """Whether every sequence will be wanted elsewhere."""

    @property
    def is_busy(self) -> bool:
        return bool(self._due or self._publishing)

    def note(self, sequence: Sequence) -> None:
        """It has grown, or ended. A whole state is written again only once it is much longer."""
        n = sequence.n_computed
        more = BLOCK - n % BLOCK if self._stored.in_parts else max(BLOCK, n // 4)
        sequence.write_at = n + more
        if self._tiers.capacity and sequence.n_reusable >= SHORTEST:
            self._due[sequence] = deque()
            self._put_off.discard(sequence)

    def forget(self, sequence: Sequence) -> None:
        self._due.pop(sequence, None)
        self._put_off.discard(sequence)

    def earn(self, seconds: float) -> None:
        """A cache has saved so much computing."""
        self._saved = min(self._saved + seconds, _MOST_SAVED)

    def write_behind(self, *, idle: bool) -> None:
        """Beside running tasks, one block or one short state."""
        if not self._due:
            return
        deadline, free = self._accrue() + _PAUSE * (idle or self.hurries), idle or self.hurries
        for sequence in [*self._due]:
            owed = not (free or sequence.wanted)
            if (owed and self._credit <= 0) or (sequence in self._put_off and not idle):
                continue
            while sequence in self._due and not self._tiers.is_backlogged:
                if not (idle or self._stored.in_parts) and self._seconds(sequence) > _PAUSE:
                    self._put_off.add(sequence)
                    break
                self._credit -= owed * sum(self._write_next(sequence))
                if time.monotonic() >= deadline:
                    return

    def evict(self, sequence: Sequence) -> None:
        """Its cells are about to go. What was written may be evicted by now, so look again."""
        self._accrue()
        self.note(sequence)
        if sequence not in self._due:
            return
        cheap = self._seconds(sequence) < _SHARE * self._costs.computing(0, sequence.n_computed)
        owed, on_savings = not (cheap or self.hurries or sequence.wanted), self._saved > 0
        if owed and not on_savings and self._credit <= 0:
            return
        while sequence in self._due and not self._tiers.is_swamped:
            cost = self._write_next(sequence)
            self._saved -= owed * on_savings * cost.loop
            self._credit -= owed * (not on_savings) * sum(cost)

    def is_writing(self, sequence: Sequence, n_tokens: int) -> bool:
        """Whether more than so many of its tokens have left the device and are yet to arrive."""
        return any(
            other.id < 0
            and other.key == sequence.key
            and not done.done()
            and common_prefix(other.tokens.tobytes(), sequence.tokens.tobytes()) > n_tokens
            for done, other in self._publishing
        )

    def is_publishing(self, sequence: Sequence) -> bool:
        return any(other is sequence for _, other in self._publishing)

    def published(self) -> Iterator[Sequence]:
        """Ended sequences that any worker of this host can now load."""
        while self._publishing and self._publishing[0][0].done():
            yield self._publishing.popleft()[1]

    def _accrue(self) -> float:
        now = time.monotonic()
        self._credit, self._since = min(self._credit + _SHARE * (now - self._since), _PAUSE), now
        return now

    def _seconds(self, sequence: Sequence) -> float:
        return self._costs.copying(self._device.memory.size(sequence.id))

    def _write_next(self, sequence: Sequence) -> _Cost:
        entries, cost = self._due[sequence] or self._plan(sequence), _Cost()
        if entries:
            cost = self._write(sequence, entries.popleft())
        if entries:
            self._due[sequence] = entries
            return cost
        self.forget(sequence)
        if entries is not None and sequence.phase is Phase.CACHED:
            self._publishing.append((self._tiers.published(), sequence))
        return cost

    def _plan(self, sequence: Sequence) -> deque[Entry] | None:
        """What the tiers lack of it. None if it is not to be stored."""
        stored, n, n_cells = (
            self._stored,
            sequence.n_reusable,
            self._device.cells.lengths[sequence.id],
        )
        if not stored.in_parts and n_cells != n:  # shifted, or with a draft's cells
            return None
        if stored.in_parts and sequence.phase is not Phase.CACHED:
            n -= n % BLOCK
        if n < SHORTEST:
            return None
        n_bytes = self._device.memory.size(sequence.id) * n // n_cells
        entries = stored.entries(sequence, n)
        if not self._costs.worth_copying(2 * n_bytes, 2 * len(entries), 0, n):
            return None
        fitting = [each for each in entries if n_bytes * each.end <= self._tiers.capacity * n]
        lacking = self._tiers.lacking(fitting)
        if lacking == entries[-1:]:
            known = stored.longest(sequence.key, sequence.tokens[:n].tobytes(), entries[-1].start)
            pays = stored.in_parts or self._costs.worth_copying(n_bytes, 1, known.usable, n)
            if known.usable > n - (1 if pays else SHORTEST):
                self._tiers.renew(known.parts[-1].entry)
                return deque()
        if fitting and not lacking:
            self._tiers.renew(fitting[-1])
        return deque(lacking) if fitting else None

    def _write(self, sequence: Sequence, entry: Entry) -> _Cost:
        device, saved = self._device, self._costs.computing(entry.start, entry.end)
        device.memory.wait()
        started = time.thread_time()
        if self._stored.in_parts:
            state = device.save_part(sequence.id, entry.start, entry.end)
        else:
            state = device.memory.save(sequence.id)
        copying = max(time.thread_time() - started, self._costs.copying(len(state)))
        self._tiers.write(entry, state, saved)
        own = self._checkpoints.of(sequence)
        for each in own[:1] + own[1:][-2:]:  # the end of the system prompt, and the latest
            worth = saved * len(each.state) / len(state)
            self._tiers.write(checkpoint_of(entry, each.position), each.state, worth)
        return _Cost(copying, len(state) * self._tiers.write_seconds)
