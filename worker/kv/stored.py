"""Sequences as entries of the shared tiers, and the entries that a prompt can start from."""

from typing import NamedTuple

from protocol.tokens import common_prefix
from worker.engine.interface import Capabilities
from worker.kv.names import BLOCK, Entry, chain, checkpoint_of, root_of
from worker.kv.shared import SharedTiers, Stored
from worker.scheduling.sequence import CacheKey, Sequence

_WHOLE = 2**31  # as a block's length


class Identity(NamedTuple):
    """What a worker's states depend on, beside a task's tokens, scales and salt."""

    layout: str  # with the fingerprint of the weights
    adapters: list[str]  # their fingerprints


class StoredPrefix(NamedTuple):
    parts: tuple[Stored, ...] = ()  # in order
    shared: int = 0  # tokens that are the prompt's too
    usable: int = 0  # fewer, where the cache cannot go back to just there
    checkpoint: Stored | None = None  # that leads to `usable`
    goes_on: bool = False  # whether what is stored has other tokens after the shared ones
    in_blocks: bool = True  # if not, its one part is a whole state

    @property
    def wanted(self) -> tuple[Stored, ...]:
        """What must be read, in order."""
        return (self.checkpoint, *self.parts) if self.checkpoint else self.parts


class StoredSequences:
    """Names a sequence's entries, and finds those that begin as a prompt does.

    Only a cache with a scratch sequence can be saved in blocks. Any other is one whole state. A
    hybrid or sliding-window model's blocks hold only the cells of its full-attention layers, and
    serve only up to a checkpoint.
    """

    def __init__(self, tiers: SharedTiers, identity: Identity, can: Capabilities) -> None:
        self.tiers, self._identity, self._can = tiers, identity, can
        self.in_blocks = can.scratch is not None
        self._block = BLOCK if self.in_blocks else _WHOLE
        # Such a model is stored whole by a worker whose windows fill its cache, and by release 0.1.
        self._blocks_read = [self._block] if can.rewinds else sorted({self._block, _WHOLE})

    def entries(self, sequence: Sequence, n: int) -> list[Entry]:
        """Return the entries that this worker would write for the first n tokens."""
        return self._chain(sequence, n, self._block)

    def chains(self, sequence: Sequence) -> list[list[Entry]]:
        """Return its entries in each form that this worker reads."""
        return [self._chain(sequence, sequence.n_reusable, block) for block in self._blocks_read]

    def longest(self, key: CacheKey, prompt: bytes, n_held: int = 0) -> StoredPrefix:
        """Find the best stored start of a prompt. The blocks before `n_held` are not looked for."""
        found = []
        for block in self._blocks_read:
            entries = [*chain(self._root(key, block), prompt, block)][n_held // block :]
            if entries:
                found += self._whole(entries[0]) if block == _WHOLE else self._in_blocks(entries)
        return max(found, key=_rank, default=StoredPrefix())

    def _in_blocks(self, entries: list[Entry]) -> list[StoredPrefix]:
        found, parts = self.tiers.find(entries[:-1]), list[Stored]()
        for entry in entries:
            if entry.name not in found:
                break
            parts.append(found[entry.name])
        siblings = self.tiers.nearest(entry)
        n = entry.start if parts else 0
        prefixes = [StoredPrefix((*parts,), n, n, goes_on=bool(siblings))]
        for stored in siblings:
            shared = entry.start + common_prefix(stored.entry.tokens, entry.tokens)
            if shared > entry.start or parts:
                goes_on = shared < stored.entry.end
                prefixes.append(StoredPrefix((*parts, stored), shared, shared, goes_on=goes_on))
        best = max(prefixes, key=_rank)
        return [best if self._can.rewinds else self._cut_to_a_checkpoint(best, entries)]

    def _cut_to_a_checkpoint(self, cells: StoredPrefix, entries: list[Entry]) -> StoredPrefix:
        """Keep the blocks up to the deepest checkpoint among them."""
        first = entries[0].start
        positions = self.tiers.checkpoint_positions(entries[: len(cells.parts)])
        candidates = [
            checkpoint_of(entries[(position - 1 - first) // BLOCK], position)
            for position in positions
            if first < position <= cells.shared
        ]
        found = self.tiers.find(candidates).values()
        deepest = max(found, key=lambda stored: stored.entry.start, default=None)
        if deepest is None:
            return cells._replace(usable=0)
        position = deepest.entry.start
        parts = tuple(part for part in cells.parts if part.entry.start < position)
        return cells._replace(parts=parts, usable=position, checkpoint=deepest)

    def _whole(self, wanted: Entry) -> list[StoredPrefix]:
        # A worker with larger slots may have stored a whole state that none here could take.
        fitting = [s for s in self.tiers.nearest(wanted) if s.entry.end <= self._can.n_ctx]
        return [self._from_whole(stored, wanted) for stored in fitting]

    def _from_whole(self, stored: Stored, wanted: Entry) -> StoredPrefix:
        own = stored.entry
        shared = common_prefix(own.tokens, wanted.tokens)
        if not shared:
            return StoredPrefix()
        prefix = StoredPrefix((stored,), shared, shared, goes_on=shared < own.end, in_blocks=False)
        if self._can.goes_back(own.end, shared):
            return prefix
        reached = [each for each in self.tiers.checkpoints(stored) if each.entry.start <= shared]
        if not reached:
            return prefix._replace(usable=0)
        return prefix._replace(usable=reached[-1].entry.start, checkpoint=reached[-1])

    def _chain(self, sequence: Sequence, n: int, block: int) -> list[Entry]:
        tokens = sequence.tokens[:n].tobytes()
        return [*chain(self._root(sequence.key, block), tokens, block, sequence.n_prompt)]

    def _root(self, key: CacheKey, block: int) -> bytes:
        layout, adapters = self._identity
        applied = [pair for pair in zip(adapters, key.scales, strict=False) if pair[1]]
        return root_of(f"{layout} {block}", applied, key.salt)


def _rank(prefix: StoredPrefix) -> tuple[int, int, bool, int]:
    return prefix.usable, prefix.shared, not prefix.goes_on, -len(prefix.parts)
