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
from gateway.chat.relaxing.relax import WHOLE, Omission, Relaxed, quote_for_message
from gateway.chat.tools import NAME_RULE, is_callable

log = logging.getLogger(__name__)

T = TypeVar("T")
Compiles = Callable[[Conversation], Awaitable[bool]]

_CACHED_SCHEMAS = 2**14  # schemas
_SEARCH_SECONDS = 20.0  # what is still in doubt after this time is left out
_LOGGED = 8  # omissions of one schema

_skipped: OrderedDict[bytes, tuple[str, ...]] = OrderedDict()
_lock = threading.Lock()


class SchemaRelaxer:
    """Relaxes one conversation's schemas, for one model. All but `search` may run in a thread."""

    def __init__(self, conversation: Conversation, model: str) -> None:
        self._tool_keys = [
            _cache_key(model, tool.name, tool.parameters, tool.skipped)
            for tool in conversation.tools
        ]
        self._answer_key = _cache_key(model, None, conversation.schema)
        tools = zip(conversation.tools, self._tool_keys, strict=True)
        self.conversation = replace(
            conversation,
            tools=tuple(replace(t, skipped=t.skipped or _skipped.get(key, ())) for t, key in tools),
            skipped=_skipped.get(self._answer_key, ()),
        )
        self._given = conversation
        self._deadline = 0.0

    def list_candidates(self) -> list[list[str]]:
        """Return the places that the search may leave out: the answer's, and then each tool's."""
        answer = _relaxed_answer(replace(self._given, skipped=()))
        tools = (relaxed_parameters(tool).narrowing for tool in self._given.tools)
        return [answer.narrowing if answer else [], *tools]

    async def search(self, candidates: list[list[str]], compiles: Compiles) -> bool:
        """Leave out as little as lets the conversation compile. Return whether it changed."""
        given = self._given
        self._deadline = time.monotonic() + _SEARCH_SECONDS
        lenient = replace(given, strict=False)
        # The places to leave out, by a schema's index in `candidates`. At first, all are.
        skipped = dict(enumerate([tuple(candidates[0]), *[(WHOLE,)] * len(given.tools)]))

        async def passes(trial: dict[int, tuple[str, ...]]) -> bool:
            tools = [replace(t, strict=False) for t in given.tools]
            return await compiles(_with_omissions(replace(lenient, tools=tuple(tools)), trial))

        if not any(skipped.values()) or not await passes(skipped):
            return False
        failing = await self._minimize(
            list(skipped), lambda some: passes({number: skipped[number] for number in some})
        )
        skipped = {number: skipped[number] for number in failing}
        for number in failing:

            async def passes_without(places: list[str], number: int = number) -> bool:
                return await passes(skipped | {number: tuple(places)})

            if time.monotonic() < self._deadline and await passes_without(candidates[number]):
                skipped[number] = tuple(await self._minimize(candidates[number], passes_without))
        self.conversation = _with_omissions(given, skipped)
        return bool(failing)

    def remember(self) -> None:
        """Cache the omissions of a conversation that has compiled, and log those that are new."""
        conversation = self.conversation
        for tool, key in zip(conversation.tools, self._tool_keys, strict=True):
            if _cache_omissions(key, tool.skipped):
                _log_tool(tool)
        if _cache_omissions(self._answer_key, conversation.skipped):
            relaxed = _relaxed_answer(conversation)
            _log_omissions(conversation.schema_field, relaxed.omissions if relaxed else [])

    async def _minimize(
        self, candidates: Sequence[T], passes: Callable[[list[T]], Awaitable[bool]]
    ) -> list[T]:
        """Return few candidates that must be left out, given that leaving out all of them passes.

        It puts back as many as it can, by halves.
        """
        out = list(candidates)
        groups = [list(candidates)]
        while groups and time.monotonic() < self._deadline:
            group = groups.pop()
            taken_back = set(group)
            rest = [each for each in out if each not in taken_back]
            if await passes(rest):
                out = rest
            elif half := len(group) // 2:
                groups += [group[half:], group[:half]]
        return out


def _with_omissions(
    conversation: Conversation, skipped: dict[int, tuple[str, ...]]
) -> Conversation:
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


def _cache_key(*parts: Any) -> bytes:
    return hashlib.blake2b(orjson.dumps(parts), digest_size=16).digest()


def _cache_omissions(key: bytes, skipped: tuple[str, ...]) -> bool:
    """Cache a schema's omissions, and return whether they differ from those that were cached."""
    with _lock:
        before = _skipped.get(key)
        _skipped[key] = skipped
        _skipped.move_to_end(key)
        if len(_skipped) > _CACHED_SCHEMAS:
            _skipped.popitem(last=False)
    return before != skipped


def _log_tool(tool: Tool) -> None:
    if is_callable(tool.name):
        _log_omissions(
            f"the tool {quote_for_message(tool.name)}", relaxed_parameters(tool).omissions
        )
    else:
        log.warning("the tool %s is passed over: %s", quote_for_message(tool.name), NAME_RULE)


def _log_omissions(owner: str, omissions: list[Omission]) -> None:
    if omissions:
        more = f", and {len(omissions) - _LOGGED} more" if len(omissions) > _LOGGED else ""
        listed = ", ".join(map(str, omissions[:_LOGGED]))
        log.warning("%s is relaxed: the grammar does not enforce %s%s", owner, listed, more)
