"""The general path: llama.cpp's samplers in any order, with our random stages between them."""

import math
import threading
from functools import cache

import numpy as np

from protocol.model import NO_TOKEN
from protocol.params import Params
from protocol.stages import Stage
from worker.engine.candidates import Candidates
from worker.engine.interface import Logits
from worker.engine.stages import STATEFUL_STAGES, chains_around_xtc
from worker.engine.vocabulary import Vocabulary
from worker.sampling.adaptive import create_adaptive_draw
from worker.sampling.random_stages import RandomValues, draw_index, exclude_top_choices
from worker.sampling.shortlist import shortlist


@cache
def _buffer_of_thread(_thread: int, n_vocab: int) -> Candidates:
    return Candidates(n_vocab)


class SamplerChain:
    """One task's chain of stages, which runs on one whole row at a time."""

    def __init__(
        self, params: Params, stages: list[Stage], vocabulary: Vocabulary, mu: float | None
    ) -> None:
        self._params = params
        self._n_vocab = vocabulary.size
        chains = chains_around_xtc(stages, params, vocabulary)
        self._before_xtc, *self._after_xtc = chains
        self._stateful = chains if STATEFUL_STAGES.intersection(stages) else []
        self._starts_with_top_k = stages[:1] == [Stage.TOP_K]
        self._adaptive = create_adaptive_draw(params, mu)

    @property
    def mu(self) -> float | None:
        return self._adaptive.mu if self._adaptive else None

    @property
    def candidates(self) -> Candidates:
        """The candidates that were left for this thread's last draw."""
        return _buffer_of_thread(threading.get_ident(), self._n_vocab)

    def draw(self, logits: Logits, random: RandomValues) -> int:
        """Run the stages and return the drawn token, or NO_TOKEN if all are banned."""
        params = self._params
        candidates = self.candidates
        ids = shortlist(logits, params.top_k) if self._starts_with_top_k else None
        if ids is None and not logits.min() > -np.inf:
            # Banned tokens must go: llama.cpp's typical sampler makes NaN of their entropy.
            ids = np.flatnonzero(logits > -np.inf)
        if ids is None:
            candidates.set(logits)
        elif len(ids):
            candidates.set(logits.take(ids), ids)
        else:
            return NO_TOKEN

        candidates.apply(self._before_xtc.pointer)
        for chain in self._after_xtc:
            if random.xtc < params.xtc_probability:
                exclude_top_choices(candidates, params.xtc_threshold, params.min_keep)
            candidates.apply(chain.pointer)
        if self._adaptive:
            index = self._adaptive.draw_index(candidates, random.draw)
        else:
            index = draw_index(candidates, random.draw)
        token = candidates.id_at(index)
        return token if math.isfinite(logits.item(token)) else NO_TOKEN

    def update_mu(self) -> None:
        """Update Mirostat or adaptive-p with the last draw, once no grammar can refuse it."""
        if self._adaptive:
            self._adaptive.update_mu()

    def accept(self, token: int) -> None:
        for chain in self._stateful:
            chain.accept(token)
