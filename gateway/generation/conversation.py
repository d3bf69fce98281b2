"""Turns a conversation into a `Generation`, for every chat dialect."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import orjson

from gateway.chat.chat import Turn
from gateway.chat.conversation import Conversation, Expression, Message, ReasoningFormat
from gateway.chat.reshape import merge_same_role
from gateway.chat.tools import deduplicate_tools, is_callable
from gateway.config.settings import Thinking
from gateway.generation.catalog import ServedModel
from gateway.generation.generate import Generation
from gateway.generation.guides import guide_field, relax_until_compiles
from gateway.generation.prompts import Prompt, check_characters, tokenize
from gateway.generation.use import ModelUse
from gateway.http.errors import invalid
from gateway.http.fair_limiter import FairThreadPool
from gateway.pool.errors import BadTask
from protocol.guides import make_guide
from protocol.params import Params
from protocol.tasks import SpecialTokenMode
from protocol.tokens import pack

_MESSAGE_SIZE = 1000  # a message costs a template as much as so many characters do
_SHORT_SIZE = 20_000  # a conversation of this size renders sooner than a thread starts
_THREADS = FairThreadPool(2**17, 2**20)
# A request's field overrides the operator's template variable of the same meaning.
_VARIABLES = {"thinking": "enable_thinking", "reasoning_effort": "reasoning_effort"}


def make_conversation(served: ServedModel, **given: Any) -> Conversation:
    """Return a conversation of the given fields. One that is None gets the operator's default."""
    flags = served.config.chat_settings
    defaults: dict[str, Any] = {
        "prefill": flags.prefill,
        "reasoning_format": flags.reasoning_format.value,
        "thinking": None if flags.thinking is Thinking.AUTO else flags.thinking is Thinking.ON,
        "reasoning_effort": "" if flags.reasoning_effort == "default" else flags.reasoning_effort,
        "reasoning_budget": flags.reasoning_budget,
        "reasoning_budget_message": flags.reasoning_budget_message,
        "keep_reasoning": flags.reasoning_preserve,
    }
    given = {name: value for name, value in given.items() if value is not None}
    asked = {variable for field, variable in _VARIABLES.items() if field in given}
    kwargs = {name: v for name, v in (flags.template_kwargs or {}).items() if name not in asked}
    given["template_kwargs"] = kwargs | given.get("template_kwargs", {})
    return Conversation(**defaults | given)


def block_reasoning_format(served: ServedModel) -> ReasoningFormat:
    """Return the reasoning format for a dialect of blocks, which cannot stream two at once."""
    return "none" if served.config.chat_settings.reasoning_format.value == "none" else "deepseek"


def merge_turns(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Merge neighbouring messages of one role, for dialects that send a turn in parts."""
    return tuple(merge_same_role(messages))


async def render_turn(conversation: Conversation, use: ModelUse) -> Turn:
    """Apply the model's template to a conversation, in a thread unless that is quick."""
    if usable := [tool for tool in deduplicate_tools(conversation.tools) if is_callable(tool.name)]:
        conversation = replace(conversation, tools=tuple(usable))
    messages = conversation.messages
    chat = use.served.chat
    rest = orjson.dumps([conversation.tools, conversation.schema, conversation.template_kwargs])
    size = len(rest) + sum(map(_template_cost, messages))
    simple = not (conversation.tools or conversation.schema or any(m.tool_calls for m in messages))
    if simple and size <= _SHORT_SIZE:
        return chat.prepare(conversation)
    return await _THREADS.run(use.caller.name, size, lambda: chat.prepare(conversation))


def _template_cost(message: Message) -> int:
    texts = len(message.content) + len(message.reasoning) + len(message.name)
    calls = sum(_MESSAGE_SIZE + len(call.arguments) for call in message.tool_calls)
    return _MESSAGE_SIZE + texts + len(message.tool_call_id) + calls


async def tokenize_turn(turn: Turn, use: ModelUse) -> bytes:
    vocabulary = use.served.info.vocabulary
    lacks_bos = vocabulary.add_bos and turn.pieces[:1] != (vocabulary.bos,)
    pieces = (vocabulary.bos, *turn.pieces) if lacks_bos else turn.pieces
    prompt: Prompt = [piece if isinstance(piece, str) else pack([piece]) for piece in pieces]
    [tokens] = await tokenize(
        [prompt], "messages", use, add_special=False, special_tokens=SpecialTokenMode.ALL_AS_TEXT
    )
    return tokens


async def chat_generation(conversation: Conversation, params: Params, use: ModelUse) -> Generation:
    """Template and tokenize a conversation, and work out the grammar of its reply."""
    # A template may leave out some of what the assistant wrote, but nothing else.
    n_given = sum(len(m.content) for m in conversation.messages if m.role != "assistant")
    check_characters(n_given, "messages", use.served)
    forced = conversation.tool_choice not in ("auto", "none")
    if forced and isinstance(conversation.schema, Expression):
        raise invalid(conversation.schema_field, "it cannot be combined with a forced tool call")
    if conversation.schema is None and not conversation.tools:
        turn = await render_turn(conversation, use)
        guide = "" if params.grammar else turn.grammar  # a GBNF grammar covers the reasoning too
    else:
        turn = await _render_compilable_turn(conversation, use)
        guide = turn.grammar if forced else await _continuation_guide(conversation, turn, use)
    return Generation(
        prompts=[await tokenize_turn(turn, use)],
        field="messages",
        params=replace(params, stop=params.stop + turn.stops) if turn.stops else params,
        guide=guide,
        guide_field=guide_field(conversation),
        guide_is_open=conversation.schema is None and not forced,
        keep_tokens=turn.keep_tokens,
        thought=turn.thought and replace(turn.thought, stops=turn.stops),
        parser=turn.parser,
        schemas=turn.schemas,
    )


async def _render_compilable_turn(conversation: Conversation, use: ModelUse) -> Turn:
    """Apply the template, with the schemas relaxed until their grammar compiles."""

    async def sample_guide(trial: Conversation) -> str:
        return (await render_turn(replace(trial, messages=(Message("user", "Hi"),)), use)).grammar

    conversation = replace(conversation, tools=deduplicate_tools(conversation.tools))
    return await relax_until_compiles(
        conversation, use, partial(render_turn, use=use), sample_guide, attrgetter("grammar")
    )


async def _continuation_guide(conversation: Conversation, turn: Turn, use: ModelUse) -> str:
    """Return the guide for the rest of an answer that the last message has begun."""
    if conversation.schema is None:
        return turn.grammar
    is_json = not isinstance(conversation.schema, Expression)
    guide = make_guide(turn.answer_prefix.lstrip() if is_json else turn.answer_prefix, turn.grammar)
    try:
        await use.check_grammar("", guide)
    except BadTask as error:
        if is_json:
            raise invalid(conversation.schema_field, str(error)) from None
        return turn.grammar  # the message leads up to it, as "The colour is" does to a choice
    return guide
