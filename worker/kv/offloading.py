"""When a sequence is copied from the device to the shared tiers.

It is written behind the work while there is time, or else when it must leave. A copy holds the loop
up and leaves a GPU idle, and most prompts never come again. So beside running tasks, copies get a
small share of the time, and a larger one for sequences that have shown that they will be wanted.
"""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

from protocol.costs import Costs
from protocol.results import Tier
from protocol.tokens import common_prefix
from worker import buffers
from worker.kv.device import DeviceTier
from worker.kv.names import BLOCK, SHORTEST, Entry
from worker.kv.stored import StoredSequences
from worker.kv.writing import WriteCost, Writer
from worker.scheduling.pacing import longest_pause
from worker.scheduling.sequence import Phase, Sequence

_SHARE = 0.01  # of the time, for the loop's copying and the threads' writing
_WANTED_SHARE = 0.05  # of the loop's time, for the sequences that will be wanted
_SHORT_COPY = 0.03  # seconds; a longer one waits for an idle loop, a drain or an eviction
_MOST_SAVED = 10.0  # seconds of computing that caches have saved, which evictions may spend
_GROWTH = 1.25  # a large whole state is written again only once it is so many times as long
_BLOCK_OVERHEAD = 1.01  # of a saved block, beyond its tokens' bytes


class _Allowance:
    """Seconds that accrue as a share of the time that passes."""

    def __init__(self, share: float, seconds: float = 0.0) -> None:
        self._share, self.seconds, self._since = share, seconds, time.monotonic()

    def is_left(self) -> bool:
        now = time.monotonic()
        self.seconds = min(self.seconds + self._share * (now - self._since), _SHORT_COPY)
        self._since = now
        return self.seconds > 0


