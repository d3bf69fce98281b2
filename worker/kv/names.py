"""The entries of the shared tiers, and their names.

A name is a hash of all that the entry's bytes depend on. It is chained: a *root* hashes the model,
adapters and salt, and each block hashes its parent's name and its own tokens. So entries form a
tree, in which a prefix is stored once. Names are part of the disk tier's format.
"""

import hashlib
from typing import NamedTuple

import msgpack

from protocol.tokens import TOKEN_BYTES, common_prefix, count

BLOCK = 256  # tokens in an entry, where a cache can be saved in parts
MIN_TOKENS = 32  # fewer are not worth a cache's bookkeeping, and are computed again
TEMPLATE_TAIL = 8  # a chat's next prompt may differ from this one in its last few tokens
OLD_SPAN_TOKENS = bytes(4)  # what release 0.1 stored as the tokens of an encoded image or sound


class Entry(NamedTuple):
    """What a shared tier stores: a block of cells, a sequence's whole state, or a checkpoint.

    A checkpoint has no tokens. Its `start` is its position, and its parent is the block or the
    whole state in which that lies.
    """

    name: bytes
    parent: bytes
    start: int
    tokens: bytes = b""
    n_prompt: int = 0  # the length of the prompt of the task that made it

    @property
    def end(self) -> int:
        return self.start + count(self.tokens)

    @property
    def is_checkpoint(self) -> bool:
        return not self.tokens

    def is_earlier_turn_of(self, tokens: bytes) -> bool:
        """Whether these tokens, which begin at `start`, continue its prompt, whatever the reply."""
        n = common_prefix(self.tokens, tokens)
        return n == count(self.tokens) or self.start + n >= self.n_prompt - TEMPLATE_TAIL


def root_of(layout: str, adapters: list[tuple[str, float]], salt: str) -> bytes:
    """Return the parent of a sequence's first entry. `layout` names the model too."""
    return hashlib.sha256(msgpack.packb([layout, adapters, salt])).digest()


def name_of(parent: bytes, tokens: bytes) -> bytes:
    return hashlib.sha256(parent + tokens).digest()


def split_into_entries(root: bytes, tokens: bytes, block: int, n_prompt: int = 0) -> list[Entry]:
    """Return an entry for each block of tokens. Only the last may be shorter."""
    entries = []
    parent = root
    for start in range(0, count(tokens), block):
        part = tokens[start * TOKEN_BYTES : (start + block) * TOKEN_BYTES]
        name = name_of(parent, part)
        entries.append(Entry(name, parent, start, part, n_prompt))
        parent = name
    return entries


def checkpoint_of(state: Entry, position: int) -> Entry:
    """Return the entry of a checkpoint in `state`. States that begin alike give it one name."""
    tokens = state.tokens[: (position - state.start) * TOKEN_BYTES]
    # The suffix is no whole number of tokens long, so no block can have this name.
    return Entry(name_of(state.parent, tokens + b"checkpoint"), state.name, position)
