"""A quick approximation of top-k on the host, which narrows a whole row to a few candidates."""

from functools import cache

import numpy as np

from worker.engine.interface import Ids, Logits

_MIN_LOGIT = float(np.finfo(np.float32).min)
_SHORT_ROW = 2**16  # logits; a row that stays in a core's cache is cheap to read twice
_GROUPS_OF_SHORT_ROW = 512
_GROUP_SIZE_OF_LONG_ROW = 32


def shortlist(logits: Logits, k: int) -> Ids | None:
    """Return a few ids that include the k best and no banned one, or None if that saves nothing.

    The k-th highest of the groups' maxima is a bar that at least k logits reach, and few more do.
    Finding it takes one fast pass, where top-k over the whole vocabulary takes several slow ones.
    """
    n = len(logits)
    n_groups = _GROUPS_OF_SHORT_ROW if n <= _SHORT_ROW else n // _GROUP_SIZE_OF_LONG_ROW
    if not k <= n_groups <= n:
        return None
    maxima = np.maximum.reduce(logits[: n - n % n_groups].reshape(-1, n_groups))
    if n <= _SHORT_ROW:
        maxima.sort()
        return (logits >= max(maxima.item(-k), _MIN_LOGIT)).nonzero()[0]
    best = maxima.argpartition(-k)[-k:]
    members, rest = _group_ids(n)
    ids: Ids = np.concatenate([members.take(best, axis=0).ravel(), rest])
    return ids[logits.take(ids) >= max(maxima.item(best[0]), _MIN_LOGIT)]


def shortlist_or_all(logits: Logits, k: int) -> Ids:
    """Return the shortlist, or without one, all ids that are not banned."""
    ids = shortlist(logits, k)
    return np.flatnonzero(logits > -np.inf) if ids is None else ids


@cache
def _group_ids(n_vocab: int) -> tuple[Ids, Ids]:
    """Return the ids in each group of a long row, and the few that are left over."""
    ids = np.arange(n_vocab)
    n_grouped = n_vocab - n_vocab % _GROUP_SIZE_OF_LONG_ROW
    return ids[:n_grouped].reshape(_GROUP_SIZE_OF_LONG_ROW, -1).T.copy(), ids[n_grouped:]
