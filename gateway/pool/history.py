"""Remembers which prompts were served, and which host has them in its shared cache tiers.

Like the prefix index it is only a hint. It holds no text, but one hash for each prompt.
"""

from collections import OrderedDict
from typing import NamedTuple

from gateway.pool.prefixes import Blocks

_MAX_PROMPTS = 2**14
_TAIL_TOKENS = 8  # a chat's next prompt may differ from this one in its last few tokens
_MIN_TOKENS = 32


class EarlierPrompt(NamedTuple):
    """A prompt that was served, and that a new one starts with."""

    n_tokens: int = 0
    host: str | None = None  # whose shared tiers were given it


class PromptHistory:
    """The hashes of the latest prompts, each with the host that has published it, if any has."""

    def __init__(self) -> None:
        self._hosts: OrderedDict[int, str | None] = OrderedDict()  # by hash, oldest first

    def add(self, blocks: Blocks, n_prompt: int) -> int | None:
        """Remember a prompt, and return its hash. Return None if it is too short to be kept."""
        for end, prefix_hash in reversed(blocks):
            if _MIN_TOKENS <= end <= n_prompt - _TAIL_TOKENS:
                self._hosts.setdefault(prefix_hash, None)
                self._hosts.move_to_end(prefix_hash)
                if len(self._hosts) > _MAX_PROMPTS:
                    self._hosts.popitem(last=False)
                return prefix_hash
        return None

    def publish(self, prefix_hash: int | None, host: str) -> None:
        """Note that all workers of a host can load this prompt."""
        if prefix_hash is not None and prefix_hash in self._hosts:
            self._hosts[prefix_hash] = host

    def longest(self, blocks: Blocks, *, published: bool = False) -> EarlierPrompt:
        """Return the longest earlier prompt that these blocks start with."""
        hosts = self._hosts
        for end, prefix_hash in reversed(blocks):
            if prefix_hash in hosts and (not published or hosts[prefix_hash] is not None):
                return EarlierPrompt(end, hosts[prefix_hash])
        return EarlierPrompt()

    def clear(self) -> None:
        self._hosts.clear()
