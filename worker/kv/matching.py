"""Which cache a new sequence starts from, if any is worth more than it costs to get."""

from collections.abc import Iterable
from typing import NamedTuple

from protocol.costs import Costs
from protocol.media import whole_spans
from protocol.tokens import common_prefix, count
from worker.engine.interface import Capabilities
from worker.kv.checkpoints import Checkpoint, Checkpoints
from worker.kv.device import DeviceTier
from worker.kv.names import SHORTEST
from worker.kv.stored import StoredPrefix, StoredSequences
from worker.scheduling.sequence import Phase, Sequence


class Match(NamedTuple):
    source: Sequence | None = None
    shared: int = 0  # computed tokens that are the prompt's too
    usable: int = 0  # fewer, where the cache cannot go back to just there
    checkpoint: Checkpoint | None = None  # that leads to `usable`


class Matches(NamedTuple):
    own: Match  # what the slot holds
    near: Match  # the best on the device, which may be that
    far: StoredPrefix | None  # a better one in the shared tiers
    fork: int  # the most that it shares with any
    changed: bool  # whether that one has other tokens after those
    leader: tuple[Sequence, int] | None  # one that is about to compute so much of the prompt


class Matcher:
    def __init__(
        self,
        device: DeviceTier,
        stored: StoredSequences,
        checkpoints: Checkpoints,
        costs: Costs,
        capabilities: Capabilities,
    ) -> None:
        self._device, self._stored, self._checkpoints = device, stored, checkpoints
        self._costs, self._capabilities = costs, capabilities

    def match(self, sequence: Sequence) -> Matches:
        # The last prompt token is always decoded again: its logits are not kept in the cache.
        most = whole_spans(sequence.tokens, len(sequence.tokens) - 1)
        prompt = sequence.tokens[:most].tobytes() if sequence.reuses else b""
        own = near = Match()
        if (resident := self._device.slots[sequence.slot]) and resident.key == sequence.key:
            own = near = self._match(resident, common_prefix(resident.tokens.tobytes(), prompt))
        other, seen = self._best(self._device.index.nearest(sequence.key, prompt))
        if other.usable >= own.usable + SHORTEST and self._pays(own, other):
            near = other
        far = StoredPrefix()
        if self._stored.tiers and count(prompt) >= near.usable + SHORTEST:
            far = self._stored.longest(sequence.key, prompt, near.usable)
        better = far if far.usable >= near.usable + SHORTEST and self._loads(near, far) else None
        fork, ends = max(
            [(far.shared, not far.goes_on)]
            + [(min(n, source.n_reusable), n >= source.n_reusable) for n, source in seen]
        )
        changed = not ends and SHORTEST <= fork < count(prompt)
        return Matches(
            own, near, better, fork, changed, self._leader(seen, (better or near).usable)
        )

    def _best(
        self, found: Iterable[tuple[int, Sequence]]
    ) -> tuple[Match, list[tuple[int, Sequence]]]:
        best, seen = Match(), []
        for n, source in found:
            if n <= best.usable:
                break
            seen.append((n, source))
            best = max(best, self._match(source, n), key=lambda match: match.usable)
        return best, seen

    def _match(self, source: Sequence, n_shared: int) -> Match:
        shared = whole_spans(source.tokens, min(n_shared, source.n_reusable))
        if self._capabilities.goes_back(source.n_computed, shared):
            return Match(source, shared, shared)
        reached = [each for each in self._checkpoints.of(source) if each.position <= shared]
        checkpoint = max(reached, key=lambda each: each.position, default=None)
        return Match(source, shared, checkpoint.position if checkpoint else 0, checkpoint)

    def _pays(self, held: Match, offered: Match) -> bool:
        sizes = self._device_copies(offered)
        return self._costs.worth_copying(sum(sizes), len(sizes), held.usable, offered.usable)

    def _loads(self, held: Match, offered: StoredPrefix) -> bool:
        """Both the loop's copying and the threads' reading must beat computing."""
        sizes, span = [each.row.n_bytes for each in offered.wanted], (held.usable, offered.usable)
        if not self._costs.worth_copying(sum(sizes), len(sizes), *span):
            return False
        return self._stored.tiers.reads_within(offered.wanted, self._costs.computing(*span))

    def _device_copies(self, match: Match) -> list[int]:
        """Their bytes. Separate caches, and some partial states, are copied through the host."""
        assert match.source
        capabilities, memory, sizes = self._capabilities, self._device.memory, []
        if match.checkpoint:
            n_copies = 1 if match.checkpoint.snapshot is None else 2
            sizes += n_copies * [match.checkpoint.n_bytes]
        if not capabilities.unified or (capabilities.copies_partial_state and not match.checkpoint):
            sizes += 2 * [memory.size(match.source.id, partial=capabilities.unified)]
        return sizes

    def _leader(self, seen: list[tuple[int, Sequence]], n: int) -> tuple[Sequence, int] | None:
        """Following it may take a step more than computing beside it."""
        for shared, other in seen:
            coming = other.phase in (Phase.LOADING, Phase.PREFILL) and shared > other.n_computed
            if coming and shared >= n + SHORTEST:
                worth = self._costs.computing(n, shared) > self._costs.step(1)
                return (other, shared) if worth else None
        return None