class Offloader:
    def __init__(
        self, device: DeviceTier, stored: StoredSequences, writer: Writer, costs: Costs
    ) -> None:
        self._device, self._tiers, self._in_blocks = device, stored.tiers, stored.in_blocks
        self._writer, self._costs = writer, costs
        self._due: dict[Sequence, deque[Entry]] = {}  # with its entries to go, once looked up
        self._put_off: set[Sequence] = set()  # those of them that would take too long
        self._outdated: set[Sequence] = set()  # whole states that are not written again yet
        self._leaving: set[Sequence] = set()  # whose eviction has begun
        self._publishing: deque[tuple[Future[None], Sequence]] = deque()
        self._for_any = _Allowance(_SHARE)
        self._for_wanted = _Allowance(_WANTED_SHARE, _SHORT_COPY)
        self._saved = _SHORT_COPY  # by caches in any tier
        self._saved_by_tiers = _SHORT_COPY  # by those in the shared ones
        self._pause = longest_pause(costs.step(1))
        self._step_bytes = 0  # that have been written out since the last step
        if stored.tiers and stored.in_blocks:
            buffers.prepare(int(BLOCK * costs.token_bytes * _BLOCK_OVERHEAD))
        self.hurries = False
        """Whether every sequence will be wanted elsewhere."""

    @property
    def is_busy(self) -> bool:
        return bool(self._due or self._publishing)

    def note(self, sequence: Sequence) -> None:
        """It has grown, or ended."""
        n = sequence.n_computed
        if self._in_blocks:
            sequence.write_at = n + BLOCK - n % BLOCK
        else:
            sequence.write_at = max(n + BLOCK, int(n * _GROWTH))
        self.forget(sequence)
        if self._tiers.capacity and sequence.n_reusable >= SHORTEST:
            self._due[sequence] = deque()

    def note_outdated(self) -> None:
        """Write the whole states that had grown too little, as the worker is about to end."""
        for sequence in [*self._outdated]:
            self.note(sequence)
            self._leaving.add(sequence)

    def forget(self, sequence: Sequence) -> None:
        self._due.pop(sequence, None)
        for marked in (self._put_off, self._outdated, self._leaving):
            marked.discard(sequence)

    def begin_step(self) -> None:
        self._step_bytes = 0

    def earn(self, seconds: float, tier: Tier | None) -> None:
        """A cache in this tier has saved so much computing."""
        self._saved = min(self._saved + seconds, _MOST_SAVED)
        if tier is not Tier.DEVICE:
            self._saved_by_tiers = min(self._saved_by_tiers + seconds, _MOST_SAVED)

    def write_behind(self, *, idle: bool) -> None:
        """Copy one entry beside running tasks, and otherwise as many as take a short time."""
        is_free = idle or self.hurries
        deadline = time.monotonic() + (_SHORT_COPY if is_free else 0.0)
        for sequence in [*self._due]:
            is_wanted = self._is_wanted(sequence)
            allowance = self._for_wanted if is_wanted else self._for_any
            if not (is_free or allowance.is_left()) or (sequence in self._put_off and not idle):
                continue
            while sequence in self._due and not self._tiers.is_backlogged:
                if self._waits(sequence, idle=idle):
                    break
                cost = self._write_next(sequence)
                if not is_free:
                    allowance.seconds -= cost.loop if is_wanted else cost.loop + cost.threads
                if time.monotonic() >= deadline:
                    return

    def write_out(self, sequence: Sequence) -> bool:
        """Copy a sequence that must leave the device, for half of the streams' pause a step.

        Returns True when no more of it will be copied. Until then, call it once a step.
        """
        if sequence not in self._leaving:
            self.note(sequence)  # what was written may be evicted by now, so look again
            if sequence not in self._due or not self._is_worth_writing_out(sequence):
                return True
            self._leaving.add(sequence)
        is_free = self._leaves_for_free(sequence)
        if not self._has_streams:
            self.begin_step()
        while sequence in self._due:
            if self._tiers.is_swamped or self._costs.copying(self._step_bytes) > self._pause / 2:
                return False
            cost = self._write_next(sequence)
            self._step_bytes += cost.n_bytes
            if not is_free and self._has_savings:
                self._saved -= cost.loop
                self._saved_by_tiers = max(self._saved_by_tiers - cost.loop, 0.0)
            elif not is_free:
                self._for_any.seconds -= cost.loop + cost.threads
        return True

    def evict(self, sequence: Sequence) -> None:
        """Its cells go now. Beside streams, what half a pause cannot copy is lost."""
        n_before, self._step_bytes = self._step_bytes, 0
        while not self.write_out(sequence):
            if self._has_streams or self._tiers.is_swamped:
                break
        self._step_bytes += n_before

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

    @property
    def _tiers_are_large(self) -> bool:
        """Smaller tiers than the device's cache would lose most entries before they are needed."""
        cells = self._device.cells
        return self._tiers.capacity >= (cells.capacity - cells.free) * self._costs.token_bytes

    @property
    def _has_savings(self) -> bool:
        return (self._saved if self._tiers_are_large else self._saved_by_tiers) > 0

    @property
    def _has_streams(self) -> bool:
        return any(s.phase in (Phase.DECODE, Phase.SAMPLING) for s in self._device.running)

    def _is_wanted(self, sequence: Sequence) -> bool:
        return sequence.wanted and self._tiers_are_large

    def _seconds(self, sequence: Sequence) -> float:
        return self._costs.copying(self._device.memory.size(sequence.id))

    def _waits(self, sequence: Sequence, *, idle: bool) -> bool:
        """Whether it is a large whole state that is not to be written now. If so, it is marked."""
        if self._in_blocks or self._seconds(sequence) <= _SHORT_COPY:
            return False
        if not idle:
            self._put_off.add(sequence)
            return True
        if self.hurries or sequence in self._leaving:
            return False
        if sequence.n_reusable >= _GROWTH * self._writer.n_stored(sequence):
            return False
        self.forget(sequence)
        self._outdated.add(sequence)
        return True

    def _leaves_for_free(self, sequence: Sequence) -> bool:
        """Whether its copy is charged to no allowance."""
        if self.hurries or self._is_wanted(sequence):
            return True
        return self._seconds(sequence) < _SHARE * self._costs.computing(0, sequence.n_computed)

    def _is_worth_writing_out(self, sequence: Sequence) -> bool:
        stalls = not self._in_blocks and self._has_streams and self._seconds(sequence) > self._pause
        if stalls and not (sequence.wanted or self.hurries):
            return False
        return self._leaves_for_free(sequence) or self._has_savings or self._for_any.is_left()

    def _write_next(self, sequence: Sequence) -> WriteCost:
        entries = self._due[sequence]
        if not entries:
            lacking = self._writer.lacking(sequence)
            if lacking is None:
                del self._due[sequence]
                return WriteCost()
            entries.extend(lacking)
        cost = self._writer.write(sequence, entries.popleft()) if entries else WriteCost()
        if not entries:
            del self._due[sequence]
            if sequence.phase is Phase.CACHED:
                self._publishing.append((self._tiers.published(), sequence))
        return cost
