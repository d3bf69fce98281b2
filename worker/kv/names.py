"""What a stored state is called: a hash that runs over all that its bytes depend on."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import msgpack

from protocol.tokens import TOKEN_BYTES, common_prefix, count

BLOCK = 256  # tokens, where a cache can be saved in parts
SHORTEST = 32  # tokens; fewer are not worth a cache's bookkeeping, and are computed again
TEMPLATE_TAIL = 8  # a chat's next prompt may differ from this one in its last few tokens
OLD_SPAN_TOKENS = bytes(4)  # what release 0.1 stored as the tokens of an encoded image or sound


class Entry(NamedTuple):
    """The cells of some tokens: a block, a sequence's last few, or all of a sequence.

    A checkpoint has no tokens. Its `start` is its position, and its parent is the block or the
    whole state in which that lies.
    """

    name: bytes
    parent: bytes
    start: int
    tokens: bytes = b""
    n_prompt: int = 0  # of the task that made it

    @property
    def end(self) -> int:
        return self.start + count(self.tokens)

    def is_earlier_turn_of(self, tokens: bytes) -> bool:
        """Whether these tokens, from its start on, go on from its prompt, whatever the reply."""
        n = common_prefix(self.tokens, tokens)
        return n == count(self.tokens) or self.start + n >= self.n_prompt - TEMPLATE_TAIL


def root_of(layout: str, adapters: list[tuple[str, float]], salt: str) -> bytes:
    """The name of no tokens. `layout` names the model too."""
    return hashlib.sha256(msgpack.packb([layout, adapters, salt])).digest()


def name_of(parent: bytes, tokens: bytes) -> bytes:
    return hashlib.sha256(parent + tokens).digest()


def chain(root: bytes, tokens: bytes, block: int, n_prompt: int = 0) -> Iterator[Entry]:
    """Only the last may be shorter than a block."""
    for start in range(0, count(tokens), block):
        own = tokens[start * TOKEN_BYTES : (start + block) * TOKEN_BYTES]
        yield (entry := Entry(name_of(root, own), root, start, own, n_prompt))
        root = entry.name


def checkpoint_of(state: Entry, position: int) -> Entry:
    """States that begin alike give it one name. No count of tokens has the length of its mark."""
    tokens = state.tokens[: (position - state.start) * TOKEN_BYTES]
    return Entry(name_of(state.parent, tokens + b"checkpoint"), state.name, position)
