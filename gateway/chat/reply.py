"""What a reply may hold. With a format, it makes both the grammar and the reader."""

from collections.abc import Mapping
from dataclasses import dataclass

from gateway.chat.answer import Constraint
from gateway.chat.parameters import Parameters
from gateway.chat.reasoning import ThoughtState


@dataclass(frozen=True, slots=True)
class Reply:
    stage: ThoughtState
    tools: Mapping[str, Parameters]  # those that may be called
    must_call: bool = False
    parallel: bool = True
    schema: Constraint | None = None
    budget: int = -1
    budget_message: str = ""

    @property
    def may_think(self) -> bool:
        return self.stage not in (ThoughtState.CLOSED, ThoughtState.ANSWERING)

    @property
    def free(self) -> bool:
        """Whether the answer can be any text."""
        return not self.must_call and self.schema is None

    @property
    def constrained(self) -> bool:
        return bool(self.tools) or self.schema is not None or (self.may_think and self.budget >= 0)
