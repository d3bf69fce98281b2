"""Which prompts were served before, and on which host any worker can load them.

Like the prefix index it is only a hint, and holds no text: one hash for each prompt.
"""

from collections import OrderedDict
from typing import NamedTuple

from gateway.pool.prefixes import Blocks

_MOST = 2**14
_TAIL = 8  # a chat's next prompt may differ from this one in its last few tokens
_SHORTEST = 32


class Precedent(NamedTuple):
    n_tokens: int = 0
    host: str | None = None  # whose shared tiers were given them


class PromptHistory:
    def __init__(self) -> None:
        self._hosts: OrderedDict[int, str | None] = OrderedDict()  # by hash, oldest first

    def add(self, blocks: Blocks, n_prompt: int) -> int | None:
        """Returns the hash by which it is known, unless it is too short to be kept."""
        marks = (mark for end, mark in reversed(blocks) if _SHORTEST <= end <= n_prompt - _TAIL)
        if (mark := next(marks, None)) is not None:
            self._hosts[mark] = self._hosts.pop(mark, None)
            if len(self._hosts) > _MOST:
                self._hosts.popitem(last=False)
        return mark

    def publish(self, mark: int | None, host: str) -> None:
        if mark is not None and mark in self._hosts:
            self._hosts[mark] = host

    def longest(self, blocks: Blocks, *, published: bool = False) -> Precedent:
        hosts = self._hosts
        for end, mark in reversed(blocks):
            if mark in hosts and not (published and hosts[mark] is None):
                return Precedent(end, hosts[mark])
        return Precedent()

    def clear(self) -> None:
        self._hosts.clear()
