"""A model's template and vocabulary, ready to turn conversations into prompts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from gateway.chat import pattern, reshape, variables
from gateway.chat.answer import constraint_of, instruction_for
from gateway.chat.bound import BoundTemplate
from gateway.chat.conversation import Conversation, Message, NamedTool
from gateway.chat.errors import ChatError
from gateway.chat.escaping import Escaper
from gateway.chat.formats.derive import derive_ending
from gateway.chat.formats.find import find_format, find_stops
from gateway.chat.formats.format import Format
from gateway.chat.grammars import Grammars
from gateway.chat.history import History
from gateway.chat.parser import FormatParser, Parser
from gateway.chat.prefill import before_section, begun_answer, end_prompt
from gateway.chat.prompt import PromptWriter
from gateway.chat.reasoning import ThoughtState
from gateway.chat.reply import Reply
from gateway.chat.samples import USER, Samples
from gateway.chat.schemas_to_check import ReplySchemas
from gateway.chat.template import Template
from gateway.chat.tools import callable_tools
from gateway.chat.traits import find_traits
from protocol.model import VocabularyInfo
from protocol.tasks import ReasoningMarkers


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
    thought: ReasoningMarkers | None
    schemas: ReplySchemas | None


class Chat:
    """Any number of threads may use it."""

    def __init__(self, template: str, vocabulary: VocabularyInfo, tool_template: str = "") -> None:
        self._plain = _Prompter(Template(template), vocabulary)
        self._for_tools = self._plain
        if tool_template:
            self._for_tools = _Prompter(Template(tool_template), vocabulary)
        plain, for_tools = self._plain.traits, self._for_tools.traits
        self.source = self._plain.template.source
        self.format = self._for_tools.format.name
        self.capabilities = {
            "supports_system_role": plain.system_role,
            "supports_string_content": self._plain.render.takes_strings,
            "supports_typed_content": self._plain.render.takes_parts,
            "supports_preserve_reasoning": plain.keeps_reasoning,
            "supports_reasoning_effort": plain.reasoning_effort,
            "supports_tools": for_tools.lists_tools,
            "supports_tool_calls": for_tools.writes_calls,
            "supports_parallel_tool_calls": for_tools.writes_calls and for_tools.parallel_calls,
            "supports_object_arguments": for_tools.writes_calls and for_tools.object_arguments,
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
        self.template, self._vocabulary = template, vocabulary
        self.render = BoundTemplate(template, vocabulary)
        self._samples = Samples.of(self.render)
        self._format_under = lru_cache(8)(self._find_format)
        self.format = self._format_under(())
        self.traits = find_traits(self._samples, self.format.tags)
        own_text = template.source + vocabulary.bos_text + vocabulary.eos_text
        self._escaper = Escaper(vocabulary.special, own_text)
        self._grammars = Grammars(self._escaper)
        self._stops = find_stops(self._samples, self.format, vocabulary)
        self._ending = derive_ending(self._samples, self.format.sections)

    def prepare(self, conversation: Conversation) -> Turn:
        tools = callable_tools(conversation)
        settings = variables.settings_of(conversation, self._takes_effort)
        format = self._format_under(variables.of_tools(settings))
        may_think = settings.get("enable_thinking") is not False
        prompt, begun = self._prompt(conversation, format, settings)
        prompt, stage = end_prompt(prompt, begun, format, may_think)
        named = isinstance(conversation.tool_choice, NamedTool)
        reply = Reply(
            stage=stage,
            tools=tools,
            must_call=named or conversation.tool_choice == "required",
            parallel=conversation.parallel_tool_calls and self.traits.parallel_calls and not named,
            schema=constraint_of(conversation),
            budget=conversation.reasoning_budget if may_think else 0,
            budget_message=conversation.reasoning_budget_message,
        )
        markers = format.markers_in(reply)
        parser = partial(FormatParser, format, reply, conversation.reasoning_format)
        answer = self._escaper.restore(begun_answer(begun, format.tags))
        schemas = None
        if reply.tools or reply.schema:
            apart = partial(FormatParser, format, reply, "deepseek")
            schemas = ReplySchemas(conversation, apart, answer)
        return Turn(
            text=self._escaper.restore(prompt),
            pieces=tuple(p if isinstance(p, str) else p.id for p in self._escaper.split(prompt)),
            grammar=self._grammars.of(format, reply, conversation) if reply.constrained else "",
            keep_tokens=self._control_tokens(markers),
            stops=() if reply.schema or reply.must_call else self._stops,
            parser=parser if markers.strip() else Parser,
            begun=answer,
            thought=_thought(format, reply, prompt),
            schemas=schemas,
        )

    def _prompt(
        self, conversation: Conversation, format: Format, settings: dict[str, Any]
    ) -> tuple[str, Message | None]:
        """The template's text, and the assistant message to continue after it, both escaped."""
        messages, begun = _take_prefill(conversation)
        if not settings["preserve_reasoning"]:
            messages = tuple(reshape.without_past_reasoning(messages))
        history = History(self.traits, format, self._escaper)
        cue = {"add_generation_prompt": conversation.add_generation_prompt or begun is not None}
        escaped = {name: self._escaper.data(value) for name, value in settings.items()}
        offered = () if conversation.tool_choice == "none" else conversation.tools
        if offered and (instruction := instruction_for(conversation)):
            messages = tuple(reshape.with_system_text(messages, instruction))
        prompt = PromptWriter(self.render, history, escaped | cue).write(messages, offered)
        if cue["add_generation_prompt"] and self._ending and prompt.rstrip().endswith(self._ending):
            prompt += self._cue(escaped)
        return prompt, begun and history.escaped(begun)

    def _cue(self, settings: dict[str, Any]) -> str:
        """What begins the assistant's turn. Gemma 4's template forgets it after a result whose
        call came with words."""
        uncued = self._samples.prompt(USER, **settings, add_generation_prompt=False)
        cued = self._samples.prompt(USER, **settings)
        return cued[len(uncued) :] if uncued and cued.startswith(uncued) else ""

    def _find_format(self, settings: tuple[tuple[str, str], ...]) -> Format:
        samples = Samples.of(lambda given: self.render(dict(settings) | given))
        return find_format(samples, self.template.source, self._vocabulary)

    def _takes_effort(self, level: Any) -> bool:
        return bool(self._samples.prompt(USER, **variables.effort(level)))

    def _control_tokens(self, markers: str) -> tuple[int, ...]:
        tokens = {piece for piece in self._escaper.split(markers) if not isinstance(piece, str)}
        return tuple(sorted(t.id for t in tokens if t.control and not t.ends_generation))


def _thought(format: Format, reply: Reply, prompt: str) -> ReasoningMarkers | None:
    if format.tags is None or not reply.may_think:
        return None
    opening = before_section(prompt, format) + pattern.write(format.thought_header, {})
    next = format.headed.next if format.headed else ""
    closings = (*(tag + next for tag in format.tags.closings), *format.after_unclosed_thought)
    return ReasoningMarkers(
        opening=opening.strip(),
        closings=(*closings, *(format.calls.triggers if reply.tools else ())),
        is_open=reply.stage is not ThoughtState.START,
        before_answer=format.headed.open.strip() if format.headed else "",
    )


def _take_prefill(conversation: Conversation) -> tuple[tuple[Message, ...], Message | None]:
    if not conversation.messages:
        raise ChatError("messages must hold at least one message", "messages")
    last = conversation.messages[-1]
    if conversation.prefill and last.role == "assistant" and not last.tool_calls:
        return tuple(conversation.messages[:-1]), last
    return conversation.messages, None
