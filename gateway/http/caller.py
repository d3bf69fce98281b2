"""Who is calling."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Caller:
    name: str  # for logs and metrics, and so never a key
    weight: float = 1.0
    priority: int = 0
    admin: bool = False
    models: frozenset[str] | None = None  # names or aliases; None allows all
    max_requests: int | None = None
    tokens_per_minute: int | None = None
    private_cache: bool = False
    digest: bytes = field(default=b"", repr=False)  # of its key

    def may_use(self, *names: str) -> bool:
        """Whether it is allowed the model that goes by these names."""
        return self.models is None or not self.models.isdisjoint(names)

    def salt(self, given: str) -> str:
        """A private cache's salts begin with NUL and its name. Other callers' NUL is escaped."""
        owner = self.name if self.private_cache else ""
        return f"\0{owner}\0{given}" if owner or given.startswith("\0") else given


ANONYMOUS = Caller("anonymous")
