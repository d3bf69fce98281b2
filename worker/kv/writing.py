"""Which entries of a sequence the shared tiers lack, and the copy of one of them."""

import time
from typing import NamedTuple

from protocol.costs import Costs
from worker.engine.interface import Capabilities, SavedState
from worker.kv.checkpoints import Checkpoint, Checkpoints
from worker.kv.device import DeviceTier
from worker.kv.names import BLOCK, SHORTEST, Entry, checkpoint_of
from worker.kv.shared import Write
from worker.kv.stored import StoredSequences
from worker.scheduling.sequence import Phase, Sequence


class WriteCost(NamedTuple):
    loop: float = 0.0  # seconds
    threads: float = 0.0  # seconds
    n_bytes: int = 0


class Writer:
    """Plans and makes the copies. The `Offloader` chooses their time."""

    def __init__(
        self,
        device: DeviceTier,
        stored: StoredSequences,
        checkpoints: Checkpoints,
        costs: Costs,
        capabilities: Capabilities,
    ) -> None:
        self._device, self._stored, self._tiers = device, stored, stored.tiers
        self._checkpoints, self._costs, self._capabilities = checkpoints, costs, capabilities

    def lacking(self, sequence: Sequence) -> list[Entry] | None:
        """Return the entries to write, in order, or None if the sequence is not to be stored."""
        n = self._storable(sequence)
        if n < SHORTEST:
            return None
        n_cells = self._device.cells.lengths[sequence.id]
        n_bytes = self._device.memory.size(sequence.id) * n // n_cells
        entries = self._stored.entries(sequence, n)
        if not self._costs.worth_copying(2 * n_bytes, 2 * len(entries), 0, n):
            return None
        fitting = [each for each in entries if n_bytes * each.end <= self._tiers.capacity * n]
        if self._stored.in_blocks and not self._capabilities.rewinds:
            fitting = self._with_checkpoints(sequence, fitting)
        if not fitting:
            return None
        lacking = self._tiers.lacking(fitting, persists=sequence.persists)
        if not lacking:
            self._tiers.renew(fitting[-1])
        elif lacking == entries[-1:] and self._is_covered(sequence, lacking[0], n_bytes):
            return []
        return lacking

    def n_stored(self, sequence: Sequence) -> int:
        """Return how many of its tokens the tiers can give back."""
        tokens = sequence.tokens[: sequence.n_reusable].tobytes()
        return self._stored.longest(sequence.key, tokens).usable

    def write(self, sequence: Sequence, entry: Entry) -> WriteCost:
        """Copy one entry off the device, and queue it for the tiers."""
        self._device.memory.wait()
        started = time.thread_time()
        state = self._state_of(sequence, entry)
        if state is None:
            return WriteCost()
        copying = max(time.thread_time() - started, self._costs.copying(len(state)))
        if entry.tokens:
            saved = self._costs.computing(entry.start, entry.end)
        else:  # blocks are of no use without it, so each of its bytes is worth as much as theirs
            n_tokens = len(state) / max(self._costs.token_bytes, 1)
            saved = n_tokens * self._costs.computing(entry.start, entry.start + 1)
        writes = [Write(entry, state, saved)]
        for each in [] if self._stored.in_blocks else self._worth_storing(sequence):
            partial = each.read(self._device.memory)
            worth = saved * len(partial) / len(state)
            writes.append(Write(checkpoint_of(entry, each.position), partial, worth))
        self._tiers.write(*writes, persists=sequence.persists)
        return WriteCost(copying, len(state) * self._tiers.write_seconds, len(state))

    def _storable(self, sequence: Sequence) -> int:
        """Return how many of its tokens can be stored now."""
        n = sequence.n_reusable
        if not self._stored.in_blocks:
            return n if self._ends_at(sequence, n) else 0
        if not self._capabilities.rewinds:
            return max(self._checkpoint_positions(sequence), default=0)
        return n if sequence.phase is Phase.CACHED else n - n % BLOCK

    def _ends_at(self, sequence: Sequence, n: int) -> bool:
        """It does not if it was shifted, or has a draft's cells."""
        return self._device.cells.lengths[sequence.id] == n

    def _checkpoint_positions(self, sequence: Sequence) -> list[int]:
        """An ended sequence is itself a checkpoint."""
        positions = {each.position for each in self._worth_storing(sequence)}
        if sequence.phase is Phase.CACHED and self._ends_at(sequence, sequence.n_reusable):
            positions.add(sequence.n_reusable)
        return sorted(positions)

    def _worth_storing(self, sequence: Sequence) -> list[Checkpoint]:
        """The first, as it most likely ends a system prompt; its fork; and the latest two."""
        own = self._checkpoints.of(sequence)
        ends = own[:1] + own[-2:]
        return [each for each in own if each in ends or each.position == sequence.fork]

    def _with_checkpoints(self, sequence: Sequence, blocks: list[Entry]) -> list[Entry]:
        """Put each checkpoint after the block in which it lies, and end with the last one."""
        positions, entries = self._checkpoint_positions(sequence), list[Entry]()
        for block in blocks:
            entries.append(block)
            entries += [checkpoint_of(block, n) for n in positions if block.start < n <= block.end]
        while entries and entries[-1].tokens:
            entries.pop()
        return entries

    def _is_covered(self, sequence: Sequence, last: Entry, n_bytes: int) -> bool:
        """Whether another entry has all that this last one would add, or nearly all."""
        known = self._stored.longest(
            sequence.key, sequence.tokens[: last.end].tobytes(), last.start
        )
        pays = self._stored.in_blocks or self._costs.worth_copying(
            n_bytes, 1, known.usable, last.end
        )
        if known.usable <= last.end - (1 if pays else SHORTEST):
            return False
        self._tiers.renew(known.parts[-1].entry)
        return True

    def _state_of(self, sequence: Sequence, entry: Entry) -> SavedState | None:
        """None for a checkpoint that has been dropped since it was planned."""
        memory = self._device.memory
        if not self._stored.in_blocks:
            return memory.save(sequence.id)
        if entry.tokens:
            return self._device.save_block(sequence.id, entry.start, entry.end)
        for each in self._checkpoints.of(sequence):
            if each.position == entry.start:
                return each.read(memory)
        if sequence.phase is Phase.CACHED and self._ends_at(sequence, entry.start):
            return memory.save(sequence.id, partial=True)
        return None
