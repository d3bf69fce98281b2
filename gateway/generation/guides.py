"""Makes a request's guide, which is its grammar for llguidance, and sees that it compiles."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from operator import itemgetter
from typing import TypeVar

import orjson

from gateway.chat.answer import constraint_of, grammar_of
from gateway.chat.conversation import Conversation
from gateway.chat.errors import ChatError
from gateway.chat.schemas_to_check import ReplySchemas
from gateway.generation.formats import AnswerConstraint
from gateway.generation.generate import Generation
from gateway.generation.trials import SchemaRelaxer
from gateway.generation.use import ModelUse
from gateway.http.body import run_json_work
from gateway.pool.errors import BadTask

T = TypeVar("T")

_COSTLY = 2**16  # `run_json_work` sends work of this size to a thread


async def add_guide(
    generation: Generation, constraint: AnswerConstraint, use: ModelUse
) -> Generation:
    """Add a constraint to the generation of a plain prompt, whose whole output is the answer."""
    if constraint.schema is None:
        return generation

    async def write_guide(conversation: Conversation) -> str:
        return await _run_sized(use, _COSTLY, lambda: _answer_grammar(conversation))

    async def make(conversation: Conversation) -> tuple[str, ReplySchemas]:
        return await write_guide(conversation), ReplySchemas(conversation)

    conversation = Conversation((), **constraint._asdict())
    guide, schemas = await relax_until_compiles(conversation, use, make, write_guide, itemgetter(0))
    return replace(generation, guide=guide, guide_field=constraint.schema_field, schemas=schemas)


async def relax_until_compiles(
    conversation: Conversation,
    use: ModelUse,
    make: Callable[[Conversation], Awaitable[T]],
    sample: Callable[[Conversation], Awaitable[str]],
    guide_of: Callable[[T], str],
) -> T:
    """Return what `make` gives for a conversation, with its schemas relaxed until it compiles.

    `guide_of` takes the guide out of that. `sample` makes only a guide, for the search's trials.
    """
    size = len(orjson.dumps([conversation.tools, conversation.schema]))
    relaxer = await _run_sized(use, size, lambda: SchemaRelaxer(conversation, use.served.name))

    async def make_and_check() -> T:
        made = await make(relaxer.conversation)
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
        made = await make_and_check()
    except ChatError as error:
        if error.field not in ("tools", conversation.schema_field):
            raise
        candidates = await _run_sized(use, _COSTLY, relaxer.list_candidates)
        if not await relaxer.search(candidates, compiles):
            raise
        made = await make_and_check()
    await _run_sized(use, size, relaxer.remember)
    return made


def guide_field(conversation: Conversation) -> str:
    """Return the request field to blame for a guide that does not compile."""
    return "tools" if conversation.schema is None else conversation.schema_field


def _answer_grammar(conversation: Conversation) -> str:
    answer = constraint_of(conversation)
    assert answer
    return grammar_of(answer)


async def _run_sized(use: ModelUse, size: int, work: Callable[[], T]) -> T:
    return await run_json_work(use.caller.name, size, work)
