"""Vocabularies loaded in the test's own process."""

from functools import cache

from worker.engine.vocabulary import Vocabulary
from worker.engine.weights import Weights


@cache
def vocabulary_of(path):
    return Vocabulary(Weights(str(path), [str(path)], ()))
