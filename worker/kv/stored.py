"""Sequences as entries of the shared tiers, and the entries that a prompt can start from."""

from typing import NamedTuple

from protocol.tokens import common_prefix
from worker.engine.interface import Capabilities
from worker.kv.names import BLOCK, Entry, chain, root_of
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

    @property
    def wanted(self) -> tuple[Stored, ...]:
        return (*self.parts, self.checkpoint) if self.checkpoint else self.parts


class StoredSequences:
    """Only a cache with a scratch sequence can be saved in parts. Any other is one entry."""

    def __init__(self, tiers: SharedTiers, identity: Identity, can: Capabilities) -> None:
        self.tiers, self._identity, self._can = tiers, identity, can
        self.in_parts = can.scratch is not None
        self._block = BLOCK if self.in_parts else _WHOLE
        self._longest = _WHOLE if self.in_parts else can.n_ctx

    def entries(self, sequence: Sequence, n: int) -> list[Entry]:
        """Of its first n tokens."""
        tokens = sequence.tokens[:n].tobytes()
        return [*chain(self._root(sequence.key), tokens, self._block, sequence.n_prompt)]

    def longest(self, key: CacheKey, prompt: bytes, n_held: int = 0) -> StoredPrefix:
        """The blocks before `n_held` are not looked for."""
        entries = [*chain(self._root(key), prompt, self._block)][n_held // self._block :]
        found, parts = self.tiers.find(entries[:-1]), list[Stored]()
        for entry in entries:
            if entry.name not in found:
                break
            parts.append(found[entry.name])
        else:
            return StoredPrefix()
        # A worker with larger slots may have stored a whole state that none here could take.
        fitting = (s for s in self.tiers.nearest(entry) if s.entry.end <= self._longest)
        ends = [self._ending_in(stored, entry, parts) for stored in fitting]
        n = entry.start if parts else 0
        return max(
            [*ends, StoredPrefix((*parts,), n, n, goes_on=bool(ends))],
            key=lambda prefix: (
                prefix.usable,
                prefix.shared,
                not prefix.goes_on,
                -len(prefix.parts),
            ),
        )

    def _ending_in(self, stored: Stored, wanted: Entry, parts: list[Stored]) -> StoredPrefix:
        own = stored.entry
        shared = own.start + common_prefix(own.tokens, wanted.tokens)
        prefix = StoredPrefix((*parts, stored), shared, shared, goes_on=shared < own.end)
        if shared == own.start and not parts:
            return StoredPrefix()
        if self._can.goes_back(own.end, shared):
            return prefix
        reached = [each for each in self.tiers.checkpoints(stored) if each.entry.start <= shared]
        if not reached:
            return prefix._replace(usable=0)
        return prefix._replace(usable=reached[-1].entry.start, checkpoint=reached[-1])

    def _root(self, key: CacheKey) -> bytes:
        layout, adapters = self._identity
        applied = [pair for pair in zip(adapters, key.scales, strict=False) if pair[1]]
        return root_of(f"{layout} {self._block}", applied, key.salt)
