"""A request's guide: a grammar that the compiler is known to take."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from operator import itemgetter
from typing import TypeVar

import orjson

from gateway.chat.answer import constraint_of, grammar_of
from gateway.chat.conversation import Conversation
from gateway.chat.errors import ChatError
from gateway.chat.schemas_to_check import ReplySchemas
from gateway.generation.formats import Wanted
from gateway.generation.generate import Generation
from gateway.generation.trials import Trials
from gateway.generation.use import ModelUse
from gateway.http.body import json_work
from gateway.pool.errors import BadTask

T = TypeVar("T")

_COSTLY = 2**16  # as a size of JSON, which sends work to a thread


async def guided(generation: Generation, wanted: Wanted, use: ModelUse) -> Generation:
    """For the routes that continue a prompt, where the whole output is the answer."""
    if wanted.schema is None:
        return generation

    async def write(conversation: Conversation) -> str:
        return await _beside(use, _COSTLY, lambda: _grammar(conversation))

    async def make(conversation: Conversation) -> tuple[str, ReplySchemas]:
        return await write(conversation), ReplySchemas(conversation)

    conversation = Conversation((), **wanted._asdict())
    guide, schemas = await compilable(conversation, use, make, write, itemgetter(0))
    return replace(generation, guide=guide, guide_field=wanted.schema_field, schemas=schemas)


async def compilable(
    conversation: Conversation,
    use: ModelUse,
    make: Callable[[Conversation], Awaitable[T]],
    sample: Callable[[Conversation], Awaitable[str]],
    guide_of: Callable[[T], str],
) -> T:
    """What `make` gives once the schemas are relaxed enough. `sample` gives only a guide."""
    size = len(orjson.dumps([conversation.tools, conversation.schema]))
    trials = await _beside(use, size, lambda: Trials(conversation, use.served.name))

    async def checked() -> T:
        made = await make(trials.conversation)
        try:
            await use.check_grammar("", guide_of(made))
        except BadTask as error:
            raise ChatError(str(error), guide_field(conversation)) from None
        return made

    async def compiles(trial: Conversation) -> bool:
        try:
            await use.check_grammar("", await sample(trial))
        except (BadTask, ChatError):
            return False
        return True

    try:
        made = await checked()
    except ChatError as error:
        if error.field not in ("tools", conversation.schema_field):
            raise
        if not await trials.search(await _beside(use, _COSTLY, trials.suspects), compiles):
            raise
        made = await checked()
    await _beside(use, size, trials.remember)
    return made


def guide_field(conversation: Conversation) -> str:
    return "tools" if conversation.schema is None else conversation.schema_field


def _grammar(conversation: Conversation) -> str:
    constraint = constraint_of(conversation)
    assert constraint
    return grammar_of(constraint)


async def _beside(use: ModelUse, size: int, work: Callable[[], T]) -> T:
    return await json_work(use.caller.name, size, work)
