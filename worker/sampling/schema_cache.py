"""A cache of compiled schemas, so that each is compiled once however many tasks bring it."""

import threading
from functools import lru_cache

from worker.engine.grammars import GrammarMatcher
from worker.engine.vocabulary import Vocabulary

_CACHE_SIZE = 16  # agents send the same tools each turn


class _Entry:
    def __init__(self, _text: str) -> None:
        self.lock = threading.Lock()
        self.result: GrammarMatcher | str | None = None  # a string says why compiling failed


class SchemaCache:
    """The most recent schemas, compiled. A thread waits only for the schema that it asks for."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._entry_for = lru_cache(_CACHE_SIZE)(_Entry)

    def start(self, text: str) -> GrammarMatcher:
        """Return a new matcher at the schema's start. Raise ValueError if it does not compile."""
        with self._lock:
            entry = self._entry_for(text)
        with entry.lock:
            if entry.result is None:
                try:
                    entry.result = GrammarMatcher.compiled(text, self._vocabulary)
                except ValueError as error:
                    entry.result = str(error)
            if isinstance(entry.result, str):
                raise ValueError(entry.result)
            return entry.result.copy()
