"""The tokens still in the running, in a buffer that llama.cpp's samplers and numpy both work on."""

import ctypes

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from worker.engine.interface import Ids, Logits
from worker.engine.native import Pointer

_ENTRY = np.dtype([("id", "<i4"), ("logit", "<f4"), ("p", "<f4")])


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
