"""Name a sequence's entries in the shared tiers, and find the longest stored prefix of a prompt."""

from itertools import product
from typing import NamedTuple

from protocol.tasks import CachedConversation
from protocol.tokens import TOKEN_BYTES, common_prefix, count
from worker.engine.interface import Capabilities
from worker.kv.erasing import Branches
from worker.kv.names import BLOCK, MIN_TOKENS, Entry, checkpoint_of, root_of, split_into_entries
from worker.kv.shared import SharedTiers, StoredEntry
from worker.scheduling.sequence import CacheKey, Sequence

_WHOLE = 2**31  # the block length with which a whole state is one entry


class Identity(NamedTuple):
    """What a worker's states depend on, beside a task's tokens, scales and salt."""

    layout: str  # with the digests of the weights and the projector
    adapters: list[str]  # their digests

    def root(self, key: CacheKey, block: int) -> bytes:
        pairs = zip(self.adapters, key.scales, strict=False)
        applied = [(digest, scale) for digest, scale in pairs if scale]
        return root_of(f"{self.layout} {block}", applied, key.salt)


class StoredPrefix(NamedTuple):
    """What a prompt can take from the shared tiers."""

    parts: tuple[StoredEntry, ...] = ()  # in order
    shared: int = 0  # stored tokens that the prompt has too
    usable: int = 0  # fewer, if the cache cannot go back to exactly there
    checkpoint: StoredEntry | None = None  # at `usable`, if going back needs one
    diverges: bool = False  # whether what is stored has other tokens after the shared ones
    in_blocks: bool = True  # if not, its one part is a whole state

    @property
    def to_read(self) -> tuple[StoredEntry, ...]:
        """The entries that a load reads, in order."""
        return (self.checkpoint, *self.parts) if self.checkpoint else self.parts


class StoredSequences:
    """The shared tiers as one worker sees them: sequences of its model, in its cache's layout.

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
        """`old_identity` is the identity as release 0.1 had it, by the headers' fingerprints."""
        self.tiers = tiers
        self.in_blocks = capabilities.scratch is not None
        self._capabilities = capabilities
        self._identity = identity
        self._old_identity = old_identity
        self._identities_read = [identity, old_identity] if tiers.has_adopted else [identity]
        self._block = BLOCK if self.in_blocks else _WHOLE
        # A model that cannot rewind is stored whole by a worker whose windows fill its cache, and
        # by release 0.1.
        self._blocks_read = [self._block] if capabilities.rewinds else sorted({self._block, _WHOLE})

    def entries(self, sequence: Sequence, n: int) -> list[Entry]:
        """Return the entries that this worker would write for the first n tokens."""
        root = self._identity.root(sequence.key, self._block)
        tokens = sequence.tokens[:n].tobytes()
        return split_into_entries(root, tokens, self._block, sequence.n_prompt)

    def branches(self, conversation: CachedConversation) -> list[Branches]:
        """Return all that may be stored of a conversation, in any form, with its encoded media."""
        found = [Branches(self.tiers.root_of_spans(conversation.salt), b"")]
        tokens = conversation.tokens
        if count(tokens) < MIN_TOKENS:
            return found
        key = CacheKey(conversation.scales, conversation.salt)
        for identity, block in product((self._identity, self._old_identity), (BLOCK, _WHOLE)):
            root = identity.root(key, block)
            names = tuple(entry.name for entry in split_into_entries(root, tokens, block))
            found.append(Branches(root, tokens[: MIN_TOKENS * TOKEN_BYTES], names))
        return found

    def longest_prefix(self, key: CacheKey, prompt: bytes, n_held: int = 0) -> StoredPrefix:
        """Find the best stored start of a prompt. The blocks before `n_held` are not looked for."""
        found = []
        for identity, block in product(self._identities_read, self._blocks_read):
            root = identity.root(key, block)
            entries = split_into_entries(root, prompt, block)[n_held // block :]
            if not entries:
                continue
            if block == _WHOLE:
                found += self._find_whole_states(entries[0])
            else:
                found.append(self._find_blocks(entries))
        return max(found, key=_rank, default=StoredPrefix())

    def _find_blocks(self, entries: list[Entry]) -> StoredPrefix:
        """Find the leading blocks by name, and then the stored block most like the next one."""
        found = self.tiers.find(entries[:-1])
        parts: list[StoredEntry] = []
        for entry in entries:
            if entry.name not in found:
                break
            parts.append(found[entry.name])
        following = entries[len(parts)]
        siblings = self.tiers.nearest(following)
        n = following.start if parts else 0
        prefixes = [StoredPrefix(tuple(parts), n, n, diverges=bool(siblings))]
        for sibling in siblings:
            shared = following.start + common_prefix(sibling.entry.tokens, following.tokens)
            if shared > following.start or parts:
                diverges = shared < sibling.entry.end
                prefixes.append(StoredPrefix((*parts, sibling), shared, shared, diverges=diverges))
        best = max(prefixes, key=_rank)
        return best if self._capabilities.rewinds else self._cut_to_a_checkpoint(best, entries)

    def _cut_to_a_checkpoint(self, prefix: StoredPrefix, entries: list[Entry]) -> StoredPrefix:
        """Keep a prefix's blocks up to the deepest checkpoint among them."""
        first = entries[0].start
        positions = self.tiers.checkpoint_positions(entries[: len(prefix.parts)])
        candidates = [
            checkpoint_of(entries[(position - 1 - first) // BLOCK], position)
            for position in positions
            if first < position <= prefix.shared
        ]
        found = self.tiers.find(candidates).values()
        deepest = max(found, key=lambda stored: stored.entry.start, default=None)
        if deepest is None:
            return prefix._replace(usable=0)
        position = deepest.entry.start
        parts = tuple(part for part in prefix.parts if part.entry.start < position)
        return prefix._replace(parts=parts, usable=position, checkpoint=deepest)

    def _find_whole_states(self, prompt: Entry) -> list[StoredPrefix]:
        # A worker with larger slots may have stored a whole state that no slot here could take.
        fitting = [s for s in self.tiers.nearest(prompt) if s.entry.end <= self._capabilities.n_ctx]
        return [self._prefix_of_whole_state(stored, prompt) for stored in fitting]

    def _prefix_of_whole_state(self, stored: StoredEntry, prompt: Entry) -> StoredPrefix:
        shared = common_prefix(stored.entry.tokens, prompt.tokens)
        if not shared:
            return StoredPrefix()
        length = stored.entry.end
        prefix = StoredPrefix((stored,), shared, shared, diverges=shared < length, in_blocks=False)
        if self._capabilities.can_truncate(length, shared):
            return prefix
        reached = [each for each in self.tiers.checkpoints(stored) if each.entry.start <= shared]
        if not reached:
            return prefix._replace(usable=0)
        return prefix._replace(usable=reached[-1].entry.start, checkpoint=reached[-1])


def _rank(prefix: StoredPrefix) -> tuple[int, int, bool, int]:
    return prefix.usable, prefix.shared, not prefix.diverges, -len(prefix.parts)
