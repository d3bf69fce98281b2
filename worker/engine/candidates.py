"""The tokens still in the running, in a buffer that llama.cpp's samplers and numpy both work on."""

import ctypes

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from worker.engine.native import Pointer

Logits = NDArray[np.float32]
Ids = NDArray[np.integer]

_ENTRY = np.dtype([("id", "<i4"), ("logit", "<f4"), ("p", "<f4")])
_GROUP = 32
_MEMBERS = np.arange(_GROUP)[:, None]


def shortlist(logits: Logits, k: int) -> Ids | None:
    """A few ids that include the k best, or None where that would save nothing.

    They lie in the k groups with the highest maxima, and at or above the lowest of those. That
    takes one fast pass, where top-k over the whole vocabulary takes several slow ones.
    """
    n_groups = len(logits) // _GROUP
    if k > n_groups // 2:
        return None
    n_grouped = n_groups * _GROUP
    maxima = logits[:n_grouped].reshape(_GROUP, n_groups).max(axis=0)
    groups = maxima.argpartition(n_groups - k)[n_groups - k :]
    ids: Ids = (_MEMBERS * n_groups + groups).ravel()
    if n_grouped < len(logits):
        ids = np.concatenate([ids, np.arange(n_grouped, len(logits))])
    return np.compress(logits[ids] >= maxima[groups[0]], ids)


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
