"""Choose when a sequence is copied from the device to the shared tiers.

It is *written behind* the work while there is time, or else *written out* when it must leave. Once
other workers can find it, it is *published*.

A copy holds the loop up and leaves a GPU idle, and most prompts never come again. So beside running
tasks, copies get a small share of the time, and a larger one for sequences that are `wanted`: those
that are likely to be continued.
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
from worker.kv.names import BLOCK, MIN_TOKENS, Entry
from worker.kv.stored import StoredSequences
from worker.kv.writing import WriteCost, Writer
from worker.scheduling.pacing import longest_pause
from worker.scheduling.sequence import Phase, Sequence

_SHARE = 0.01  # of the time, for the loop's copying and the threads' writing
_WANTED_SHARE = 0.05  # of the loop's time, for wanted sequences
_SHORT_COPY = 0.03  # seconds; a longer copy waits for an idle loop, a drain or an eviction
_MAX_SAVINGS = 10.0  # seconds of computing that caches have saved, which evictions may spend
_GROWTH = 1.25  # a large whole state is written again only once it is so many times as long
_BLOCK_OVERHEAD = 1.01  # a saved block's size, over that of its tokens


class _TimeBudget:
    """Seconds for copying, which accrue as a share of the time that passes."""

    def __init__(self, share: float, seconds: float = 0.0) -> None:
        self.seconds = seconds
        self._share = share
        self._updated_at = time.monotonic()

    def has_time(self) -> bool:
        now = time.monotonic()
        self.seconds = min(self.seconds + self._share * (now - self._updated_at), _SHORT_COPY)
        self._updated_at = now
        return self.seconds > 0


class Offloader:
    """Keeps the sequences that are due to be written, and has the `Writer` copy them in time."""

    def __init__(
        self,
        device: DeviceTier,
        stored: StoredSequences,
        writer: Writer,
        costs: Costs,
        *,
        writes_batches: bool,
    ) -> None:
        self.is_draining = False  # if so, every sequence will be wanted by another worker
        self._device = device
        self._tiers = stored.tiers
        self._in_blocks = stored.in_blocks
        self._writer = writer
        self._costs = costs
        self._writes_batches = writes_batches
        self._due: dict[Sequence, deque[Entry]] = {}  # with the entries to write, once looked up
        self._deferred: set[Sequence] = set()  # due, but too large to copy beside running tasks
        self._outdated: set[Sequence] = set()  # whole states that grew too little to be rewritten
        self._leaving: set[Sequence] = set()  # those whose eviction has begun
        self._publishing: deque[tuple[Future[None], Sequence]] = deque()
        self._budget = _TimeBudget(_SHARE)
        self._wanted_budget = _TimeBudget(_WANTED_SHARE, _SHORT_COPY)
        self._savings = _SHORT_COPY  # seconds of computing that hits in any tier have saved
        self._shared_savings = _SHORT_COPY  # the same, for hits in the shared tiers
        self._max_pause = longest_pause(costs.step(1))
        self._step_bytes = 0  # written out since the last step
        if stored.tiers and stored.in_blocks:
            buffers.prepare(int(BLOCK * costs.token_bytes * _BLOCK_OVERHEAD))

    @property
    def is_busy(self) -> bool:
        return bool(self._due or self._publishing)

    def schedule(self, sequence: Sequence) -> None:
        """Make a sequence that has grown or ended due, and set the length at which it is next."""
        n = sequence.n_computed
        if self._in_blocks:
            sequence.write_at = n + BLOCK - n % BLOCK
        else:
            sequence.write_at = max(n + BLOCK, int(n * _GROWTH))
        self.cancel(sequence)
        if sequence.is_batch and not self._writes_batches:
            return
        if self._tiers.capacity and sequence.n_reusable >= MIN_TOKENS:
            self._due[sequence] = deque()

    def schedule_outdated(self) -> None:
        """Make the whole states due that had grown too little, as the worker is about to end."""
        for sequence in list(self._outdated):
            self.schedule(sequence)
            self._leaving.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """Copy no more of a sequence."""
        self._due.pop(sequence, None)
        self._deferred.discard(sequence)
        self._outdated.discard(sequence)
        self._leaving.discard(sequence)

    def begin_step(self) -> None:
        self._step_bytes = 0

    def add_savings(self, seconds: float, tier: Tier | None) -> None:
        """Record that a hit in this tier has saved so much computing."""
        self._savings = min(self._savings + seconds, _MAX_SAVINGS)
        if tier is not Tier.DEVICE:
            self._shared_savings = min(self._shared_savings + seconds, _MAX_SAVINGS)

    def write_behind(self, *, idle: bool) -> None:
        """Copy one entry beside running tasks, and otherwise as many as take a short time."""
        is_free = idle or self.is_draining
        deadline = time.monotonic() + (_SHORT_COPY if is_free else 0.0)
        for sequence in list(self._due):
            is_wanted = self._is_wanted(sequence)
            budget = self._wanted_budget if is_wanted else self._budget
            if not (is_free or budget.has_time()) or (sequence in self._deferred and not idle):
                continue
            while sequence in self._due and not self._tiers.is_backlogged:
                if self._defer_if_large(sequence, idle=idle):
                    break
                cost = self._write_next(sequence)
                if not is_free:
                    budget.seconds -= cost.loop if is_wanted else cost.loop + cost.threads
                if time.monotonic() >= deadline:
                    return

    def write_out(self, sequence: Sequence) -> bool:
        """Copy a sequence that must leave the device, for half of the streams' pause a step.

        Return True when no more of it will be copied. Until then, call this once a step.
        """
        if sequence not in self._leaving:
            self.schedule(sequence)  # what was written may be evicted by now, so look again
            if sequence not in self._due or not self._is_worth_writing_out(sequence):
                return True
            self._leaving.add(sequence)
        is_free = self._leaves_for_free(sequence)
        if not self._has_streams:
            self.begin_step()
        while sequence in self._due:
            if self._tiers.is_overloaded:
                return False
            if self._costs.copy_seconds(self._step_bytes) > self._max_pause / 2:
                return False
            cost = self._write_next(sequence)
            self._step_bytes += cost.n_bytes
            if not is_free:
                self._charge(cost)
        return True

    def write_out_now(self, sequence: Sequence) -> None:
        """Copy a sequence whose cells go at once. Beside streams, only half a pause is spent."""
        n_before = self._step_bytes
        self._step_bytes = 0
        while not self.write_out(sequence):
            if self._has_streams or self._tiers.is_overloaded:
                break
        self._step_bytes += n_before

    def is_writing(self, sequence: Sequence, n_tokens: int) -> bool:
        """Whether more than so many of its tokens have left the device and are yet to arrive."""
        return any(
            other.id < 0
            and other.key == sequence.key
            and not published.done()
            and common_prefix(other.tokens.tobytes(), sequence.tokens.tobytes()) > n_tokens
            for published, other in self._publishing
        )

    def is_publishing(self, sequence: Sequence) -> bool:
        return any(other is sequence for _, other in self._publishing)

    def take_published(self) -> Iterator[Sequence]:
        """Yield the ended sequences that have been published since the last call."""
        while self._publishing and self._publishing[0][0].done():
            yield self._publishing.popleft()[1]

    @property
    def _tiers_are_large(self) -> bool:
        """Whether a tier can hold all that the device has. Smaller ones lose entries too early."""
        cells = self._device.cells
        return self._tiers.capacity >= (cells.capacity - cells.free) * self._costs.token_bytes

    @property
    def _has_savings(self) -> bool:
        return (self._savings if self._tiers_are_large else self._shared_savings) > 0

    @property
    def _has_streams(self) -> bool:
        return any(s.phase in (Phase.DECODE, Phase.SAMPLING) for s in self._device.running)

    def _is_wanted(self, sequence: Sequence) -> bool:
        return sequence.wanted and self._tiers_are_large

    def _copy_seconds(self, sequence: Sequence) -> float:
        return self._costs.copy_seconds(self._device.memory.size(sequence.id))

    def _charge(self, cost: WriteCost) -> None:
        """Pay for an eviction's copy from the savings, or else from the budget."""
        if self._has_savings:
            self._savings -= cost.loop
            self._shared_savings = max(self._shared_savings - cost.loop, 0.0)
        else:
            self._budget.seconds -= cost.loop + cost.threads

    def _defer_if_large(self, sequence: Sequence, *, idle: bool) -> bool:
        """Put off a large whole state while tasks run, or until it has grown. Return True if so."""
        if self._in_blocks or self._copy_seconds(sequence) <= _SHORT_COPY:
            return False
        if not idle:
            self._deferred.add(sequence)
            return True
        if self.is_draining or sequence in self._leaving:
            return False
        if sequence.n_reusable >= _GROWTH * self._writer.n_stored(sequence):
            return False
        self.cancel(sequence)
        self._outdated.add(sequence)
        return True

    def _leaves_for_free(self, sequence: Sequence) -> bool:
        """Whether its copy is charged to neither the savings nor the budget."""
        if self.is_draining or self._is_wanted(sequence):
            return True
        return self._copy_seconds(sequence) < _SHARE * self._costs.prefill_seconds(
            0, sequence.n_computed
        )

    def _is_worth_writing_out(self, sequence: Sequence) -> bool:
        is_whole = not self._in_blocks
        stalls = is_whole and self._has_streams and self._copy_seconds(sequence) > self._max_pause
        if stalls and not (sequence.wanted or self.is_draining):
            return False
        return self._leaves_for_free(sequence) or self._has_savings or self._budget.has_time()

    def _write_next(self, sequence: Sequence) -> WriteCost:
        """Copy a due sequence's next entry. After its last, an ended sequence is published."""
        entries = self._due[sequence]
        if not entries:
            missing = self._writer.missing_entries(sequence)
            if missing is None:
                del self._due[sequence]
                return WriteCost()
            entries.extend(missing)
        cost = self._writer.write(sequence, entries.popleft()) if entries else WriteCost()
        if not entries:
            del self._due[sequence]
            if sequence.phase is Phase.CACHED:
                self._publishing.append((self._tiers.when_published(), sequence))
        return cost
