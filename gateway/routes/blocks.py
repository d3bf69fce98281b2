"""What Messages and Responses share: a reply made of blocks of reasoning, text or a call."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pydantic_core
from pydantic import field_validator

from gateway.chat.events import CallArguments, CallStart, ChatEvent, Reasoning, Text
from gateway.generation.choices import Choice, Delta, is_json
from gateway.generation.formats import GuidedBody
from gateway.routes.renderer import Renderer


class OneReplyBody(GuidedBody):
    """The body of a dialect that gives one choice, and has its own field for a schema."""

    response_format: Any = None
    json_schema: Any = None

    @field_validator("response_format", "json_schema")
    @classmethod
    def _refuse_chat_fields(cls, _: Any) -> None:
        raise ValueError(
            "use text.format in a Responses request, or output_config.format in Messages"
        )

    @field_validator("n")
    @classmethod
    def _refuse_several(cls, n: int) -> int:
        if n > 1:
            raise ValueError("this route gives one reply; for several, use /v1/chat/completions")
        return n


@dataclass(slots=True)
class Block:
    """A stretch of reasoning, a stretch of text, or one tool call."""

    index: int
    start: Text | Reasoning | CallStart
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_cut_call(self) -> bool:
        """Whether it is a call whose arguments were cut short."""
        return isinstance(self.start, CallStart) and not is_json(self.text)


class BlockRenderer(Renderer):
    """A renderer that streams each block as an opening, its growing text, and a closing."""

    def __init__(self) -> None:
        self.streamed: list[Block] = []

    @abstractmethod
    def block_opened(self, block: Block) -> bytes: ...

    @abstractmethod
    def block_grew(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def block_closed(self, block: Block, choice: Choice, *, last: bool) -> bytes: ...

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        blocks = self.streamed
        data = b""
        for event in delta.events:
            if _add_event(event, blocks):
                if len(blocks) > 1:
                    data += self.block_closed(blocks[-2], choice, last=False)
                data += self.block_opened(blocks[-1])
            if not isinstance(event, CallStart):
                data += self.block_grew(blocks[-1], event.text)
        if delta.output.ended and blocks:
            data += self.block_closed(blocks[-1], choice, last=True)
        return data


def blocks_of(events: Sequence[ChatEvent]) -> list[Block]:
    blocks: list[Block] = []
    for event in events:
        _add_event(event, blocks)
    return blocks


def close_partial_json(arguments: str) -> str | None:
    """Close JSON text that a limit may have cut short, after its last whole value.

    The anthropic SDK makes the same of such a stream. Return None if the text is not JSON.
    """
    if is_json(arguments):
        return arguments
    try:
        members = pydantic_core.from_json(arguments, allow_partial=True)
    except ValueError:
        return None
    return pydantic_core.to_json(members, inf_nan_mode="null").decode()


def _add_event(event: ChatEvent, blocks: list[Block]) -> bool:
    """Add an event to the last block or to a new one, and return whether it began one."""
    if isinstance(event, CallStart):
        blocks.append(Block(len(blocks), event))
        return True
    began = False
    if not isinstance(event, CallArguments):
        began = not blocks or type(blocks[-1].start) is not type(event)
        if began:
            blocks.append(Block(len(blocks), event))
    blocks[-1].pieces.append(event.text)
    return began
