"""Which workers hold which starts of prompts.

A set of workers is an integer with a bit for each, so a look-up costs the same for any number of
them. The index is only a hint: a wrong entry costs time, never a wrong reply.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable

from protocol.tokens import TOKEN_BYTES, count

_BLOCK = 32
# For each block of a prompt: where it ends, and the hash up to there.
Blocks = list[tuple[int, int]]


def blocks_of(tokens: bytes, key: Hashable) -> Blocks:
    n, start, running = count(tokens), 0, hash(key)
    blocks = []
    for end in (*(end for end in (4, 8, 16) if end <= n), *range(_BLOCK, n + 1, _BLOCK)):
        running = hash((running, tokens[start * TOKEN_BYTES : end * TOKEN_BYTES]))
        blocks.append((start := end, running))
    return blocks


class PrefixIndex:
    def __init__(self) -> None:
        self._holders: dict[int, int] = {}  # by hash
        # The hashes of each task, by worker.
        self._entries: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
        self._uses: defaultdict[int, Counter[int]] = defaultdict(Counter)  # by worker and hash

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, worker: int, task: int, blocks: Blocks) -> None:
        self.drop(worker, task)
        if not blocks:
            return
        hashes = self._entries[worker][task] = [running for _, running in blocks]
        self._uses[worker].update(hashes)
        for running in hashes:
            self._holders[running] = self._holders.get(running, 0) | worker

    def drop_all(self, worker: int) -> None:
        for task in list(self._entries[worker]):
            self.drop(worker, task)

    def matches(self, blocks: Blocks, among: int) -> list[tuple[int, int]]:
        """Lengths, each with the workers that hold at least that much; shortest first."""
        found = [(0, among)]
        for end, running in blocks:
            holders = self._holders.get(running, 0) & among
            if not holders:
                break
            if holders == found[-1][1]:
                found.pop()
            found.append((end, holders))
        return found

    def tasks_holding(self, worker: int, blocks: Blocks) -> list[int]:
        last, running = len(blocks) - 1, blocks[-1][1]
        entries = self._entries[worker].items()
        return [task for task, hashes in entries if hashes[last : last + 1] == [running]]

    def drop(self, worker: int, task: int) -> None:
        uses = self._uses[worker]
        for running in self._entries[worker].pop(task, ()):
            uses[running] -= 1
            if not uses[running]:
                del uses[running]
                self._holders[running] &= ~worker
                if not self._holders[running]:
                    del self._holders[running]
