"""llama.cpp's `llama_token_data_array`, in a buffer that numpy can work on too."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from worker.engine.interface import Ids, Logits
from worker.engine.library import llama_cpp
from worker.engine.native import Pointer

_ENTRY = np.dtype([("id", "<i4"), ("logit", "<f4"), ("p", "<f4")])


class Candidates:
    """The tokens that the sampler stages have left so far, with their logits."""

    def __init__(self, n_vocab: int) -> None:
        self._all_ids = np.arange(n_vocab, dtype=np.int32)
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
        self._ids[:n] = self._all_ids if ids is None else ids
        self._logits[:n] = logits
        self._array.size = n
        self._array.selected = -1
        self._array.sorted = False

    def id_at(self, index: int) -> int:
        return self._ids.item(index)

    def keep(self, indices: Ids) -> None:
        self.set(self.logits[indices], self.ids[indices])

    def apply(self, sampler: Pointer) -> None:
        llama_cpp.llama_sampler_apply(sampler, self._reference)

    def probabilities(self) -> NDArray[np.float64]:
        logits = self.logits.astype(np.float64)
        weights: NDArray[np.float64] = np.exp(logits - logits.max())
        weights /= weights.sum()
        return weights
