"""The entry point of the package: turn a conversation into a prompt, a grammar and a parser."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from gateway.chat import pattern, reshape, variables
from gateway.chat.answer import answer_instruction, constraint_of
from gateway.chat.bound import BoundTemplate
from gateway.chat.conversation import Conversation, Message, NamedTool
from gateway.chat.errors import ChatError
from gateway.chat.escaping import Escaper
from gateway.chat.formats.cache import GrammarCache
from gateway.chat.formats.derive import derive_ending
from gateway.chat.formats.find import find_format, find_stops
from gateway.chat.formats.format import Format
from gateway.chat.history import HistoryAdapter
from gateway.chat.parser import FormatParser, Parser
from gateway.chat.prefill import before_section, finish_prompt, prefilled_answer
from gateway.chat.prompt import PromptWriter
from gateway.chat.reasoning import ThoughtState
from gateway.chat.reply import ReplySpec
from gateway.chat.samples import USER, SampleRenderer
from gateway.chat.schemas_to_check import ReplySchemas
from gateway.chat.template import Template
from gateway.chat.tools import callable_tools
from gateway.chat.traits import find_traits
from protocol.model import VocabularyInfo
from protocol.tasks import ReasoningMarkers


@dataclass(frozen=True, slots=True)
class Turn:
    """Everything needed to generate and parse the assistant's next message."""

    text: str  # the prompt, as text
    pieces: tuple[str | int, ...]  # text in which no special token may be matched, and token ids
    grammar: str  # for llguidance; empty for none
    keep_tokens: tuple[int, ...]  # control tokens that the parser must see as text
    stops: tuple[str, ...]
    parser: Callable[[], Parser]
    answer_prefix: str  # the prefilled answer that the prompt ends with; the grammar covers it too
    thought: ReasoningMarkers | None
    schemas: ReplySchemas | None  # to check the finished reply against


class Chat:
    """A model's chat templates and vocabulary. Any number of threads may use it."""

    def __init__(self, template: str, vocabulary: VocabularyInfo, tool_template: str = "") -> None:
        self._plain = _TurnBuilder(Template(template), vocabulary)
        self._for_tools = self._plain
        if tool_template:
            self._for_tools = _TurnBuilder(Template(tool_template), vocabulary)
        plain = self._plain.traits
        for_tools = self._for_tools.traits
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
        """Prepare the assistant's next turn. Raise ChatError for a faulty request or template."""
        uses_tools = conversation.tools or any(m.tool_calls for m in conversation.messages)
        builder = self._for_tools if uses_tools else self._plain
        try:
            return builder.prepare(conversation)
        except RecursionError as error:
            raise ChatError("a schema in tools has too long a chain of $ref", "tools") from error


