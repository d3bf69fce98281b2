"""Constraints on the text of an answer: a JSON schema, or another grammar expression."""

import json
from collections.abc import Collection
from typing import Protocol

from gateway.chat.conversation import Conversation, Expression
from gateway.chat.errors import ChatError
from gateway.chat.relaxing.relax import Relaxed
from gateway.chat.schema import Node, Schema, close_objects


class Constraint(Protocol):
    """Something that an answer must match: a `Schema` or an `Expression`."""

    def answer(self) -> str:
        """Return a Lark expression for a whole answer. It must be a rule's only content."""


def constraint_of(conversation: Conversation) -> Constraint | None:
    """Return the constraint that the request puts on the answer, if any."""
    schema = conversation.schema
    if schema is None or isinstance(schema, Expression):
        return schema
    return enforceable_schema(
        schema, conversation.schema_field, conversation.strict, conversation.skipped
    )


def answer_instruction(conversation: Conversation) -> str:
    """Return system text that tells a model with tools what form its answer must have.

    Without it, the model tries to begin with words, which the grammar forbids, and so it calls a
    tool again and again.
    """
    schema = conversation.schema
    if schema is None:
        return ""
    if isinstance(schema, Expression):
        form = schema.description
    else:
        form = f"JSON that matches this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    if not form:
        return ""
    return f"When you need no further tool, write your final answer only as {form}"


def enforceable_schema(
    schema: Node, field: str, strict: bool = False, skipped: Collection[str] = ()
) -> Schema:
    """Return the part of an answer's schema that a grammar can enforce.

    A malformed schema raises ChatError. Unlike a tool's, it was written by the caller, who can
    correct it.
    """
    relaxed = Relaxed(schema, skipped, of_tool=False)
    for omission in relaxed.omissions:
        if omission.malformed:
            raise ChatError(f"{field} is not a usable schema: see {omission}", field)
        if strict:
            problem = f"{field} is strict, but the grammar cannot enforce {omission}"
            raise ChatError(f"{problem}; take that out, or leave out strict", field)
    if relaxed.root is False:
        raise ChatError(
            f"{field} is the schema false or not: {{}}, which no reply can match", field
        )
    return close_objects(relaxed.root)


def grammar_of(constraint: Constraint) -> str:
    """Return the grammar of a reply that consists only of the answer."""
    return f"start: {constraint.answer()}\n"
