"""A model's template and vocabulary, ready to turn conversations into prompts."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.chat.conversation import Conversation
from gateway.chat.errors import ChatError
from gateway.chat.parser import Parser
from gateway.chat.schema import schema_grammar
from gateway.chat.shield import Shield
from gateway.chat.template import Template
from protocol.model import VocabularyInfo


@dataclass(frozen=True, slots=True)
class Turn:
    """All that it takes to generate and read the assistant's next message."""

    text: str
    pieces: tuple[str | int, ...]  # text in which no special token may be matched, and token ids
    grammar: str  # for llguidance; empty for none
    keep_tokens: tuple[int, ...]  # control tokens that the parser must see spelled out
    stops: tuple[str, ...]
    parser: Callable[[], Parser]


class Chat:
    def __init__(self, template: str, vocabulary: VocabularyInfo, tool_template: str = "") -> None:
        self._template = Template(template)
        self._vocabulary = vocabulary
        self._shield = Shield(vocabulary.special, self._template.source)
        self.source = self._template.source
        self.capabilities: dict[str, bool] = {"supports_tools": False}

    def prepare(self, conversation: Conversation) -> Turn:
        if conversation.tools:
            raise ChatError("tools are not supported", "tools")
        messages = [
            {"role": message.role, "content": self._shield.text(message.content)}
            for message in conversation.messages
        ]
        prompt = self._template.render(
            {
                **self._shield.data(conversation.template_kwargs),
                "messages": messages,
                "add_generation_prompt": conversation.add_generation_prompt,
                "bos_token": self._vocabulary.bos_text,
                "eos_token": self._vocabulary.eos_text,
            }
        )
        schema = conversation.schema
        grammar = "" if schema is None else schema_grammar(schema, "response_format")
        pieces = self._shield.split(prompt)
        return Turn(self._shield.restore(prompt), pieces, grammar, (), (), Parser)
