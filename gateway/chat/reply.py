"""What one reply may contain."""

from collections.abc import Mapping
from dataclasses import dataclass

from gateway.chat.answer import Constraint
from gateway.chat.parameters import Parameters
from gateway.chat.reasoning import ThoughtState


@dataclass(frozen=True, slots=True)
class ReplySpec:
    """A request's rules for a reply. With a `Format`, they determine its grammar and its reader."""

    state: ThoughtState
    tools: Mapping[str, Parameters]  # those that may be called
    must_call: bool = False
    parallel: bool = True
    schema: Constraint | None = None
    budget: int = -1  # reasoning tokens; negative for no limit, as in the API
    budget_message: str = ""  # ends a thought that has spent its budget

    @property
    def may_think(self) -> bool:
        return self.state not in (ThoughtState.CLOSED, ThoughtState.ANSWERING)

    @property
    def allows_free_text(self) -> bool:
        """Whether the answer can be any text."""
        return not self.must_call and self.schema is None

    @property
    def constrained(self) -> bool:
        """Whether the reply needs a grammar."""
        return bool(self.tools) or self.schema is not None or (self.may_think and self.budget >= 0)
