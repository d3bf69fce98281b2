"""Which cached sequences and stored entries belong to a conversation that is to be erased.

The old branch of an edited turn looks just like another conversation that began alike. So all that
begins as the conversation does is erased with it, under its own salt. Only another slot's
conversation is spared, since that slot can be erased in its turn.
"""

from collections.abc import Sequence as Several
from typing import NamedTuple

from protocol.tasks import CachedConversation
from protocol.tokens import common_prefix
from worker.kv.labels import Labels
from worker.kv.names import SHORTEST, TEMPLATE_TAIL
from worker.kv.store import Row, Store
from worker.scheduling.sequence import Sequence


class Branches(NamedTuple):
    """The entries under a root that begin with some tokens, and all that go on from them."""

    root: bytes
    beginning: bytes
    names: tuple[bytes, ...] = ()  # of entries known to be among them, which a tier may lack


def belongs_to(sequence: Sequence, conversation: CachedConversation, *, has_slot: bool) -> bool:
    if sequence.key.salt != conversation.salt:
        return False
    n_shared = common_prefix(sequence.tokens.tobytes(), conversation.tokens)
    if n_shared == len(sequence.tokens):
        return True
    if not has_slot:
        return n_shared >= SHORTEST
    # Another slot's is spared, unless its whole prompt is part of this conversation.
    return n_shared >= max(sequence.n_prompt - TEMPLATE_TAIL, SHORTEST)


def rows_of(branches: Several[Branches], store: Store, known: set[bytes]) -> list[Row]:
    """Return a store's rows of these branches, and add their names to `known`.

    A quicker tier may have an entry whose parent only a slower tier has, so that is searched first.
    """
    rows = [row for each in branches for row in store.children(each.root, each.beginning)]
    known.update(name for each in branches for name in each.names)
    known.update(row.entry.name for row in rows)
    parents = list(known)
    while parents:
        for row in store.children(parents.pop()):
            rows.append(row)
            if row.entry.name not in known:
                known.add(row.entry.name)
                parents.append(row.entry.name)
    return rows


def rows_of_model(labels: Labels, store: Store) -> list[Row]:
    own = filter(labels.is_of_model, store.labels())
    return [row for label in own for row in store.labelled(label)]
