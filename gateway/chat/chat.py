"""A model's template and vocabulary, ready to turn conversations into prompts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gateway.chat.answer import constraint_of
from gateway.chat.conversation import Conversation, Message, NamedTool
from gateway.chat.errors import ChatError
from gateway.chat.history import History
from gateway.chat.lark import Lark
from gateway.chat.parser import FormatParser, Parser
from gateway.chat.prefill import begun_answer, end_prompt
from gateway.chat.reasoning import ThoughtState, find_tags
from gateway.chat.reply import Reply
from gateway.chat.schema import check_depth
from gateway.chat.shield import Shield
from gateway.chat.template import Template
from gateway.chat.tools import callable_tools
from gateway.chat.traits import find_traits
from protocol.model import VocabularyInfo
from protocol.tasks import Thought

_RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")


@dataclass(frozen=True, slots=True)
class Turn:
    """All that it takes to generate and read the assistant's next message."""

    text: str
    pieces: tuple[str | int, ...]  # text in which no special token may be matched, and token ids
    grammar: str  # for llguidance; empty for none
    keep_tokens: tuple[int, ...]  # control tokens that the parser must see spelled out
    stops: tuple[str, ...]
    parser: Callable[[], Parser]
    begun: str  # the answer's text that the prompt ends with; the grammar covers it too
    thought: Thought | None


class Chat:
    """Never changes once it is made, so any number of threads may use it."""

    def __init__(self, template: str, vocabulary: VocabularyInfo, tool_template: str = "") -> None:
        self._plain = _Prompter(Template(template), vocabulary)
        self._for_tools = self._plain
        if tool_template:
            self._for_tools = _Prompter(Template(tool_template), vocabulary)
        plain, for_tools = self._plain.traits, self._for_tools.traits
        self.source = self._plain.template.source
        self.format = for_tools.format.name
        self.capabilities = {
            "supports_system_role": plain.system_role,
            "supports_string_content": True,
            "supports_typed_content": False,
            "supports_preserve_reasoning": plain.keeps_reasoning,
            "supports_reasoning_effort": plain.reasoning_effort,
            "supports_tools": for_tools.lists_tools,
            "supports_tool_calls": for_tools.native,
            "supports_parallel_tool_calls": for_tools.native and for_tools.parallel_calls,
            "supports_object_arguments": for_tools.native and for_tools.object_arguments,
        }

    def prepare(self, conversation: Conversation) -> Turn:
        uses_tools = conversation.tools or any(m.tool_calls for m in conversation.messages)
        try:
            return (self._for_tools if uses_tools else self._plain).prepare(conversation)
        except RecursionError as error:
            raise ChatError("a schema in tools has too long a chain of $ref", "tools") from error


