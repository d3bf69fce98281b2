"""Log-probabilities for clients that ask for them."""

import numpy as np

from protocol.results import Candidate, Score
from worker.engine.interface import Ids, Logits
from worker.engine.vocabulary import Vocabulary
from worker.sampling.shortlist import shortlist


def score(
    vocabulary: Vocabulary, token: int, n_top: int, logits: Logits, ids: Ids | None = None
) -> Score:
    """Score a token among `ids`, or among the whole vocabulary."""
    best = float(logits.max())
    normalizer = best + float(np.log(np.exp(logits - best).sum()))

    def candidate(place: int) -> Candidate:
        id = place if ids is None else int(ids[place])
        return Candidate(id, vocabulary.piece(id), logits.item(place) - normalizer)

    places = shortlist(logits, n_top) if n_top else np.empty(0, np.intp)
    places = np.flatnonzero(logits > -np.inf) if places is None else places
    top = places[np.argsort(-logits[places], kind="stable")[:n_top]]
    own = token if ids is None else int((ids == token).argmax())
    return Score(candidate(own), tuple(map(candidate, top.tolist())))
