"""What the text of an answer is held to: a JSON schema, or an expression of another kind."""

import json
from collections.abc import Collection
from typing import Protocol

from gateway.chat.conversation import Conversation, Expression
from gateway.chat.errors import ChatError
from gateway.chat.relaxing.relax import Relaxed
from gateway.chat.schema import Node, Schema, close


class Constraint(Protocol):
    def answer(self) -> str:
        """A whole answer, in llguidance's Lark syntax. It must be a rule's only content."""


def constraint_of(conversation: Conversation) -> Constraint | None:
    asked = conversation.schema
    if asked is None or isinstance(asked, Expression):
        return asked
    return enforced(asked, conversation.schema_field, conversation.strict, conversation.skipped)


def instruction_for(conversation: Conversation) -> str:
    """Tell a model that has tools what its answer must be.

    Untold, it wants to begin with words, may not, and so calls a tool again and again.
    """
    asked = conversation.schema
    if asked is None:
        return ""
    if isinstance(asked, Expression):
        form = asked.description
    else:
        form = f"JSON that matches this schema:\n{json.dumps(asked, ensure_ascii=False)}"
    return form and f"When you need no further tool, write your final answer only as {form}"


def enforced(
    schema: Node, field: str, strict: bool = False, skipped: Collection[str] = ()
) -> Schema:
    """Unlike a tool's, this schema is the caller's own, who is told of a mistake in it."""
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
    return close(relaxed.root)


def grammar_of(constraint: Constraint) -> str:
    """For a reply that is only the answer."""
    return f"start: {constraint.answer()}\n"
