"""The tokens still in the running, in a buffer that llama.cpp's samplers and numpy both work on."""

import ctypes
from functools import cache

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from worker.engine.native import Pointer

Logits = NDArray[np.float32]
Ids = NDArray[np.integer]

_ENTRY = np.dtype([("id", "<i4"), ("logit", "<f4"), ("p", "<f4")])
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


class Candidates:
    def __init__(self, n_vocab: int) -> None:
        self._all = np.arange(n_vocab, dtype=np.int32)
        self._entries = np.zeros(n_vocab, _ENTRY)
        self._ids: Ids = self._entries["id"]
        self._logits: Logits = self._entries["logit"]
        data = self._entries.ctypes.data_as(ctypes.POINTER(llama_cpp.llama_token_data))
        self._array = llama_cpp.llama_token_data_array(data=data)
        self._reference = ctypes.byref(self._array)

    @property
    def ids(self) -> Ids:
        return self._ids[: self._array.size]

    @property
    def logits(self) -> Logits:
        return self._logits[: self._array.size]

    def set(self, logits: Logits, ids: Ids | None = None) -> None:
        """Start again from these logits: those of `ids`, or of the whole vocabulary."""
        n = len(logits)
        self._ids[:n] = self._all if ids is None else ids
        self._logits[:n] = logits
        self._array.size, self._array.selected, self._array.sorted = n, -1, False

    def id_at(self, place: int) -> int:
        return self._ids.item(place)

    def keep(self, places: Ids) -> None:
        self.set(self.logits[places], self.ids[places])

    def apply(self, sampler: Pointer) -> None:
        llama_cpp.llama_sampler_apply(sampler, self._reference)

    def probabilities(self) -> NDArray[np.float64]:
        logits = self.logits.astype(np.float64)
        weights: NDArray[np.float64] = np.exp(logits - logits.max())
        weights /= weights.sum()
        return weights
