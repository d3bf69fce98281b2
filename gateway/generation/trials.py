"""Finds what to leave out of a request's schemas, so that the grammar compiler takes them.

Only the tokenizer process may compile, since that can crash or never end. So the search is by
trial: of tools first, and then of the keywords in those that fail. Its outcome is remembered.
"""

import hashlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import orjson

from gateway.chat.conversation import Conversation, Expression, Tool
from gateway.chat.parameters import relaxed_parameters
from gateway.chat.relaxing.relax import WHOLE, Omission, Relaxed, shown
from gateway.chat.tools import NAME_RULE, is_callable

log = logging.getLogger(__name__)

T = TypeVar("T")
Compiles = Callable[[Conversation], Awaitable[bool]]

_REMEMBERED = 2**14  # schemas
_PATIENCE = 20.0  # seconds; what is still in doubt after them is left out
_LOGGED = 8  # omissions of one schema

_skipped: OrderedDict[bytes, tuple[str, ...]] = OrderedDict()
_lock = threading.Lock()


class Trials:
    """One conversation's schemas, for one model. All but `search` may run in a thread."""

    def __init__(self, conversation: Conversation, model: str) -> None:
        self._tool_keys = [
            _key(model, tool.name, tool.parameters, tool.skipped) for tool in conversation.tools
        ]
        self._answer_key = _key(model, None, conversation.schema)
        tools = zip(conversation.tools, self._tool_keys, strict=True)
        self.conversation = replace(
            conversation,
            tools=tuple(replace(t, skipped=t.skipped or _skipped.get(key, ())) for t, key in tools),
            skipped=_skipped.get(self._answer_key, ()),
        )
        self._given = conversation
        self._deadline = 0.0

    def suspects(self) -> list[list[str]]:
        """The places that the search may leave out: the answer's, and then each tool's."""
        answer = _relaxed_answer(replace(self._given, skipped=()))
        tools = (relaxed_parameters(tool).narrowing for tool in self._given.tools)
        return [answer.narrowing if answer else [], *tools]

    async def search(self, suspects: list[list[str]], compiles: Compiles) -> bool:
        """Tells whether it changed the conversation into one that compiles."""
        given, self._deadline = self._given, time.monotonic() + _PATIENCE
        lenient = replace(given, strict=False)
        # By a schema's number in `suspects`.
        skipped = dict(enumerate([tuple(suspects[0]), *[(WHOLE,)] * len(given.tools)]))

        async def passes(trial: dict[int, tuple[str, ...]]) -> bool:
            tools = [replace(t, strict=False) for t in given.tools]
            return await compiles(_without(replace(lenient, tools=tuple(tools)), trial))

        if not any(skipped.values()) or not await passes(skipped):
            return False
        guilty = await self._fewest(
            list(skipped), lambda some: passes({number: skipped[number] for number in some})
        )
        skipped = {number: skipped[number] for number in guilty}
        for number in guilty:

            async def passes_without(places: list[str], number: int = number) -> bool:
                return await passes(skipped | {number: tuple(places)})

            if time.monotonic() < self._deadline and await passes_without(suspects[number]):
                skipped[number] = tuple(await self._fewest(suspects[number], passes_without))
        self.conversation = _without(given, skipped)
        return bool(guilty)

    def remember(self) -> None:
        """Once the conversation is known to compile. A schema's omissions are logged once."""
        conversation = self.conversation
        for tool, key in zip(conversation.tools, self._tool_keys, strict=True):
            if _is_news(key, tool.skipped):
                _log_tool(tool)
        if _is_news(self._answer_key, conversation.skipped):
            relaxed = _relaxed_answer(conversation)
            _log(conversation.schema_field, relaxed.omissions if relaxed else [])

    async def _fewest(
        self, suspects: Sequence[T], passes: Callable[[list[T]], Awaitable[bool]]
    ) -> list[T]:
        """It passes without all of them. Takes back as many as it can, by halves."""
        out, groups = list(suspects), [list(suspects)]
        while groups and time.monotonic() < self._deadline:
            group = groups.pop()
            taken_back = set(group)
            if await passes(rest := [each for each in out if each not in taken_back]):
                out = rest
            elif half := len(group) // 2:
                groups += [group[half:], group[:half]]
        return out


def _without(conversation: Conversation, skipped: dict[int, tuple[str, ...]]) -> Conversation:
    tools = enumerate(conversation.tools, start=1)
    return replace(
        conversation,
        tools=tuple(replace(t, skipped=t.skipped or skipped.get(n, ())) for n, t in tools),
        skipped=skipped.get(0, ()),
    )


def _relaxed_answer(conversation: Conversation) -> Relaxed | None:
    schema = conversation.schema
    if schema is None or isinstance(schema, Expression):
        return None
    return Relaxed(schema, conversation.skipped, of_tool=False)


def _key(*parts: Any) -> bytes:
    return hashlib.blake2b(orjson.dumps(parts), digest_size=16).digest()


def _is_news(key: bytes, skipped: tuple[str, ...]) -> bool:
    with _lock:
        before, _skipped[key] = _skipped.get(key), skipped
        _skipped.move_to_end(key)
        if len(_skipped) > _REMEMBERED:
            _skipped.popitem(last=False)
    return before != skipped


def _log_tool(tool: Tool) -> None:
    if is_callable(tool.name):
        _log(f"the tool {shown(tool.name)}", relaxed_parameters(tool).omissions)
    else:
        log.warning("the tool %s is passed over: %s", shown(tool.name), NAME_RULE)


def _log(owner: str, omissions: list[Omission]) -> None:
    if omissions:
        more = f", and {len(omissions) - _LOGGED} more" if len(omissions) > _LOGGED else ""
        listed = ", ".join(map(str, omissions[:_LOGGED]))
        log.warning("%s is relaxed: the grammar does not enforce %s%s", owner, listed, more)
