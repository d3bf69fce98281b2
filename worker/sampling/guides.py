"""Schemas, compiled once however many tasks bring the same one."""

import threading
from functools import lru_cache

from worker.engine.constraints import GrammarMatcher
from worker.engine.vocabulary import Vocabulary

_KEPT = 16  # agents send the same tools each turn


class _Compiled:
    def __init__(self, _text: str) -> None:
        self.lock = threading.Lock()
        self.outcome: GrammarMatcher | str | None = None  # text is the reason why it cannot be


class Guides:
    """For any thread. One that wants a schema being compiled waits for it, and for no other."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._lock = vocabulary, threading.Lock()
        self._entry = lru_cache(_KEPT)(_Compiled)

    def start(self, text: str) -> GrammarMatcher:
        with self._lock:
            entry = self._entry(text)
        with entry.lock:
            if entry.outcome is None:
                try:
                    entry.outcome = GrammarMatcher.compiled(text, self._vocabulary)
                except ValueError as error:
                    entry.outcome = str(error)
            if isinstance(entry.outcome, str):
                raise ValueError(entry.outcome)
            return entry.outcome.copy()
