"""Caches that lost their slot, left where they lie in a shared cache until the room is needed.

Parking copies nothing, and a prefix that several conversations share stays one set of cells.
"""

from worker.engine.cache import KvCache
from worker.slots.shelf import Shelf
from worker.slots.slot import Cached


class Parking:
    def __init__(self, cache: KvCache, shelf: Shelf) -> None:
        self._cache, self._shelf = cache, shelf
        # With a single one, parking a cache would push out the one that is being fetched.
        self._free = list(cache.spare_sequences) if len(cache.spare_sequences) > 1 else []
        self.sequences: dict[Cached, int] = {}  # least recently used first

    def put(self, cached: Cached, sequence: int) -> None:
        """Where there are no spare sequences, it goes straight to the shelf."""
        if self._free or self.shelve_oldest():
            self.sequences[cached] = spare = self._free.pop()
            self._cache.copy(sequence, spare)
        else:
            self._shelf.put(cached, self._cache.save(sequence))

    def renew(self, cached: Cached) -> None:
        """It then keeps its sequence through the next `put`."""
        self.sequences[cached] = self.sequences.pop(cached)

    def drop(self, cached: Cached) -> None:
        self._free.append(spare := self.sequences.pop(cached))
        self._cache.clear(spare)

    def shelve_oldest(self) -> bool:
        """False if nothing is parked."""
        if not self.sequences:
            return False
        oldest, spare = next(iter(self.sequences.items()))
        self._shelf.put(oldest, self._cache.save(spare))
        self.drop(oldest)
        return True
