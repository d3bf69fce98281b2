"""Log-probabilities for clients that ask for them."""

import numpy as np

from protocol.results import Candidate, Score
from worker.engine.candidates import Ids, Logits
from worker.engine.vocabulary import Vocabulary


def score(
    vocabulary: Vocabulary, token: int, n_top: int, logits: Logits, ids: Ids | None = None
) -> Score:
    """Score a token among `ids`, or among the whole vocabulary."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())

    def candidate(place: int) -> Candidate:
        id = place if ids is None else int(ids[place])
        return Candidate(id, vocabulary.piece(id), float(logprobs[place]))

    n_top = min(n_top, int(np.isfinite(logprobs).sum()))
    best = np.argpartition(-logprobs, n_top - 1)[:n_top] if n_top else np.empty(0, np.intp)
    best = best[np.argsort(-logprobs[best], kind="stable")]
    own = token if ids is None else int((ids == token).argmax())
    return Score(candidate(own), tuple(map(candidate, best.tolist())))
