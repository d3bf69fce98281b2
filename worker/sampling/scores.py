"""Log-probabilities for clients that ask for them."""

import numpy as np

from protocol.results import Candidate, Score
from worker.engine.interface import Ids, Logits
from worker.engine.vocabulary import Vocabulary
from worker.sampling.shortlist import shortlist_or_all


def score(
    vocabulary: Vocabulary, token: int, n_top: int, logits: Logits, ids: Ids | None = None
) -> Score:
    """Score a token and the `n_top` best, among `ids` or among the whole vocabulary."""
    best = float(logits.max())
    normalizer = best + float(np.log(np.exp(logits - best).sum()))

    def candidate(index: int) -> Candidate:
        id = index if ids is None else int(ids[index])
        return Candidate(id, vocabulary.piece(id), logits.item(index) - normalizer)

    indices = shortlist_or_all(logits, n_top) if n_top else np.empty(0, np.intp)
    top = indices[np.argsort(-logits[indices], kind="stable")[:n_top]]
    token_index = token if ids is None else int((ids == token).argmax())
    return Score(candidate(token_index), tuple(map(candidate, top.tolist())))
