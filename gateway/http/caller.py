"""The identity of a request's client."""

import hashlib
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Caller:
    """The holder of one API key, with its limits and permissions."""

    name: str  # for logs and metrics, and so never a key
    weight: float = 1.0
    priority: int = 0
    admin: bool = False
    models: frozenset[str] | None = None  # names or aliases; None allows all
    max_requests: int | None = None
    tokens_per_minute: int | None = None
    private_cache: bool = False  # even if the server is told that all keys share
    cache_group: str = ""  # the keys of one group share cached prompts
    cache_owner: str = ""  # whose cache it uses; empty for the one that has no owner
    digest: bytes = field(default=b"", repr=False)  # of its key
    is_batch: bool = False  # for the lines of its batches, which use only spare capacity

    @property
    def owner(self) -> str:
        """Whose things it finds in the store. This is the same after a restart, and on any node."""
        if self.name.startswith("key:"):  # its number may go to another key at the next start
            return f"key:{hashlib.sha256(self.digest.hex().encode()).hexdigest()}"
        return self.name

    def may_use(self, *names: str) -> bool:
        """Return whether the caller may use the model that has these names."""
        return self.models is None or not self.models.isdisjoint(names)

    def salt(self, given: str) -> str:
        """Return its tasks' cache salt: NUL, the cache's owner, NUL, and the request's salt.

        With no owner it is the request's salt alone, unless that could pass for an owner's.
        """
        owner = self.cache_owner
        return f"\0{owner}\0{given}" if owner or given.startswith("\0") else given


ANONYMOUS = Caller("anonymous")
