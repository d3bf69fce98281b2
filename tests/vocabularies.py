"""Vocabularies loaded in the test's own process."""

from functools import cache

from protocol.messages import TOKENIZER, Status
from worker.engine.vocabulary import Vocabulary
from worker.engine.weights import Weights
from worker.settings.model import ModelSettings
from worker.settings.spec import Placement, Route, Sizes, Spec


@cache
def vocabulary_of(path):
    status, sizes = Status("", TOKENIZER, "", "CPU"), Sizes(1, 256, 256, True, 256, 256, 0)
    spec = Spec(status, Route(""), str(path), ModelSettings(), sizes, Placement())
    return Vocabulary(Weights(str(path), spec, vocabulary_only=True))
