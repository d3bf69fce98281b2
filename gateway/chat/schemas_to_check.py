"""Finds the parts of a reply to check, whose grammar did not enforce their whole schema."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from gateway.chat.conversation import Conversation, Expression
from gateway.chat.events import CallArguments, CallStart, Text
from gateway.chat.parameters import relaxed_parameters
from gateway.chat.parser import Parser
from gateway.chat.relaxing.relax import Relaxed, shown
from gateway.chat.relaxing.whole import WholeSchema
from gateway.chat.schema import Node


class Unchecked(NamedTuple):
    field: str  # of the request, that gave the schema
    what: str  # for an error
    schema: str  # JSON text, as the next is
    value: str


@dataclass(frozen=True, slots=True)
class ReplySchemas:
    """The schemas of a conversation, with the keywords that its grammar has left out."""

    conversation: Conversation
    parser: Callable[[], Parser] = Parser  # one that keeps a thought out of the text
    begun: str = ""  # the part of the answer that the prompt has

    def unchecked(self, generated: str) -> list[Unchecked]:
        parser = self.parser()
        events = parser.feed(generated) + parser.finish()
        calls = [event for event in events if isinstance(event, CallStart)]
        if not calls:
            answer = "".join(event.text for event in events if isinstance(event, Text))
            return list(self._of_answer(self.begun + answer))
        arguments = {call.index: "" for call in calls}
        for event in events:
            if isinstance(event, CallArguments):
                arguments[event.index] += event.text
        return [each for call in calls for each in self._of_call(call.name, arguments[call.index])]

    def _of_answer(self, answer: str) -> Iterator[Unchecked]:
        conversation = self.conversation
        schema = conversation.schema
        if schema is None or isinstance(schema, Expression):
            return
        relaxed = Relaxed(schema, conversation.skipped, of_tool=False)
        if whole := _whole(schema, relaxed):
            yield Unchecked(conversation.schema_field, "the reply", whole, answer)

    def _of_call(self, name: str, arguments: str) -> Iterator[Unchecked]:
        for tool in self.conversation.tools:
            if tool.name != name or tool.parameters is None or tool.has_namesake:
                continue
            if whole := _whole(tool.parameters, relaxed_parameters(tool)):
                yield Unchecked("tools", f"the call of {shown(name)}", whole, arguments)


def _whole(schema: Node, relaxed: Relaxed) -> str | None:
    """Return the whole schema as JSON text, or None if the grammar has enforced all of it."""
    mistakes = [each.place for each in relaxed.omissions if each.is_mistake]
    whole = WholeSchema(schema, mistakes)
    is_enforced = len(mistakes) == len(relaxed.omissions) and not whole.exceeds_grammars
    return None if is_enforced else orjson.dumps(whole.root).decode()
