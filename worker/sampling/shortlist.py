"""The best logits of a whole row, found on the host."""

from functools import cache

import numpy as np

from worker.engine.interface import Ids, Logits

_LEAST = float(np.finfo(np.float32).min)
_SHORT_ROW = 2**16  # logits; one that stays in a core's cache is cheap to read twice
_SHORT_GROUPS = 512  # how many groups a short row has
_LONG_GROUP = 32  # how many logits each group of a long row has


def shortlist(logits: Logits, k: int) -> Ids | None:
    """A few ids that include the k best and no banned one, or None where that would save nothing.

    The k-th highest of the groups' maxima is a bar that at least k logits reach, and few more do.
    Finding it takes one fast pass, where top-k over the whole vocabulary takes several slow ones.
    """
    n = len(logits)
    n_groups = _SHORT_GROUPS if n <= _SHORT_ROW else n // _LONG_GROUP
    if not k <= n_groups <= n:
        return None
    maxima = np.maximum.reduce(logits[: n - n % n_groups].reshape(-1, n_groups))
    if n <= _SHORT_ROW:
        maxima.sort()
        return (logits >= max(maxima.item(-k), _LEAST)).nonzero()[0]
    best = maxima.argpartition(-k)[-k:]
    members, rest = _groups(n)
    ids: Ids = np.concatenate([members.take(best, axis=0).ravel(), rest])
    return ids[logits.take(ids) >= max(maxima.item(best[0]), _LEAST)]


@cache
def _groups(n_vocab: int) -> tuple[Ids, Ids]:
    """The ids in each group of a long row, and the few that are left over."""
    ids, n_grouped = np.arange(n_vocab), n_vocab - n_vocab % _LONG_GROUP
    return ids[:n_grouped].reshape(_LONG_GROUP, -1).T.copy(), ids[n_grouped:]
