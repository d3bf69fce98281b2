"""The usual layout of a reply: a thought between tags, then text, then calls between markers."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from gateway.chat.arguments import Arguments
from gateway.chat.cursor import Cursor, Mismatch, Reading
from gateway.chat.formats.call import PendingCall
from gateway.chat.lark import GAP, Lark, either, spelled
from gateway.chat.output import Output
from gateway.chat.reasoning import Tags, ThoughtState
from gateway.chat.reply import Reply

_ID = re.compile(r"[0-9A-Za-z]*")


class Blank(Enum):
    NAME = auto()
    ID = auto()


@dataclass(frozen=True, slots=True)
class Maybe:
    """Text that a model may leave out. Its first word tells whether it is there."""

    text: str


Pattern = tuple[str | Blank | Maybe, ...]


@dataclass(frozen=True, slots=True)
class Marked:
    """Calls are `opener head arguments tail`, once for each. Where there is a `closer`, they share
    one opener and make a list: `list_opener call separator call closer`. With no opener, a call is
    the whole reply.

    In all these, whitespace stands for any whitespace or none.
    """

    name: str
    opener: str
    head: Pattern
    arguments: Arguments
    tail: Pattern = ()
    list_opener: str = ""
    separator: str = "\n"
    closer: str = ""
    follows: str = ""  # what comes before a call in the template, to tell a format with no opener
    short_ids: bool = False
    own_tags: Tags | None = None

    @property
    def markers(self) -> str:
        optional = [part.text for part in self.head if isinstance(part, Maybe)]
        return " ".join([self.example("f", "k", "v", "i"), *optional])

    def example(self, name: str, key: str, value: str, call_id: str) -> str:
        def write(pattern: Pattern) -> str:
            slots = {Blank.NAME: name, Blank.ID: call_id}
            parts = (part for part in pattern if not isinstance(part, Maybe))
            return "".join(slots[part] if isinstance(part, Blank) else part for part in parts)

        call = write(self.head) + self.arguments.example(key, value) + write(self.tail)
        return self.opener + self.list_opener + call + self.closer

    def is_in(self, prompt: str, name: str, key: str, value: str, call_id: str) -> bool:
        call = self.follows + self.example(name, key, value, call_id)
        return "".join(call.split()) in "".join(prompt.split())

    def rule(self, lark: Lark, reply: Reply) -> str:
        answers = []
        if not reply.must_call:
            schema = reply.schema
            answers.append(lark.rule(schema.answer()) if schema else lark.text())
        if reply.tools:
            answers.append(self._calls_rule(lark, reply))
        return f"{_thought_rule(lark, reply)} {either(answers)}"

    def _calls_rule(self, lark: Lark, reply: Reply) -> str:
        ways = []
        for name, parameters in reply.tools.items():
            head = _pattern_rule(self.head, name, lark)
            if reply.free and not self.opener:
                # Free text can begin as a call does, so it is one only once its head is whole.
                whole = lark.rule(f"{GAP} {_pattern_rule(self.head, name, None)}", "lazy")
                head = either([head, f"{whole} {GAP}"])
            tail = _pattern_rule(self.tail, name, lark)
            ways.append(f"{head} {self.arguments.rule(lark, parameters)} {tail}")
        call = lark.rule(either(ways))
        if not self.opener:
            return call
        opener = lark.until(self.opener) if reply.free else lark.literal(self.opener)
        between = lark.literal(self.separator + ("" if self.closer else self.opener))
        more = f"({between} {call})*" if reply.parallel else ""
        return (
            f"{opener} {lark.literal(self.list_opener)} {call} {more} {lark.literal(self.closer)}"
        )

    def read(self, cursor: Cursor, reply: Reply, output: Output) -> Reading[None]:
        yield from _read_thought(cursor, reply, output)
        if reply.tools and not self.opener:
            yield from cursor.space()
            yield from self._read_calls(cursor, reply, output)
        # Within a reply that is JSON, an opener can only be part of a string.
        elif reply.tools and (reply.schema is None or (yield from cursor.peek(self.opener))):
            while (yield from cursor.until(self.opener, output.text)):
                yield from self._read_calls(cursor, reply, output)
        yield from cursor.rest(output.text)

    def _read_calls(self, cursor: Cursor, reply: Reply, output: Output) -> Reading[None]:
        call = PendingCall(cursor, output)
        try:
            yield from cursor.literal(self.list_opener)
            while True:
                yield from _read_pattern(self.head, cursor, reply, call)
                yield from self.arguments.read(cursor, reply.tools[call.name], call.emit)
                yield from _read_pattern(self.tail, cursor, reply, call)
                yield from cursor.space()
                cursor.release()
                if not self.closer or (yield from cursor.accept(self.closer.strip())):
                    break
                if cursor.ended:
                    raise Mismatch
                yield from cursor.literal(self.separator)
                call = PendingCall(cursor, output)
        except Mismatch:
            yield from call.abandon()
        else:
            yield from cursor.space()
            cursor.release()


def _pattern_rule(pattern: Pattern, name: str, lark: Lark | None) -> str:
    """Without `lark`, the pattern is spelled out in a form that fits inside a lexeme."""
    literal = lark.literal if lark else spelled
    rules, text = [], ""
    for part in pattern:
        if isinstance(part, str) or part is Blank.NAME:
            text += part if isinstance(part, str) else name
        else:
            other = f"({literal(part.text)})?" if isinstance(part, Maybe) else "/[0-9A-Za-z]{9}/"
            rules += [literal(text), other]
            text = ""
    return " ".join([*rules, literal(text)])


def _read_pattern(
    pattern: Pattern, cursor: Cursor, reply: Reply, call: PendingCall
) -> Reading[None]:
    for part in pattern:
        match part:
            case Blank.NAME:
                call.name = yield from cursor.require(*reply.tools)
            case Blank.ID:
                yield from cursor.run(_ID)
            case Maybe(text):
                if (yield from cursor.peek(text.split()[0])):
                    yield from cursor.literal(text)
            case str():
                yield from cursor.literal(part)


def _thought_rule(lark: Lark, reply: Reply) -> str:
    if reply.tags is None or not reply.may_think:
        return ""
    thought = f"{lark.within(reply.budget, reply.tags.close)} {GAP}"
    if reply.stage is not ThoughtState.START:
        return thought
    opening = lark.leading(reply.tags.open) if reply.free else lark.literal(reply.tags.open)
    return f"({opening} {thought})?"


def _read_thought(cursor: Cursor, reply: Reply, output: Output) -> Reading[None]:
    if reply.tags is None or not reply.may_think:
        return
    if reply.stage is ThoughtState.START:
        yield from cursor.space()
        if not (yield from cursor.accept(reply.tags.open)):
            output.text(cursor.release())
            return
    elif reply.stage is ThoughtState.OPENED:
        output.markup(reply.tags.open)
    if reply.stage is not ThoughtState.THINKING:
        yield from cursor.space()
        output.markup(cursor.release())
    if (yield from cursor.until(reply.tags.close, output.thought)):
        yield from cursor.space()
        output.markup(cursor.release())
