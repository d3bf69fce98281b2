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
_GROUP = 32
_LEAST = np.finfo(np.float32).min


def shortlist(logits: Logits, k: int) -> Ids | None:
    """A few ids that include the k best and no banned one, or None where that would save nothing.

    They lie in the k groups with the highest maxima, and reach the lowest of those. Finding the
    groups takes one fast pass, where top-k over the whole vocabulary takes several slow ones.
    """
    n_groups = len(logits) // _GROUP
    if k > n_groups // 2:
        return None
    members, rest = _groups(len(logits))
    maxima = np.maximum.reduce(logits[: n_groups * _GROUP].reshape(_GROUP, n_groups))
    best = maxima.argpartition(-k)[-k:]
    ids: Ids = members.take(best, axis=0).ravel()
    ids = np.concatenate([ids, rest]) if len(rest) else ids
    return ids[logits.take(ids) >= max(maxima[best[0]], _LEAST)]


@cache
def _groups(n_vocab: int) -> tuple[Ids, Ids]:
    """The ids in each group, and the few that are left over."""
    ids, n_grouped = np.arange(n_vocab), n_vocab // _GROUP * _GROUP
    return ids[:n_grouped].reshape(_GROUP, -1).T.copy(), ids[n_grouped:]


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

    def keep(self, places: Ids) -> None:
        self.set(self.logits[places], self.ids[places])

    def apply(self, sampler: Pointer) -> None:
        llama_cpp.llama_sampler_apply(sampler, self._reference)

    def probabilities(self) -> NDArray[np.float64]:
        logits = self.logits.astype(np.float64)
        weights: NDArray[np.float64] = np.exp(logits - logits.max())
        weights /= weights.sum()
        return weights
