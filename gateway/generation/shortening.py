"""Leaving out the oldest turns of a conversation that does not fit."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile

from gateway.chat.conversation import Conversation, Message
from gateway.generation.conversation import prepare, prompt_tokens
from gateway.generation.errors import is_overflow
from gateway.generation.use import ModelUse
from gateway.http.errors import ApiError
from protocol.tokens import count

_GAP = "\n[...]\n"


async def prompt_size(conversation: Conversation, use: ModelUse) -> int:
    """In tokens. One that is too long even to tokenize counts as endless."""
    turn = await prepare(conversation, use)
    try:
        return count(await prompt_tokens(turn, use))
    except ApiError as error:
        if not is_overflow(error):
            raise
        return sys.maxsize


async def shortened(conversation: Conversation, n_predict: int, use: ModelUse) -> Conversation:
    """Once cut, it leaves room for a reply: `n_predict`, up to a quarter of the context."""
    n_ctx = use.served.info.n_ctx
    reserve = min(n_predict, n_ctx // 4) if n_predict > 0 else n_ctx // 4
    if await prompt_size(conversation, use) + (reserve if n_predict > 0 else 1) <= n_ctx:
        return conversation
    room, starts = n_ctx - reserve, list(_starts(conversation.messages, n_ctx // 2))
    low, high = 0, len(starts)
    while low < high:
        middle = (low + high) // 2
        if await prompt_size(_from(conversation, starts[middle]), use) <= room:
            high = middle
        else:
            low = middle + 1
    if low < len(starts):
        return _from(conversation, starts[low])
    return await _abridged(_from(conversation, starts[-1]) if starts else conversation, room, use)


def _starts(messages: Sequence[Message], stride: int) -> Iterator[int]:
    """Where what is kept may begin.

    They are `stride` characters apart, counted from the beginning, so that a growing conversation
    has the same one for many turns, and its prefix stays cached. The last turn is always one.
    """
    turns = [i for i, message in enumerate(messages) if message.role in ("user", "assistant")]
    passed = 0
    for previous, index in pairwise(turns):
        passed += sum(map(_characters, messages[previous:index]))
        if passed >= stride or index == turns[-1]:
            passed = 0
            yield index


def _characters(message: Message) -> int:
    calls = sum(len(call.arguments) for call in message.tool_calls)
    return len(message.content) + len(message.reasoning) + calls


def _from(conversation: Conversation, start: int) -> Conversation:
    """The system prompt stays, and so does the question that the first kept turn answers."""
    before, after = conversation.messages[:start], conversation.messages[start:]
    system = takewhile(lambda message: message.role == "system", before)
    questions = [m for m in before if m.role == "user"] if after[0].role != "user" else []
    return replace(conversation, messages=(*system, *questions[-1:], *after))


async def _abridged(conversation: Conversation, room: int, use: ModelUse) -> Conversation:
    """The last turn alone is too long, so its texts lose their middles. Instructions stay whole."""
    lengths = [len(m.content) for m in conversation.messages if m.role != "system"]
    low, high, best = len(_GAP), min(max(lengths, default=0), 16 * room), conversation
    while high - low > low // 16:
        middle = (low + high + 1) // 2
        messages = tuple(_without_middle(message, middle) for message in conversation.messages)
        if await prompt_size(shorter := replace(conversation, messages=messages), use) <= room:
            low, best = middle, shorter
        else:
            high = middle - 1
    return best


def _without_middle(message: Message, n_characters: int) -> Message:
    if message.role == "system" or len(text := message.content) <= n_characters:
        return message
    half = n_characters // 2
    return replace(message, content=text[:half] + _GAP + text[-half:])
