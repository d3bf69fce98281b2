"""Applies `context_management`, which clears old reasoning and tool results from a chat."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal, TypeVar

from pydantic import Field

from gateway.chat.conversation import Conversation, Message
from gateway.generation.shortening import count_prompt
from gateway.generation.use import ModelUse
from gateway.http.body import Body

T = TypeVar("T")
_CLEARED = "[cleared, to save context]"
_MOST_EDITS = 8  # each may take a rendering of the prompt


class Amount(Body):
    """A number, with a `type` that says what it counts."""

    type: str = ""
    value: int = Field(0, ge=0)


class ContextEdit(Body):
    """One rule of `context_management`: what to clear, when, and how much to keep."""

    type: str
    trigger: Amount = Amount(type="input_tokens", value=100_000)
    keep: Amount | Literal["all"] | None = None
    exclude_tools: list[str] = []
    clear_tool_inputs: bool | list[str] = False

    def n_kept(self, default: int) -> int | None:
        """Return how many of the latest turns or calls stay, or None if all do."""
        if self.keep is None:
            return default
        return None if self.keep == "all" or self.keep.type == "all" else self.keep.value


class ContextManagement(Body):
    """The `context_management` of a request."""

    edits: list[ContextEdit] = Field([], max_length=_MOST_EDITS)


async def apply_edits(
    conversation: Conversation, asked: ContextManagement, use: ModelUse
) -> Conversation:
    for edit in asked.edits:
        messages = conversation.messages
        if edit.type.startswith("clear_thinking"):
            messages = _without_thoughts(messages, edit.n_kept(1))
        elif edit.type.startswith("clear_tool_uses") and await _is_due(edit, conversation, use):
            messages = _without_results(messages, edit)
        conversation = replace(conversation, messages=messages)
    return conversation


async def _is_due(edit: ContextEdit, conversation: Conversation, use: ModelUse) -> bool:
    """Return whether an edit's trigger is reached, or the prompt does not fit.

    The second counts because clients choose triggers for larger contexts.
    """
    size = await count_prompt(conversation, use)
    n_calls = sum(len(message.tool_calls) for message in conversation.messages)
    reached = n_calls if edit.trigger.type == "tool_uses" else size
    return reached > edit.trigger.value or size >= use.served.info.n_ctx


def _without_thoughts(messages: Sequence[Message], n_kept: int | None) -> tuple[Message, ...]:
    """Clear the reasoning of all but the last turns. A turn answers one message of the user."""
    turns = list(accumulate(int(message.role == "user") for message in messages))
    paired = list(zip(turns, messages, strict=True))
    old = _all_but_last(sorted({turn for turn, message in paired if message.reasoning}), n_kept)
    return tuple(replace(m, reasoning="") if turn in old else m for turn, m in paired)


def _without_results(messages: Sequence[Message], edit: ContextEdit) -> tuple[Message, ...]:
    calls = [call for message in messages for call in message.tool_calls]
    excluded = set(edit.exclude_tools)
    inputs = edit.clear_tool_inputs
    old = _all_but_last([call.id for call in calls if call.name not in excluded], edit.n_kept(3))
    emptied = {call.name for call in calls} if inputs is True else set(inputs or ())

    def cleared(message: Message) -> Message:
        if message.role == "tool" and message.tool_call_id in old:
            return replace(message, content=_CLEARED)
        kept_calls = (
            replace(call, arguments="{}") if call.id in old and call.name in emptied else call
            for call in message.tool_calls
        )
        return replace(message, tool_calls=tuple(kept_calls))

    return tuple(map(cleared, messages))


def _all_but_last(items: Sequence[T], n: int | None) -> set[T]:
    return set() if n is None else set(items[: max(len(items) - n, 0)])
