"""Which cache a new sequence starts from, if any is worth more than it costs to get."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from protocol.costs import Costs
from protocol.tokens import common_prefix
from worker.engine.interface import Capabilities
from worker.kv.device import DeviceTier
from worker.kv.host import HostTier, Snapshot
from worker.scheduling.sequence import Phase, Sequence

SHORTEST = 32  # tokens; fewer are not worth a cache's bookkeeping, and are computed again


class Match(NamedTuple):
    source: Sequence | None = None
    shared: int = 0  # computed tokens that are the prompt's too
    usable: int = 0  # fewer, where the cache cannot go back to just there
    checkpoint: Snapshot | None = None  # that leads to `usable`


class Matches(NamedTuple):
    own: Match  # what the slot holds
    near: Match  # the best on the device, which may be that
    far: Match | None  # a better one on the host
    fork: int  # the most that it shares with any
    leader: tuple[Sequence, int] | None  # one that is about to compute so much of the prompt


class Matcher:
    def __init__(self, device: DeviceTier, host: HostTier, costs: Costs, can: Capabilities) -> None:
        self._device, self._host, self._costs, self._can = device, host, costs, can

    def match(self, sequence: Sequence) -> Matches:
        # The last prompt token is always decoded again: its logits are not kept in the cache.
        prompt = sequence.tokens[:-1].tobytes() if sequence.reuses else b""
        own = near = Match()
        if (resident := self._device.slots[sequence.slot]) and resident.key == sequence.key:
            own = near = self._match(resident, common_prefix(resident.tokens.tobytes(), prompt))
        other, seen = self._best(self._device.index.nearest(sequence.key, prompt))
        if self._pays(own, other, self._device_copies):
            near = other
        far, seen_far = self._best(self._host.index.nearest(sequence.key, prompt))
        better = far if self._pays(near, far, lambda m: self._host_copies(m, near)) else None
        fork = max((min(n, source.n_reusable) for n, source in seen + seen_far), default=0)
        return Matches(own, near, better, fork, self._leader(seen, (better or near).usable))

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
        can, shared = self._can, min(n_shared, source.n_reusable)
        within_window = not can.recurrent and source.n_computed < can.window
        if can.rewinds or within_window or shared == source.n_computed:
            return Match(source, shared, shared)
        reached = [each for each in self._host.checkpoints(source) if each.end <= shared]
        checkpoint = max(reached, key=lambda each: each.end, default=None)
        return Match(source, shared, checkpoint.end if checkpoint else 0, checkpoint)

    def _pays(self, held: Match, offered: Match, copies: Callable[[Match], list[int]]) -> bool:
        if offered.usable < held.usable + SHORTEST:
            return False
        sizes = copies(offered)
        return self._costs.worth_copying(sum(sizes), len(sizes), held.usable, offered.usable)

    def _device_copies(self, match: Match) -> list[int]:
        """Their bytes. Separate caches, and windows, are copied through the host."""
        assert match.source
        can, memory, sizes = self._can, self._device.memory, []
        if match.checkpoint:
            sizes.append(len(match.checkpoint.state))
        if not can.unified or (can.window and not match.checkpoint):
            sizes += 2 * [memory.size(match.source.id, partial=can.unified)]
        return sizes

    def _host_copies(self, match: Match, near: Match) -> list[int]:
        assert match.source
        start = 0 if self._can.scratch is None else near.usable
        blocks = self._host.blocks(match.source)
        needed = [block for block in blocks if block.end > start and block.start < match.usable]
        needed += [match.checkpoint] if match.checkpoint else []
        return [len(each.state) for each in needed]

    def _leader(self, seen: list[tuple[int, Sequence]], n: int) -> tuple[Sequence, int] | None:
        """Following it may take a step more than computing beside it."""
        for shared, other in seen:
            coming = other.phase is Phase.PREFILL and shared > other.n_computed
            if coming and shared >= n + SHORTEST:
                worth = self._costs.computing(n, shared) > self._costs.step(1)
                return (other, shared) if worth else None
        return None
