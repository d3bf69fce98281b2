"""What a reply may hold. A format makes both its grammar and its reader from this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from gateway.chat.answer import Constraint
from gateway.chat.cursor import Cursor, Reading
from gateway.chat.lark import Lark
from gateway.chat.output import Output
from gateway.chat.parameters import Parameters
from gateway.chat.reasoning import Tags, ThoughtState


@dataclass(frozen=True, slots=True)
class Reply:
    tags: Tags | None
    stage: ThoughtState
    budget: int
    tools: Mapping[str, Parameters]  # those that may be called
    must_call: bool
    parallel: bool
    schema: Constraint | None

    @property
    def may_think(self) -> bool:
        return self.tags is not None and self.stage is not ThoughtState.ANSWERING

    @property
    def free(self) -> bool:
        """Whether the answer can be any text."""
        return not self.must_call and self.schema is None

    @property
    def constrained(self) -> bool:
        return bool(self.tools) or self.schema is not None or (self.may_think and self.budget >= 0)


class Format(Protocol):
    """How a family of models lays out its replies."""

    @property
    def name(self) -> str: ...

    @property
    def own_tags(self) -> Tags | None:
        """Set where thoughts are part of the layout, so that every reply needs reading."""

    @property
    def short_ids(self) -> bool:
        """Whether the template insists on call ids of nine letters and digits."""

    @property
    def markers(self) -> str:
        """Text that spells every special token which a reply with calls can hold."""

    def example(self, name: str, key: str, value: str, call_id: str) -> str:
        """A call with one string argument, as the model writes it."""

    def is_in(self, prompt: str, name: str, key: str, value: str, call_id: str) -> bool:
        """Whether `prompt` holds such a call in this format."""

    def rule(self, lark: Lark, reply: Reply) -> str: ...

    def read(self, cursor: Cursor, reply: Reply, output: Output) -> Reading[None]: ...
