"""The tags between which models think, and where in a reply the prompt leaves off."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto


class ThoughtState(Enum):
    START = auto()  # the model may open a thought
    OPENED = auto()  # the template has opened one
    THINKING = auto()  # the client has begun one
    ANSWERING = auto()


@dataclass(frozen=True, slots=True)
class Tags:
    open: str
    close: str
    after_open: str = ""
    after_close: str = ""
    before_answer: str = ""

    def stage_after(self, prompt: str) -> ThoughtState:
        ending = prompt.rstrip()
        if ending.endswith(self.open):
            return ThoughtState.OPENED
        # Where an answer has a header of its own, a closed message is no sign that one has begun.
        closed = ending.endswith(self.close) and not self.before_answer
        return ThoughtState.ANSWERING if closed else ThoughtState.START


TAGS = (
    Tags("<think>", "</think>", "\n", "\n\n"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>thought", "<channel|>", "\n"),
    Tags("<seed:think>", "</seed:think>"),
)


def find_tags(source: str, spellings: Collection[str]) -> Tags | None:
    """The tags that a template mentions, or else those that its vocabulary has tokens for."""
    mentioned = [tags for tags in TAGS if tags.open in source or tags.close in source]
    known = [tags for tags in TAGS if tags.close in spellings]
    return next(iter(mentioned + known), None)
