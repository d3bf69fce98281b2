"""Find the parts of a finished reply whose schema the grammar did not enforce in full."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from gateway.chat.conversation import Conversation, Expression
from gateway.chat.events import CallArguments, CallStart, Text
from gateway.chat.parameters import relaxed_parameters
from gateway.chat.parser import Parser
from gateway.chat.relaxing.relax import Relaxed, quote_for_message
from gateway.chat.relaxing.whole import WholeSchema
from gateway.chat.schema import Node


class SchemaCheck(NamedTuple):
    """A generated value, and the schema to validate it against."""

    field: str  # the request field that gave the schema
    what: str  # names the value in an error message
    schema: str  # JSON text
    value: str  # JSON text


@dataclass(frozen=True, slots=True)
class ReplySchemas:
    """The schemas of a conversation, with the keywords that its grammar has left out."""

    conversation: Conversation
    parser: Callable[[], Parser] = Parser  # one that keeps a thought out of the text
    prefill: str = ""  # the start of the answer, which is in the prompt

    def find_checks(self, generated: str) -> list[SchemaCheck]:
        """Parse a finished reply, and return the checks that its answer or its calls still need."""
        parser = self.parser()
        events = parser.feed(generated) + parser.finish()
        calls = [event for event in events if isinstance(event, CallStart)]
        if not calls:
            answer = "".join(event.text for event in events if isinstance(event, Text))
            return list(self._answer_checks(self.prefill + answer))
        arguments = {call.index: "" for call in calls}
        for event in events:
            if isinstance(event, CallArguments):
                arguments[event.index] += event.text
        return [
            each for call in calls for each in self._call_checks(call.name, arguments[call.index])
        ]

    def _answer_checks(self, answer: str) -> Iterator[SchemaCheck]:
        conversation = self.conversation
        schema = conversation.schema
        if schema is None or isinstance(schema, Expression):
            return
        relaxed = Relaxed(schema, conversation.skipped, of_tool=False)
        if whole := _schema_to_check(schema, relaxed):
            yield SchemaCheck(conversation.schema_field, "the reply", whole, answer)

    def _call_checks(self, name: str, arguments: str) -> Iterator[SchemaCheck]:
        for tool in self.conversation.tools:
            if tool.name != name or tool.parameters is None or tool.has_namesake:
                continue
            if whole := _schema_to_check(tool.parameters, relaxed_parameters(tool)):
                yield SchemaCheck(
                    "tools", f"the call of {quote_for_message(name)}", whole, arguments
                )


def _schema_to_check(schema: Node, relaxed: Relaxed) -> str | None:
    """Return the whole schema as JSON text, or None if the grammar has enforced all of it."""
    mistakes = [each.place for each in relaxed.omissions if each.is_mistake]
    whole = WholeSchema(schema, mistakes)
    is_enforced = len(mistakes) == len(relaxed.omissions) and not whole.exceeds_grammars
    return None if is_enforced else orjson.dumps(whole.root).decode()
