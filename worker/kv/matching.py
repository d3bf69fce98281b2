"""Choose the cache that a new sequence starts from, if any saves more than it costs to get."""

from typing import NamedTuple

from protocol.costs import Costs
from protocol.media import prefix_of_whole_spans
from protocol.tokens import TOKEN_BYTES, common_prefix, count
from worker.engine.interface import Capabilities
from worker.kv.checkpoints import Checkpoint, Checkpoints
from worker.kv.device import DeviceTier
from worker.kv.names import MIN_TOKENS, TEMPLATE_TAIL
from worker.kv.stored import StoredPrefix, StoredSequences
from worker.scheduling.sequence import CacheKey, Phase, Sequence

_SAMPLE_STARTS = (16, 32, 64, 128)  # a timestamp or an id at the top ends before one of these
_SAMPLE_TOKENS = 16
_HEAD_TOKENS = 256  # in which the samples are looked for

_Candidate = tuple[int, Sequence]  # the tokens that a sequence shares with the prompt, and it


class Match(NamedTuple):
    """What a prompt can take from one sequence on the device."""

    source: Sequence | None = None
    shared: int = 0  # the source's computed tokens that the prompt has too
    usable: int = 0  # fewer, if the cache cannot go back to exactly there
    checkpoint: Checkpoint | None = None  # at `usable`, if going back needs one


class Matches(NamedTuple):
    """What all tiers have for one prompt."""

    in_slot: Match  # from the idle cache in the prompt's own slot
    on_device: Match  # the best on the device, which may be `in_slot`
    stored: StoredPrefix | None  # from the shared tiers, if they have a better one
    fork: int  # the most tokens that the prompt shares with any cache
    changed: bool  # whether that cache has other tokens after those
    leader: _Candidate | None  # a running sequence that is about to compute a part of the prompt

    @property
    def usable(self) -> int:
        return (self.stored or self.on_device).usable

    @property
    def continues_a_conversation(self) -> bool:
        """Whether the prompt needs what was stored, or goes on from all of another's prompt."""
        if self.stored:
            return True
        source = self.on_device.source
        return source is not None and self.on_device.shared >= next_turn_prefix(source)


def next_turn_prefix(sequence: Sequence) -> int:
    """Return how many tokens a prompt must share with a sequence to count as its next turn."""
    return max(sequence.n_prompt - TEMPLATE_TAIL, MIN_TOKENS)


class Matcher:
    """Searches all tiers for a prompt's prefix, and weighs copying against computing."""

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
        self._checkpoints = checkpoints
        self._costs = costs
        self._capabilities = capabilities

    def match(self, sequence: Sequence) -> Matches:
        # The last prompt token is always decoded again: its logits are not kept in the cache.
        n_wanted = prefix_of_whole_spans(sequence.tokens, len(sequence.tokens) - 1)
        prompt = sequence.tokens[:n_wanted].tobytes() if sequence.reuses else b""

        in_slot = Match()
        resident = self._device.slots[sequence.slot]
        if resident and resident.key == sequence.key:
            in_slot = self._match_with(resident, common_prefix(resident.tokens.tobytes(), prompt))

        on_device, candidates = self._search_device(sequence.key, prompt)
        if not self._is_worth_copying(in_slot, on_device):
            on_device = in_slot

        longest = StoredPrefix()
        if self._stored.tiers and count(prompt) >= on_device.usable + MIN_TOKENS:
            longest = self._stored.longest_prefix(sequence.key, prompt, on_device.usable)
        stored = longest if self._is_worth_loading(on_device, longest) else None

        forks = [(longest.shared, not longest.diverges)]
        forks += [(min(n, other.n_reusable), n >= other.n_reusable) for n, other in candidates]
        fork, cache_ends_there = max(forks)
        if fork >= MIN_TOKENS:
            changed = not cache_ends_there and fork < count(prompt)
        else:  # unrelated prompts share a few tokens too
            changed = self._has_its_later_text(sequence.key, prompt)
        leader = self._find_leader(candidates, (stored or on_device).usable)
        return Matches(in_slot, on_device, stored, fork, changed, leader)

    def _search_device(self, key: CacheKey, prompt: bytes) -> tuple[Match, list[_Candidate]]:
        """Return the best match on the device, and the sequences that were considered."""
        best = Match()
        candidates = []
        for n_shared, source in self._device.index.nearest(key, prompt):
            if n_shared <= best.usable:
                break
            candidates.append((n_shared, source))
            match = self._match_with(source, n_shared)
            if match.usable > best.usable:
                best = match
        return best, candidates

    def _has_its_later_text(self, key: CacheKey, prompt: bytes) -> bool:
        """Whether a sequence on the device has, near its start, text from after the prompt's."""
        samples = [
            prompt[start * TOKEN_BYTES : (start + _SAMPLE_TOKENS) * TOKEN_BYTES]
            for start in _SAMPLE_STARTS
            if start + _SAMPLE_TOKENS <= count(prompt)
        ]
        if not samples:
            return False
        heads = (s.tokens[:_HEAD_TOKENS].tobytes() for s in self._device.index if s.key == key)
        return any(sample in head for head in heads for sample in samples)

    def _match_with(self, source: Sequence, n_shared: int) -> Match:
        shared = prefix_of_whole_spans(source.tokens, min(n_shared, source.n_reusable))
        if self._capabilities.can_truncate(source.n_computed, shared):
            return Match(source, shared, shared)
        reached = [each for each in self._checkpoints.of(source) if each.position <= shared]
        checkpoint = max(reached, key=lambda each: each.position, default=None)
        return Match(source, shared, checkpoint.position if checkpoint else 0, checkpoint)

    def _is_worth_copying(self, held: Match, other: Match) -> bool:
        """Whether a copy of another sequence on the device beats computing on from `held`."""
        if not other.source or other.usable < held.usable + MIN_TOKENS:
            return False
        # Separate caches and some partial states are copied through the host: down, and up again.
        unified = self._capabilities.unified
        sizes = []
        if other.checkpoint:
            n_copies = 1 if other.checkpoint.snapshot is None else 2
            sizes += n_copies * [other.checkpoint.n_bytes]
        if not unified or (self._capabilities.copies_partial_state and not other.checkpoint):
            sizes += 2 * [self._device.memory.size(other.source.id, partial=unified)]
        return self._costs.worth_copying(sum(sizes), len(sizes), held.usable, other.usable)

    def _is_worth_loading(self, held: Match, prefix: StoredPrefix) -> bool:
        """Whether both the loop's copying and the threads' reading beat computing."""
        if prefix.usable < held.usable + MIN_TOKENS:
            return False
        sizes = [each.row.n_bytes for each in prefix.to_read]
        if not self._costs.worth_copying(sum(sizes), len(sizes), held.usable, prefix.usable):
            return False
        seconds = self._costs.prefill_seconds(held.usable, prefix.usable)
        return self._stored.tiers.reads_within(prefix.to_read, seconds)

    def _find_leader(self, candidates: list[_Candidate], n_cached: int) -> _Candidate | None:
        """Return a running prompt that is worth waiting for. The wait may cost one more step."""
        for n_shared, other in candidates:
            is_in_prompt = other.phase in (Phase.LOADING, Phase.PREFILL)
            if is_in_prompt and n_shared > other.n_computed and n_shared >= n_cached + MIN_TOKENS:
                pays = self._costs.prefill_seconds(n_cached, n_shared) > self._costs.step(1)
                return (n_shared, other) if pays else None
        return None
