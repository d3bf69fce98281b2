"""Any order of samplers, for one row: llama.cpp's stages, and our random ones between them."""

import math
import threading
from functools import cache

import numpy as np

from protocol.model import NO_TOKEN
from protocol.params import Params
from protocol.stages import Stage
from worker.engine.candidates import Candidates
from worker.engine.interface import Logits
from worker.engine.stages import REMEMBERING, chains_around_xtc
from worker.engine.vocabulary import Vocabulary
from worker.sampling import random_stages
from worker.sampling.shortlist import shortlist
from worker.sampling.steering import steering_for


@cache
def _buffer(_thread: int, n_vocab: int) -> Candidates:
    return Candidates(n_vocab)


class AnyChain:
    def __init__(
        self, params: Params, stages: list[Stage], vocabulary: Vocabulary, mu: float | None
    ) -> None:
        self._params, self._n_vocab = params, vocabulary.size
        self._first, *self._after_xtc = chains = chains_around_xtc(stages, params, vocabulary)
        self._remembering = chains if REMEMBERING.intersection(stages) else []
        self._top_k = params.top_k if stages[:1] == [Stage.TOP_K] else 0
        self._steering = steering_for(params, mu)

    @property
    def mu(self) -> float | None:
        return self._steering.mu if self._steering else None

    @property
    def candidates(self) -> Candidates:
        """What this thread's last draw was among."""
        return _buffer(threading.get_ident(), self._n_vocab)

    def draw(self, logits: Logits, dice: random_stages.RandomValues) -> int:
        params, candidates = self._params, self.candidates
        ids = shortlist(logits, self._top_k) if self._top_k else None
        if ids is None and not logits.min() > -np.inf:
            # Banned tokens must go: llama.cpp's typical sampler makes NaN of their entropy.
            ids = np.flatnonzero(logits > -np.inf)
        if ids is not None and not len(ids):
            return NO_TOKEN
        candidates.set(logits if ids is None else logits.take(ids), ids)
        candidates.apply(self._first.pointer)
        for chain in self._after_xtc:
            if dice.xtc < params.xtc_probability:
                random_stages.exclude_top_choices(candidates, params.xtc_threshold, params.min_keep)
            candidates.apply(chain.pointer)
        place = (self._steering.draw if self._steering else random_stages.draw)(
            candidates, dice.draw
        )
        token = candidates.id_at(place)
        return token if math.isfinite(logits.item(token)) else NO_TOKEN

    def settle(self) -> None:
        """The last draw stands."""
        if self._steering:
            self._steering.settle()

    def accept(self, token: int) -> None:
        for chain in self._remembering:
            chain.accept(token)
