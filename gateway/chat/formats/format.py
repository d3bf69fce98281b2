"""A reply's layout, as data. Its grammar and its reader both follow from this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gateway.chat import pattern
from gateway.chat.arguments import Arguments
from gateway.chat.pattern import Blank, Pattern
from gateway.chat.reasoning import Tags
from gateway.chat.reply import Reply


class Invocation(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """Calls are `opener head arguments tail`, once for each, with `separator` between them. Where
    there is a `closer`, they share one opener: `opener list_opener call separator call closer`.

    The opener turns free text into a call. With none, a call can only begin a section.
    """

    opener: str
    head: Pattern
    arguments: Arguments
    tail: Pattern = ()
    list_opener: str = ""
    separator: str = ""
    closer: str = ""
    one_opener: bool = False  # for all the calls, although there is no closer
    text_after: bool = False  # whether the model may go on with text

    def write(self, calls: Sequence[Invocation]) -> str:
        written = []
        for index, call in enumerate(calls):
            blanks = {Blank.NAME: call.name, Blank.ID: call.id, Blank.INDEX: str(index)}
            head, tail = (pattern.write(part, blanks) for part in (self.head, self.tail))
            written.append(head + self.arguments.write(call.arguments) + tail)
        return self.opener + self.list_opener + self.between.join(written) + self.closer

    @property
    def between(self) -> str:
        return self.separator + ("" if self.closer or self.one_opener else self.opener)

    @property
    def unopened(self) -> tuple[str, str] | None:
        """The text on both sides of the name, where that alone marks a call beyond doubt.

        Models leave the opener out, and such a call is taken all the same.
        """
        match list(pattern.flat(self.head))[:3]:
            case [str(before), Blank.NAME, str(after)] if before.lstrip().startswith(("<", ">")):
                return before.lstrip(), after
        return None

    @property
    def triggers(self) -> tuple[str, ...]:
        """What a call begins with in the middle of text."""
        return (*self.opener.split()[:1], *(self.unopened or ())[:1])

    @property
    def markers(self) -> str:
        texts = (*pattern.texts(self.head + self.tail), self.arguments.markers)
        return " ".join((self.opener, self.list_opener, self.separator, self.closer, *texts))


@dataclass(frozen=True, slots=True)
class Sections:
    """Where text has a header of its own, as in a format of channels."""

    open: str
    close: str = ""
    next: str = ""  # what comes before each section but the one that the prompt has begun
    text_header: Pattern = ()  # all the ways of writing `open`
    thought_header: Pattern = ()  # and those of writing the thought's opening tag
    optional: bool = False  # whether text may come without its header


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    calls: CallSyntax
    tags: Tags | None = None
    sections: Sections | None = None
    trailer: str = ""  # what the model may write between its last section and its end token
    named_ids: bool = False  # whether the template wants call ids like functions.NAME:0

    @property
    def headed(self) -> Sections | None:
        """Its sections, if there can be no text outside them."""
        return self.sections if self.sections and not self.sections.optional else None

    @property
    def after_unclosed_thought(self) -> tuple[str, ...]:
        """The answer's header, where only the thought's closing tag would stand before it."""
        return (self.headed.open,) if self.headed and not self.headed.next else ()

    @property
    def text_header(self) -> Pattern:
        return (self.sections.text_header or (self.sections.open,)) if self.sections else ()

    @property
    def thought_header(self) -> Pattern:
        if self.sections and self.sections.thought_header:
            return self.sections.thought_header
        return (self.tags.open,) if self.tags else ()

    def markers_in(self, reply: Reply) -> str:
        """Text that spells every marker which `reply` can hold."""
        texts = [*pattern.texts(self.text_header), self.trailer]
        if self.sections:
            texts += [self.sections.close, self.sections.next]
        if self.tags and (reply.may_think or self.headed or self.tags.recurs):
            texts += [*pattern.texts(self.thought_header), *self.tags.closings]
        return " ".join([*texts, self.calls.markers if reply.tools else ""])
