"""Turns the outputs of a model's scoring head into logits, probabilities and scores."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gateway.generation.catalog import ServedModel
from gateway.http.errors import ApiError
from protocol.model import ScoringHead
from protocol.results import Ranked

Rows = NDArray[np.float64]  # a row for each input, and a column for each label

_YES_OR_NO = ("yes", "no")  # the labels of Qwen3's rerankers
_LEAST_PROBABILITY = float(np.finfo(np.float32).tiny)
_UPGRADE = "a worker of this model runs a release that lacks this route; upgrade slotpool there"


def find_head(served: ServedModel) -> ScoringHead:
    """Return a model's head. Raise a 501 unless all of its workers report every output."""
    head = served.info.head
    if head is None or any(w.info and not w.info.head for w in served.pool.workers.connected):
        raise ApiError(501, _UPGRADE)
    return head


def read_logits(results: Sequence[Ranked], head: ScoringHead) -> Rows:
    """Return the logits. If llama.cpp has applied a softmax, they are off by a constant a row."""
    if any(len(result.outputs) != len(head.labels) for result in results):
        raise ApiError(503, "the model's workers changed while this request ran; try again")
    outputs = np.array([result.outputs for result in results], np.float64)
    if head.gives_probabilities:
        return np.log(np.maximum(outputs, _LEAST_PROBABILITY))
    return outputs


def activate(logits: Rows, head: ScoringHead) -> Rows:
    """Apply the function that the head was trained with: a softmax, a sigmoid or none."""
    if head.problem_type == "regression":
        return logits
    if head.problem_type == "multi_label_classification" or len(head.labels) == 1:
        return sigmoid(logits)
    weights: Rows = np.exp(logits - logits.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def sigmoid(logits: Rows) -> Rows:
    return np.exp(-np.logaddexp(0, -logits))


def gives_one_score(head: ScoringHead) -> bool:
    """Return whether the head is a reranker's, as opposed to a classifier's."""
    return len(head.labels) == 1 or head.labels == _YES_OR_NO


def relevance_logits(logits: Rows, head: ScoringHead) -> Rows:
    """Return one logit for each input of a reranker: its only one, or that of yes against no."""
    if head.labels == _YES_OR_NO:
        return logits[:, 0] - logits[:, 1]
    return logits[:, 0]
