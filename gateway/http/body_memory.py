"""The memory budget that all requests' bodies share. A request that would exceed it waits.

A body's size is known only once it has been read, so each claim grows as its bytes arrive. Several
half-read bodies could then wait for each other for ever. So one request at a time may overdraw.
"""

import asyncio
import ctypes
from collections import Counter
from dataclasses import dataclass, field

from gateway.config.settings import ServerSettings
from gateway.http.errors import ApiError

_SMALL_BYTES = 2**18  # a claim of up to so many never waits
_LARGE_BYTES = 2**23
_LARGE_SHARE = 0.75  # of the memory; the rest is kept for other callers' ordinary requests
_MOST_WAITING = 256  # claims of one caller, as each keeps a connection's buffers
_TRIM_DELAY = 0.5  # seconds, for the request's objects to be freed


@dataclass(eq=False, slots=True)
class Claim:
    """The bytes that one request's body, and the files that it names, are expected to take."""

    memory: "BodyMemory"
    caller: str
    n_bytes: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # several files are read at once

    async def grow(self, n_bytes: int) -> None:
        """Claim more bytes, waiting for them. Raise a 429 if too many wait, or a 503 on timeout."""
        async with self.lock:
            await self.memory.grow(self, n_bytes)

    def shrink(self, n_bytes: int) -> None:
        self.memory.shrink(self, min(n_bytes, self.n_bytes))

    def release(self) -> None:
        if self.n_bytes:
            self.memory.release(self)


class BodyMemory:
    """Grants the budget of --body-memory to claims, oldest first among those that fit."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self._held = Counter[str]()  # by caller, without the claim that overdraws
        self._overdrawing: Claim | None = None
        self._waiting: dict[Claim, tuple[int, asyncio.Event]] = {}  # oldest first
        self._n_freed = 0  # bytes, since the heap was last trimmed

    async def grow(self, claim: Claim, n_bytes: int) -> None:
        if self._try_grow(claim, n_bytes):
            return
        if sum(other.caller == claim.caller for other in self._waiting) >= _MOST_WAITING:
            raise ApiError(429, f"too many large requests wait for {self._limit_text}")
        is_granted = asyncio.Event()
        self._waiting[claim] = n_bytes, is_granted
        try:
            async with asyncio.timeout(self.settings.queue_timeout):
                await is_granted.wait()
        except TimeoutError:
            raise ApiError(503, f"other requests have kept all of {self._limit_text}") from None
        finally:
            self._waiting.pop(claim, None)

    def shrink(self, claim: Claim, n_bytes: int) -> None:
        claim.n_bytes -= n_bytes
        if claim is not self._overdrawing:
            self._held[claim.caller] -= n_bytes
        self._wake_waiting()

    def release(self, claim: Claim) -> None:
        """Free a whole claim. Once much has been freed, schedule a trim of the heap."""
        was_due = self._n_freed > _LARGE_BYTES
        self._n_freed += claim.n_bytes
        if self._n_freed > _LARGE_BYTES and not was_due:
            asyncio.get_running_loop().call_later(_TRIM_DELAY, self._trim_heap)
        self.shrink(claim, claim.n_bytes)

    @property
    def _limit_text(self) -> str:
        return f"the {self.settings.body_memory} MiB of --body-memory"

    def _wake_waiting(self) -> None:
        """End the overdraft if it fits the budget again, and wake the claims that can grow."""
        overdrawing = self._overdrawing
        if overdrawing and self._fits(overdrawing, overdrawing.n_bytes):
            self._held[overdrawing.caller] += overdrawing.n_bytes
            self._overdrawing = None
        for claim, (n_bytes, is_granted) in list(self._waiting.items()):
            if self._try_grow(claim, n_bytes):
                del self._waiting[claim]
                is_granted.set()

    def _try_grow(self, claim: Claim, n_bytes: int) -> bool:
        """Grow a claim if it is small, fits or may overdraw. Return whether it grew."""
        if claim is not self._overdrawing:
            if claim.n_bytes + n_bytes <= _SMALL_BYTES or self._fits(claim, n_bytes):
                self._held[claim.caller] += n_bytes
            elif self._overdrawing is None:
                self._held[claim.caller] -= claim.n_bytes
                self._overdrawing = claim
            else:
                return False
        claim.n_bytes += n_bytes
        return True

    def _fits(self, claim: Claim, n_bytes: int) -> bool:
        capacity: float = self.settings.body_memory * 2**20
        if claim.n_bytes > _LARGE_BYTES or self._held[claim.caller] > capacity * _LARGE_SHARE:
            capacity *= _LARGE_SHARE
        return not n_bytes or self._held.total() + n_bytes <= capacity

    def _trim_heap(self) -> None:
        """Return freed memory to the system. glibc keeps any among live blocks until asked."""
        self._n_freed = 0
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            asyncio.get_running_loop().run_in_executor(None, trim, 0)