class _TurnBuilder:
    """Builds turns with one template, whose traits and reply format it detects at the start."""

    def __init__(self, template: Template, vocabulary: VocabularyInfo) -> None:
        self.template = template
        self._vocabulary = vocabulary
        self.render = BoundTemplate(template, vocabulary)
        self._samples = SampleRenderer.detect(self.render)
        self._format_for = lru_cache(8)(self._find_format)
        self.format = self._format_for(())
        self.traits = find_traits(self._samples, self.format.tags)
        template_text = template.source + vocabulary.bos_text + vocabulary.eos_text
        self._escaper = Escaper(vocabulary.special, template_text)
        self._grammars = GrammarCache(self._escaper)
        self._stops = find_stops(self._samples, self.format, vocabulary)
        self._end_of_turn = derive_ending(self._samples, self.format.sections)

    def prepare(self, conversation: Conversation) -> Turn:
        tools = callable_tools(conversation)
        settings = variables.request_settings(conversation, self._accepts_effort)
        format = self._format_for(variables.tool_format_settings(settings))
        may_think = settings.get("enable_thinking") is not False
        prompt, prefill = self._render_prompt(conversation, format, settings)
        prompt, state = finish_prompt(prompt, prefill, format, may_think)
        named = isinstance(conversation.tool_choice, NamedTool)
        reply = ReplySpec(
            state=state,
            tools=tools,
            must_call=named or conversation.tool_choice == "required",
            parallel=conversation.parallel_tool_calls and self.traits.parallel_calls and not named,
            schema=constraint_of(conversation),
            budget=conversation.reasoning_budget if may_think else 0,
            budget_message=conversation.reasoning_budget_message,
        )
        markers = format.markers_in(reply)
        parser = partial(FormatParser, format, reply, conversation.reasoning_format)
        answer = self._escaper.restore(prefilled_answer(prefill, format.tags))
        schemas = None
        if reply.tools or reply.schema:
            # This parser keeps the thought out of the answer, whatever the client asked for.
            check_parser = partial(FormatParser, format, reply, "deepseek")
            schemas = ReplySchemas(conversation, check_parser, answer)
        return Turn(
            text=self._escaper.restore(prompt),
            pieces=tuple(p if isinstance(p, str) else p.id for p in self._escaper.split(prompt)),
            grammar=self._grammars.get(format, reply, conversation) if reply.constrained else "",
            keep_tokens=self._control_tokens(markers),
            stops=() if reply.schema or reply.must_call else self._stops,
            parser=parser if markers.strip() else Parser,
            answer_prefix=answer,
            thought=_reasoning_markers(format, reply, prompt),
            schemas=schemas,
        )

    def _render_prompt(
        self, conversation: Conversation, format: Format, settings: dict[str, Any]
    ) -> tuple[str, Message | None]:
        """Return the rendered prompt, and the assistant message to continue, both escaped."""
        messages, prefill = _split_prefill(conversation)
        if not settings["preserve_reasoning"]:
            messages = tuple(reshape.drop_past_reasoning(messages))
        history = HistoryAdapter(self.traits, format, self._escaper)
        escaped = {name: self._escaper.escape_json(value) for name, value in settings.items()}
        tools = () if conversation.tool_choice == "none" else conversation.tools
        if tools and (instruction := answer_instruction(conversation)):
            messages = tuple(reshape.add_system_text(messages, instruction))
        starts_turn = conversation.add_generation_prompt or prefill is not None
        given = escaped | {"add_generation_prompt": starts_turn}
        prompt = PromptWriter(self.render, history, given).write(messages, tools)
        # Gemma 4's template forgets the generation prompt after a result whose call came with text.
        if starts_turn and self._end_of_turn and prompt.rstrip().endswith(self._end_of_turn):
            prompt += self._generation_prompt(escaped)
        return prompt, history.escape_message(prefill) if prefill else None

    def _generation_prompt(self, settings: dict[str, Any]) -> str:
        """Return the text that `add_generation_prompt` appends."""
        without = self._samples.prompt(USER, **settings, add_generation_prompt=False)
        whole = self._samples.prompt(USER, **settings)
        return whole.removeprefix(without) if without and whole.startswith(without) else ""

    def _find_format(self, settings: tuple[tuple[str, str], ...]) -> Format:
        samples = SampleRenderer.detect(lambda given: self.render(dict(settings) | given))
        return find_format(samples, self.template.source, self._vocabulary)

    def _accepts_effort(self, level: Any) -> bool:
        return bool(self._samples.prompt(USER, **variables.effort(level)))

    def _control_tokens(self, markers: str) -> tuple[int, ...]:
        """Return the ids of the control tokens in `markers`, except those that end generation."""
        tokens = {piece for piece in self._escaper.split(markers) if not isinstance(piece, str)}
        return tuple(sorted(t.id for t in tokens if t.control and not t.ends_generation))


def _reasoning_markers(format: Format, reply: ReplySpec, prompt: str) -> ReasoningMarkers | None:
    """Describe the reply's thought to the worker. Return None if the model will not think."""
    if format.tags is None or not reply.may_think:
        return None
    opening = before_section(prompt, format) + pattern.write(format.thought_header, {})
    closings = [tag + format.section_separator for tag in format.tags.closings]
    closings += format.after_unclosed_thought
    if reply.tools:
        closings += format.calls.triggers
    return ReasoningMarkers(
        opening=opening.strip(),
        closings=tuple(closings),
        is_open=reply.state is not ThoughtState.START,
        before_answer=format.required_sections.open.strip() if format.required_sections else "",
    )


def _split_prefill(conversation: Conversation) -> tuple[tuple[Message, ...], Message | None]:
    """Split the messages into the history, and the assistant message to continue, if any."""
    if not conversation.messages:
        raise ChatError("messages must hold at least one message", "messages")
    last = conversation.messages[-1]
    if conversation.prefill and last.role == "assistant" and not last.tool_calls:
        return tuple(conversation.messages[:-1]), last
    return conversation.messages, None
