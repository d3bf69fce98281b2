"""The tags between which models think, and where in a reply the prompt leaves off."""

from dataclasses import dataclass
from enum import Enum, auto

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class ThoughtState(Enum):
    START = auto()  # the model may open a thought
    OPENED = auto()  # the template has opened one
    THINKING = auto()  # the client has begun one
    CLOSED = auto()  # there is no thought to come, and the answer is yet to begin
    ANSWERING = auto()


@dataclass(frozen=True, slots=True)
class Tags:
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
