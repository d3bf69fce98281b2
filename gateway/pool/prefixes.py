"""An index of which workers hold which prefixes of prompts in their device's cache.

A set of workers is an integer with a bit for each, so a look-up costs the same for any number of
them. The index is only a hint: a wrong entry costs time, and never gives a wrong reply.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable

from protocol.tokens import TOKEN_BYTES, count

ALL_WORKERS = -1  # every bit is set
_FIRST_BLOCK_ENDS = (4, 8, 16)  # so that short prompts match too
_BLOCK_TOKENS = 32

Blocks = list[tuple[int, int]]  # for each block of a prompt, its end and the hash up to there
Match = tuple[int, int]  # a number of tokens, and the workers that hold at least so many


def hash_blocks(tokens: bytes, key: Hashable) -> Blocks:
    """Cut a prompt into blocks, and chain their hashes. Prompts with other keys never match."""
    n_tokens = count(tokens)
    ends = [end for end in _FIRST_BLOCK_ENDS if end <= n_tokens]
    ends += range(_BLOCK_TOKENS, n_tokens + 1, _BLOCK_TOKENS)
    blocks = []
    start = 0
    prefix_hash = hash(key)
    for end in ends:
        prefix_hash = hash((prefix_hash, tokens[start * TOKEN_BYTES : end * TOKEN_BYTES]))
        blocks.append((end, prefix_hash))
        start = end
    return blocks


class PrefixIndex:
    """Maps the hash of a prefix to the workers that hold it. Each `worker` here is its bit."""

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}  # by hash
        self._hashes: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)  # by worker, task
        self._n_tasks: defaultdict[int, Counter[int]] = defaultdict(Counter)  # by worker, hash

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, worker: int, task_id: int, blocks: Blocks) -> None:
        """Set the blocks that a worker holds for a task, in place of any earlier ones."""
        self.drop(worker, task_id)
        if not blocks:
            return
        hashes = [prefix_hash for _, prefix_hash in blocks]
        self._hashes[worker][task_id] = hashes
        self._n_tasks[worker].update(hashes)
        for prefix_hash in hashes:
            self._holders[prefix_hash] = self._holders.get(prefix_hash, 0) | worker

    def drop(self, worker: int, task_id: int) -> None:
        n_tasks = self._n_tasks[worker]
        for prefix_hash in self._hashes[worker].pop(task_id, ()):
            n_tasks[prefix_hash] -= 1
            if not n_tasks[prefix_hash]:
                del n_tasks[prefix_hash]
                self._holders[prefix_hash] &= ~worker
                if not self._holders[prefix_hash]:
                    del self._holders[prefix_hash]

    def drop_all(self, worker: int) -> None:
        for task_id in list(self._hashes[worker]):
            self.drop(worker, task_id)

    def matches(self, blocks: Blocks, among: int) -> list[Match]:
        """Return how much of a prompt each of these workers holds, shortest match first."""
        found = [(0, among)]
        for end, prefix_hash in blocks:
            holders = self._holders.get(prefix_hash, 0) & among
            if not holders:
                break
            if holders == found[-1][1]:
                found.pop()
            found.append((end, holders))
        return found

    def tasks_holding(self, worker: int, blocks: Blocks) -> list[int]:
        """Return the ids of a worker's tasks whose tokens start with these blocks."""
        last = len(blocks) - 1
        _, prefix_hash = blocks[last]
        return [
            task_id
            for task_id, hashes in self._hashes[worker].items()
            if len(hashes) > last and hashes[last] == prefix_hash
        ]
