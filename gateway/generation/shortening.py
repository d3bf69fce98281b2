"""Shortens a conversation that does not fit, by leaving out its oldest turns."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile

from gateway.chat.conversation import Conversation, Message
from gateway.generation.conversation import render_turn, tokenize_turn
from gateway.generation.errors import is_overflow
from gateway.generation.use import ModelUse
from gateway.http.errors import ApiError
from protocol.tokens import count

_GAP = "\n[...]\n"


async def count_prompt(conversation: Conversation, use: ModelUse) -> int:
    """Return the tokens of a conversation's prompt, or `sys.maxsize` if it is too long to count."""
    turn = await render_turn(conversation, use)
    try:
        return count(await tokenize_turn(turn, use))
    except ApiError as error:
        if not is_overflow(error):
            raise
        return sys.maxsize


async def shorten_conversation(
    conversation: Conversation, n_predict: int, use: ModelUse
) -> Conversation:
    """Return the conversation, cut if it does not fit.

    A cut leaves room for a reply: `n_predict`, up to a quarter of the context.
    """
    n_ctx = use.served.info.n_ctx
    reserve = min(n_predict, n_ctx // 4) if n_predict > 0 else n_ctx // 4
    needed = reserve if n_predict > 0 else 1
    if await count_prompt(conversation, use) + needed <= n_ctx:
        return conversation
    room = n_ctx - reserve
    starts = list(_cut_points(conversation.messages, n_ctx // 2))
    low, high = 0, len(starts)
    while low < high:
        middle = (low + high) // 2
        if await count_prompt(_drop_before(conversation, starts[middle]), use) <= room:
            high = middle
        else:
            low = middle + 1
    if low < len(starts):
        return _drop_before(conversation, starts[low])
    if starts:
        conversation = _drop_before(conversation, starts[-1])
    return await _cut_middles(conversation, room, use)


def _cut_points(messages: Sequence[Message], stride: int) -> Iterator[int]:
    """Yield the indexes of the messages at which the kept part may begin.

    They are `stride` characters apart, counted from the beginning. So a growing conversation is cut
    at the same one for many turns, and its prefix stays cached. The last turn is always one.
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


def _drop_before(conversation: Conversation, start: int) -> Conversation:
    """Drop the messages before `start`, but for the system prompt and the question in hand.

    That is the user's last message before `start`, if the first kept message is not the user's.
    """
    before, after = conversation.messages[:start], conversation.messages[start:]
    system = takewhile(lambda message: message.role == "system", before)
    questions = [m for m in before if m.role == "user"] if after[0].role != "user" else []
    return replace(conversation, messages=(*system, *questions[-1:], *after))


async def _cut_middles(conversation: Conversation, room: int, use: ModelUse) -> Conversation:
    """Cut the middle out of long texts until the prompt fits. System messages stay whole."""
    lengths = [len(m.content) for m in conversation.messages if m.role != "system"]
    low = len(_GAP)
    high = min(max(lengths, default=0), 16 * room)
    best = conversation
    while high - low > low // 16:
        middle = (low + high + 1) // 2
        messages = tuple(_without_middle(message, middle) for message in conversation.messages)
        shorter = replace(conversation, messages=messages)
        if await count_prompt(shorter, use) <= room:
            low = middle
            best = shorter
        else:
            high = middle - 1
    return best


def _without_middle(message: Message, n_characters: int) -> Message:
    text = message.content
    if message.role == "system" or len(text) <= n_characters:
        return message
    half = n_characters // 2
    return replace(message, content=text[:half] + _GAP + text[-half:])
