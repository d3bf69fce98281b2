"""Find the entries of a sequence that the shared tiers lack, and copy them off the device."""

import time
from typing import NamedTuple

from protocol.costs import Costs
from worker.engine.interface import Capabilities, SavedState
from worker.kv.checkpoints import Checkpoint, Checkpoints
from worker.kv.device import DeviceTier
from worker.kv.names import BLOCK, MIN_TOKENS, Entry, checkpoint_of
from worker.kv.shared import Write
from worker.kv.stored import StoredSequences
from worker.scheduling.sequence import Phase, Sequence


class WriteCost(NamedTuple):
    """What copying one entry has cost."""

    loop: float = 0.0  # seconds of the loop's time
    threads: float = 0.0  # seconds of the writer threads' time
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
        self._device = device
        self._stored = stored
        self._tiers = stored.tiers
        self._checkpoints = checkpoints
        self._costs = costs
        self._capabilities = capabilities

    def missing_entries(self, sequence: Sequence) -> list[Entry] | None:
        """Return the entries to write, in order, or None if the sequence is not to be stored."""
        n = self._n_storable(sequence)
        if n < MIN_TOKENS:
            return None
        n_cells = self._device.cells.lengths[sequence.id]
        n_bytes = self._device.memory.size(sequence.id) * n // n_cells
        entries = self._stored.entries(sequence, n)
        if not self._costs.worth_copying(2 * n_bytes, 2 * len(entries), 0, n):  # out, and back in
            return None
        fitting = [each for each in entries if n_bytes * each.end <= self._tiers.capacity * n]
        if self._stored.in_blocks and not self._capabilities.rewinds:
            fitting = self._with_checkpoints(sequence, fitting)
        if not fitting:
            return None
        missing = self._tiers.missing(fitting, persists=sequence.persists)
        if not missing:
            self._tiers.renew(fitting[-1])
        elif missing == entries[-1:] and self._renew_substitute(sequence, missing[0], n_bytes):
            return []
        return missing

    def n_stored(self, sequence: Sequence) -> int:
        """Return how many of a sequence's tokens the tiers can give back."""
        tokens = sequence.tokens[: sequence.n_reusable].tobytes()
        return self._stored.longest_prefix(sequence.key, tokens).usable

    def write(self, sequence: Sequence, entry: Entry) -> WriteCost:
        """Copy one entry off the device, and queue it for the tiers."""
        self._device.memory.wait()
        started = time.thread_time()
        state = self._save_entry(sequence, entry)
        if state is None:
            return WriteCost()
        copy_seconds = max(time.thread_time() - started, self._costs.copy_seconds(len(state)))
        if entry.is_checkpoint:  # blocks are of no use without it, so its bytes are worth as much
            n_tokens = len(state) / max(self._costs.token_bytes, 1)
            seconds_saved = n_tokens * self._costs.prefill_seconds(entry.start, entry.start + 1)
        else:
            seconds_saved = self._costs.prefill_seconds(entry.start, entry.end)
        writes = [Write(entry, state, seconds_saved)]
        if not self._stored.in_blocks:  # a whole state takes its checkpoints along
            for each in self._checkpoints_to_store(sequence):
                partial = each.read(self._device.memory)
                share = seconds_saved * len(partial) / len(state)
                writes.append(Write(checkpoint_of(entry, each.position), partial, share))
        self._tiers.write(*writes, persists=sequence.persists)
        return WriteCost(copy_seconds, len(state) * self._tiers.write_byte_seconds, len(state))

    def _n_storable(self, sequence: Sequence) -> int:
        n = sequence.n_reusable
        if not self._stored.in_blocks:
            return n if self._ends_at(sequence, n) else 0
        if not self._capabilities.rewinds:
            return max(self._checkpoint_positions(sequence), default=0)
        return n if sequence.phase is Phase.CACHED else n - n % BLOCK

    def _ends_at(self, sequence: Sequence, n: int) -> bool:
        """Whether it has exactly n cells. It has more after a context shift, or with a draft."""
        return self._device.cells.lengths[sequence.id] == n

    def _checkpoint_positions(self, sequence: Sequence) -> list[int]:
        """Return where checkpoints are to be stored. An ended sequence's end counts as one."""
        positions = {each.position for each in self._checkpoints_to_store(sequence)}
        if sequence.phase is Phase.CACHED and self._ends_at(sequence, sequence.n_reusable):
            positions.add(sequence.n_reusable)
        return sorted(positions)

    def _checkpoints_to_store(self, sequence: Sequence) -> list[Checkpoint]:
        """Return the first, which most likely ends a system prompt, the fork, and the last two."""
        held = self._checkpoints.of(sequence)
        ends = held[:1] + held[-2:]
        return [each for each in held if each in ends or each.position == sequence.fork]

    def _with_checkpoints(self, sequence: Sequence, blocks: list[Entry]) -> list[Entry]:
        """Put each checkpoint after the block in which it lies, and end with the last one."""
        positions = self._checkpoint_positions(sequence)
        entries: list[Entry] = []
        for block in blocks:
            entries.append(block)
            entries += [checkpoint_of(block, n) for n in positions if block.start < n <= block.end]
        while entries and not entries[-1].is_checkpoint:
            entries.pop()
        return entries

    def _renew_substitute(self, sequence: Sequence, last: Entry, n_bytes: int) -> bool:
        """Renew a stored entry that has all or nearly all of `last`. Return False if none has."""
        tokens = sequence.tokens[: last.end].tobytes()
        known = self._stored.longest_prefix(sequence.key, tokens, last.start)
        rest_pays = self._stored.in_blocks or self._costs.worth_copying(
            n_bytes, 1, known.usable, last.end
        )
        if last.end - known.usable >= (1 if rest_pays else MIN_TOKENS):
            return False
        self._tiers.renew(known.parts[-1].entry)
        return True

    def _save_entry(self, sequence: Sequence, entry: Entry) -> SavedState | None:
        """Return an entry's bytes, or None for a checkpoint that has been dropped meanwhile."""
        memory = self._device.memory
        if not self._stored.in_blocks:
            return memory.save(sequence.id)
        if not entry.is_checkpoint:
            return self._device.save_block(sequence.id, entry.start, entry.end)
        for each in self._checkpoints.of(sequence):
            if each.position == entry.start:
                return each.read(memory)
        if sequence.phase is Phase.CACHED and self._ends_at(sequence, entry.start):
            return memory.save(sequence.id, partial=True)
        return None
