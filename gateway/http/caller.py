"""Who is calling."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Caller:
    name: str  # for logs and metrics, and so never a key
    weight: float = 1.0
    priority: int = 0


ANONYMOUS = Caller("anonymous")
