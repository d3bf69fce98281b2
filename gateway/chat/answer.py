"""What the text of an answer is held to: a JSON schema, or an expression of another kind."""

from typing import Protocol

from gateway.chat.conversation import Conversation, Expression
from gateway.chat.schema import close


class Constraint(Protocol):
    def answer(self) -> str:
        """A whole answer, in llguidance's Lark syntax. It must be a rule's only content."""


def constraint_of(conversation: Conversation) -> Constraint | None:
    asked = conversation.schema
    if asked is None or isinstance(asked, Expression):
        return asked
    return close(asked, "response_format")
