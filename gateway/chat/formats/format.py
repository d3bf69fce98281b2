"""A reply's layout, as data. Its grammar and its reader both follow from this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gateway.chat import pattern
from gateway.chat.arguments import Arguments
from gateway.chat.pattern import Pattern, Placeholder
from gateway.chat.reasoning import ReasoningTags
from gateway.chat.reply import ReplySpec


class DecodedCall(NamedTuple):
    """A tool call with its arguments decoded."""

    name: str
    arguments: dict[str, Any]
    id: str


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """How a model writes tool calls.

    Each call is `opener head arguments tail`, with `separator` between two. Where there is a
    `closer`, they share one opener: `opener list_opener call separator call closer`.

    The opener turns free text into a call. With none, a call can only begin a section.
    """

    opener: str
    head: Pattern
    arguments: Arguments
    tail: Pattern = ()
    list_opener: str = ""
    separator: str = ""
    closer: str = ""
    one_opener: bool = False  # whether the calls share one opener although there is no closer
    text_after: bool = False  # whether the model may go on with text

    def write(self, calls: Sequence[DecodedCall]) -> str:
        """Return `calls` as the model would write them."""
        written = []
        for index, call in enumerate(calls):
            values = {
                Placeholder.NAME: call.name,
                Placeholder.ID: call.id,
                Placeholder.INDEX: str(index),
            }
            head = pattern.write(self.head, values)
            tail = pattern.write(self.tail, values)
            written.append(head + self.arguments.write(call.arguments) + tail)
        return self.opener + self.list_opener + self.between.join(written) + self.closer

    @property
    def between(self) -> str:
        """The text between two calls."""
        return self.separator + ("" if self.closer or self.one_opener else self.opener)

    @property
    def name_markers(self) -> tuple[str, str] | None:
        """The text on both sides of the name, where that alone marks a call beyond doubt.

        Models leave the opener out, and such a call is taken all the same.
        """
        match list(pattern.flatten(self.head))[:3]:
            case [str(before), Placeholder.NAME, str(after)]:
                if before.lstrip().startswith(("<", ">")):
                    return before.lstrip(), after
        return None

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts that can begin a call in the middle of free text."""
        triggers = self.opener.split()[:1]
        if markers := self.name_markers:
            triggers.append(markers[0])
        return tuple(triggers)

    @property
    def markers(self) -> str:
        """Text that contains every marker which a call can hold."""
        texts = (*pattern.texts(self.head + self.tail), self.arguments.markers)
        return " ".join((self.opener, self.list_opener, self.separator, self.closer, *texts))


@dataclass(frozen=True, slots=True)
class Sections:
    """The markers around text, in a format where text has a header, such as gpt-oss's channels."""

    open: str
    close: str = ""
    separator: str = ""  # comes before each section except the one that the prompt has begun
    text_header: Pattern = ()  # all the ways of writing `open`
    thought_header: Pattern = ()  # and those of writing the thought's opening tag
    optional: bool = False  # whether text may come without its header


@dataclass(frozen=True, slots=True)
class Format:
    """One model family's layout of a reply."""

    name: str
    calls: CallSyntax
    tags: ReasoningTags | None = None
    sections: Sections | None = None
    trailer: str = ""  # what the model may write between its last section and its end token
    named_ids: bool = False  # whether the template wants call ids like functions.NAME:0

    @property
    def required_sections(self) -> Sections | None:
        """The format's sections, if it allows no text outside them."""
        return self.sections if self.sections and not self.sections.optional else None

    @property
    def section_separator(self) -> str:
        """What must come between two sections."""
        return self.required_sections.separator if self.required_sections else ""

    @property
    def after_unclosed_thought(self) -> tuple[str, ...]:
        """The answer's header, if it can end a thought whose closing tag was left out."""
        sections = self.required_sections
        return (sections.open,) if sections and not sections.separator else ()

    @property
    def text_header(self) -> Pattern:
        if self.sections is None:
            return ()
        return self.sections.text_header or (self.sections.open,)

    @property
    def thought_header(self) -> Pattern:
        if self.sections and self.sections.thought_header:
            return self.sections.thought_header
        return (self.tags.open,) if self.tags else ()

    def markers_in(self, reply: ReplySpec) -> str:
        """Return text that contains every marker which `reply` can hold."""
        texts = [*pattern.texts(self.text_header), self.trailer]
        if self.sections:
            texts += [self.sections.close, self.sections.separator]
        if self.tags and (reply.may_think or self.required_sections or self.tags.recurs):
            texts += [*pattern.texts(self.thought_header), *self.tags.closings]
        return " ".join([*texts, self.calls.markers if reply.tools else ""])
