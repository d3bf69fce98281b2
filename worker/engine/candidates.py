"""The tokens still in the running, in a buffer that llama.cpp's samplers and numpy both work on."""

import ctypes

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from worker.engine.native import Pointer

Logits = NDArray[np.float32]
Ids = NDArray[np.integer]

_ENTRY = np.dtype([("id", "<i4"), ("logit", "<f4"), ("p", "<f4")])
_GROUP = 64


def shortlist(logits: Logits, k: int) -> Ids | None:
    """A few ids that include the k best, or None where that would save nothing.

    The k-th best of the groups' maxima is a floor under the k-th best logit. Finding it is ten
    times cheaper than handing the whole vocabulary to top-k.
    """
    n_groups = len(logits) // _GROUP
    if k > n_groups // 2:
        return None
    maxima = logits[: n_groups * _GROUP].reshape(_GROUP, n_groups).max(axis=0)
    maxima.partition(n_groups - k)
    return np.flatnonzero(logits >= maxima[n_groups - k])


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