class _Prompter:
    """One template, with all that was found out about it."""

    def __init__(self, template: Template, vocabulary: VocabularyInfo) -> None:
        self.template = template
        self._vocabulary = vocabulary
        self.traits = find_traits(self._render)
        self._format = self.traits.format
        spellings = {token.text for token in vocabulary.special}
        self._tags = self._format.own_tags or find_tags(template.source, spellings)
        own_text = template.source + vocabulary.bos_text + vocabulary.eos_text
        self._shield = Shield(vocabulary.special, own_text)
        self._history = History(self.traits, self._shield, self._tags)
        self._stops = _missing_stops(template.source, vocabulary)

    def prepare(self, conversation: Conversation) -> Turn:
        tools = callable_tools(conversation)
        settings = _settings(conversation)
        may_think = settings.get("enable_thinking") is not False
        prompt, begun = self._prompt(conversation, settings)
        prompt, stage = end_prompt(prompt, begun, self._tags, may_think)
        named = isinstance(conversation.tool_choice, NamedTool)
        reply = Reply(
            tags=self._tags,
            stage=stage,
            budget=conversation.reasoning_budget if may_think else 0,
            tools=tools,
            must_call=named or conversation.tool_choice == "required",
            parallel=conversation.parallel_tool_calls and self.traits.parallel_calls and not named,
            schema=constraint_of(conversation),
        )
        lark = Lark(self._shield)
        plain = not (reply.tools or reply.may_think or self._format.own_tags)
        parser = partial(FormatParser, self._format, reply, conversation.reasoning_format)
        return Turn(
            text=self._shield.restore(prompt),
            pieces=tuple(p if isinstance(p, str) else p.id for p in self._shield.split(prompt)),
            grammar=lark.finish(self._format.rule(lark, reply)) if reply.constrained else "",
            keep_tokens=self._keep_tokens(reply),
            stops=() if reply.schema or reply.must_call else self._stops,
            parser=Parser if plain else parser,
            begun=self._shield.restore(begun_answer(begun, self._tags)),
            thought=_thought(reply),
        )

    def _prompt(
        self, conversation: Conversation, settings: dict[str, Any]
    ) -> tuple[str, Message | None]:
        """The template's text, and the assistant message to continue after it, both shielded."""
        messages, begun = _take_prefill(conversation)
        offered = () if conversation.tool_choice == "none" else conversation.tools
        prompt = self._render(
            {
                **{name: self._shield.data(value) for name, value in settings.items()},
                **self._history.variables(messages, offered),
                "add_generation_prompt": conversation.add_generation_prompt or begun is not None,
            }
        )
        return prompt, begun and self._history.shielded(begun)

    def _render(self, variables: dict[str, Any]) -> str:
        defaults = {
            "bos_token": self._vocabulary.bos_text,
            "eos_token": self._vocabulary.eos_text,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        return self.template.render(defaults | variables)

    def _keep_tokens(self, reply: Reply) -> tuple[int, ...]:
        markers = self._format.markers if reply.tools or self._format.own_tags else ""
        if self._tags and reply.may_think:
            markers += self._tags.open + self._tags.close
        tokens = {piece for piece in self._shield.split(markers) if not isinstance(piece, str)}
        return tuple(sorted(t.id for t in tokens if t.control and not t.ends_generation))


def _thought(reply: Reply) -> Thought | None:
    if reply.tags is None or not reply.may_think:
        return None
    is_open = reply.stage is not ThoughtState.START
    return Thought(reply.tags.open, (reply.tags.close,), is_open, reply.tags.before_answer)


def _missing_stops(source: str, vocabulary: VocabularyInfo) -> tuple[str, ...]:
    """A model that is given ChatML and has no token for its end of turn will spell it out."""
    end = "<|im_end|>"
    has_token = any(token.text == end and token.ends_generation for token in vocabulary.special)
    return (end,) if end in source and not has_token else ()


def _take_prefill(conversation: Conversation) -> tuple[tuple[Message, ...], Message | None]:
    if not conversation.messages:
        raise ChatError("messages must hold at least one message", "messages")
    last = conversation.messages[-1]
    if conversation.prefill and last.role == "assistant" and not last.tool_calls:
        return tuple(conversation.messages[:-1]), last
    return conversation.messages, None


def _settings(conversation: Conversation) -> dict[str, Any]:
    """The template's variables that the request sets. Its own `template_kwargs` come last."""
    kwargs = dict(conversation.template_kwargs)
    check_depth(kwargs, "chat_template_kwargs")
    if reserved := [name for name in _RESERVED if name in kwargs]:
        raise ChatError(f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")
    settings: dict[str, Any] = {"enable_thinking": True}  # some templates read unset as off
    thinking = False if conversation.reasoning_budget == 0 else conversation.thinking
    if (thinking := kwargs.get("enable_thinking", thinking)) is not None:
        settings |= {"enable_thinking": thinking, "thinking": thinking}
    if conversation.reasoning_effort:
        settings["reasoning_effort"] = conversation.reasoning_effort
    return settings | kwargs
