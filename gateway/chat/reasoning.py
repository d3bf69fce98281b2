"""The tags around a model's reasoning, and the state in which a reply starts.

A thought is one block of reasoning, such as `<think>...</think>`.
"""

from dataclasses import dataclass
from enum import Enum, auto

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class ThoughtState(Enum):
    """Where the prompt leaves off, relative to the reply's thought."""

    START = auto()  # the model may open a thought
    OPENED = auto()  # the template has opened one
    THINKING = auto()  # the client has begun one
    CLOSED = auto()  # there is no thought to come, and the answer is yet to begin
    ANSWERING = auto()  # the prompt ends within the answer


@dataclass(frozen=True, slots=True)
class ReasoningTags:
    """The markers that open and close a thought, and the whitespace that follows each."""

    open: str
    close: str
    after_open: str = ""
    after_close: str = ""
    variants: tuple[tuple[str, str], ...] = ()  # the tags of other efforts
    recurs: bool = False  # whether the tags are markup in the middle of an answer too

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.open, *(opening for opening, _ in self.variants))

    @property
    def closings(self) -> tuple[str, ...]:
        return (self.close, *(closing for _, closing in self.variants))
