"""From a head's outputs to probabilities and scores."""

import numpy as np
import pytest

from gateway.generation.catalog import ModelConfig, ServedModel
from gateway.generation.heads import activate, find_head, read_logits, relevance_logits, sigmoid
from gateway.http.errors import ApiError
from protocol.model import ScoringHead
from protocol.params import Params
from protocol.results import Ranked
from tests.gateway.pool.scripted import ScriptedPool

TWO = ScoringHead(("a", "b"))
LN3 = np.log(3)


@pytest.mark.parametrize(
    ("head", "logits", "expected"),
    [
        (TWO, [LN3, 0], [0.75, 0.25]),
        (TWO, [1000, -1000], [1, 0]),
        (ScoringHead(("a",)), [LN3], [0.75]),
        (ScoringHead(("a",)), [-1000], [0]),
        (ScoringHead(("a", "b"), "multi_label_classification"), [LN3, 0], [0.75, 0.5]),
        (ScoringHead(("a", "b"), "regression"), [3, -2], [3, -2]),
    ],
)
def test_the_activation_follows_the_head(head, logits, expected):
    assert activate(np.array([logits], float), head)[0] == pytest.approx(expected)


@pytest.mark.parametrize("outputs", [(0.75, 0.25), (1.0, 0.0)])
def test_probabilities_from_llama_cpp_are_not_activated_twice(outputs):
    head = ScoringHead(("yes", "no"), gives_probabilities=True)
    logits = read_logits([Ranked(1, outputs[0], outputs)], head)
    assert np.isfinite(logits).all()
    assert activate(logits, head)[0] == pytest.approx(outputs)
    assert sigmoid(relevance_logits(logits, head)) == pytest.approx([outputs[0]])


def test_a_host_of_the_last_release_is_not_asked_for_every_output():
    scripted = ScriptedPool(2, defaults=Params())
    served = ServedModel("m", scripted.pool, ModelConfig())
    scripted.workers[0].join(head=TWO, defaults=Params())
    with pytest.raises(ApiError, match="upgrade slotpool"):
        find_head(served)
    scripted.workers[1].join(head=TWO, defaults=Params())
    assert find_head(served) == TWO
    with pytest.raises(ApiError, match="try again"):
        read_logits([Ranked(1, 0.5)], TWO)
