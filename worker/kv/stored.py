"""Sequences as entries of the shared tiers, and the entries that a prompt can start from."""

from itertools import product
from typing import NamedTuple

from protocol.tasks import CachedConversation
from protocol.tokens import TOKEN_BYTES, common_prefix, count
from worker.engine.interface import Capabilities
from worker.kv.erasing import Branches
from worker.kv.names import BLOCK, SHORTEST, Entry, chain, checkpoint_of, root_of
from worker.kv.shared import SharedTiers, Stored
from worker.scheduling.sequence import CacheKey, Sequence

_WHOLE = 2**31  # as a block's length


class Identity(NamedTuple):
    """What a worker's states depend on, beside a task's tokens, scales and salt."""

    layout: str  # with the digests of the weights and the projector
    adapters: list[str]  # their digests

    def root(self, key: CacheKey, block: int) -> bytes:
        applied = [pair for pair in zip(self.adapters, key.scales, strict=False) if pair[1]]
        return root_of(f"{self.layout} {block}", applied, key.salt)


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

    def __init__(
        self,
        tiers: SharedTiers,
        identity: Identity,
        old_identity: Identity,
        capabilities: Capabilities,
    ) -> None:
        """`old_identity` is what release 0.1 called the same, by the headers' fingerprints."""
        self.tiers, self._capabilities = tiers, capabilities
        self._identity, self._old_identity = identity, old_identity
        self._identities_read = [identity, old_identity] if tiers.has_adopted else [identity]
        self.in_blocks = capabilities.scratch is not None
        self._block = BLOCK if self.in_blocks else _WHOLE
        # Such a model is stored whole by a worker whose windows fill its cache, and by release 0.1.
        self._blocks_read = [self._block] if capabilities.rewinds else sorted({self._block, _WHOLE})

    def entries(self, sequence: Sequence, n: int) -> list[Entry]:
        """Return the entries that this worker would write for the first n tokens."""
        root = self._identity.root(sequence.key, self._block)
        return [*chain(root, sequence.tokens[:n].tobytes(), self._block, sequence.n_prompt)]

    def branches(self, conversation: CachedConversation) -> list[Branches]:
        """Return all that may be stored of a conversation, in any form, with its encoded media."""
        found = [Branches(self.tiers.root_of_spans(conversation.salt), b"")]
        if count(tokens := conversation.tokens) < SHORTEST:
            return found
        key = CacheKey(conversation.scales, conversation.salt)
        for identity, block in product((self._identity, self._old_identity), (BLOCK, _WHOLE)):
            root = identity.root(key, block)
            names = tuple(entry.name for entry in chain(root, tokens, block))
            found.append(Branches(root, tokens[: SHORTEST * TOKEN_BYTES], names))
        return found

    def longest(self, key: CacheKey, prompt: bytes, n_held: int = 0) -> StoredPrefix:
        """Find the best stored start of a prompt. The blocks before `n_held` are not looked for."""
        found = []
        for identity, block in product(self._identities_read, self._blocks_read):
            entries = [*chain(identity.root(key, block), prompt, block)][n_held // block :]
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
        return [best if self._capabilities.rewinds else self._cut_to_a_checkpoint(best, entries)]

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
        fitting = [s for s in self.tiers.nearest(wanted) if s.entry.end <= self._capabilities.n_ctx]
        return [self._from_whole(stored, wanted) for stored in fitting]

    def _from_whole(self, stored: Stored, wanted: Entry) -> StoredPrefix:
        own = stored.entry
        shared = common_prefix(own.tokens, wanted.tokens)
        if not shared:
            return StoredPrefix()
        prefix = StoredPrefix((stored,), shared, shared, goes_on=shared < own.end, in_blocks=False)
        if self._capabilities.goes_back(own.end, shared):
            return prefix
        reached = [each for each in self.tiers.checkpoints(stored) if each.entry.start <= shared]
        if not reached:
            return prefix._replace(usable=0)
        return prefix._replace(usable=reached[-1].entry.start, checkpoint=reached[-1])


def _rank(prefix: StoredPrefix) -> tuple[int, int, bool, int]:
    return prefix.usable, prefix.shared, not prefix.goes_on, -len(prefix.parts)
