"""Find the cached sequences and stored entries that belong to a conversation that is erased.

The old branch of an edited turn looks just like another conversation that began alike. So all that
begins as the conversation does is erased with it, under its own salt. Only another slot's
conversation is spared, since that slot can be erased in its turn.
"""

from collections.abc import Collection
from typing import NamedTuple

from protocol.tasks import CachedConversation
from protocol.tokens import common_prefix
from worker.kv.labels import Labels
from worker.kv.names import MIN_TOKENS, OLD_SPAN_TOKENS, TEMPLATE_TAIL
from worker.kv.store_index import Row, StoreIndex
from worker.scheduling.sequence import Sequence


class Branches(NamedTuple):
    """The entries under a root that begin with some tokens, and all their descendants."""

    root: bytes
    beginning: bytes
    names: tuple[bytes, ...] = ()  # of entries known to be among them, which a tier may lack


def belongs_to(sequence: Sequence, conversation: CachedConversation, *, has_slot: bool) -> bool:
    """Whether an idle cache on the device is erased with a conversation."""
    if sequence.key.salt != conversation.salt:
        return False
    n_shared = common_prefix(sequence.tokens.tobytes(), conversation.tokens)
    if n_shared == len(sequence.tokens):
        return True
    if not has_slot:
        return n_shared >= MIN_TOKENS
    # Another slot's cache is spared, unless its whole prompt is part of this conversation.
    return n_shared >= max(sequence.n_prompt - TEMPLATE_TAIL, MIN_TOKENS)


def rows_of_branches(
    branches: Collection[Branches], index: StoreIndex, known: set[bytes]
) -> list[Row]:
    """Return a store's rows of these branches, and add their names to `known`.

    A quicker tier may have an entry whose parent only a slower tier has. So search the slower tier
    first, and pass `known` on.
    """
    rows = [row for each in branches for row in index.children(each.root, each.beginning)]
    known.update(name for each in branches for name in each.names)
    known.update(row.entry.name for row in rows)
    parents = list(known)
    while parents:
        for row in index.children(parents.pop()):
            rows.append(row)
            if row.entry.name not in known:
                known.add(row.entry.name)
                parents.append(row.entry.name)
    return rows


def rows_of_old_spans(labels: Labels, index: StoreIndex) -> list[Row]:
    """Return the model's encoded media of release 0.1, as nothing tells whose they are."""
    if not labels.digests.projector:
        return []
    rows = index.with_tokens(OLD_SPAN_TOKENS)
    return [row for row in rows if labels.is_of_model(row.label) and not row.entry.start]


def rows_of_model(labels: Labels, index: StoreIndex) -> list[Row]:
    of_model = filter(labels.is_of_model, index.labels())
    return [row for label in of_model for row in index.with_label(label)]
