"""Reads a reply section by section. It takes more than the grammar allows, since a reply need not
have been made under one; and what it cannot make out stays text."""

from gateway.chat import pattern
from gateway.chat.cursor import Cursor, Mismatch, Reading
from gateway.chat.formats.format import Format
from gateway.chat.output import Output
from gateway.chat.pattern import Pattern
from gateway.chat.reasoning import ThoughtState
from gateway.chat.reply import Reply


class Reader:
    def __init__(self, format: Format, reply: Reply, cursor: Cursor, output: Output) -> None:
        self._format, self._reply, self._cursor, self._output = format, reply, cursor, output
        self._triggers = format.calls.triggers if reply.tools else ()
        self._may_think = reply.stage is ThoughtState.START
        self._unstarted = ""  # the name of a call that has no arguments yet, and may still be text

    def read(self) -> Reading[None]:
        tags, stage = self._format.tags, self._reply.stage
        if tags and stage is ThoughtState.OPENED:
            self._output.markup(tags.open)
            yield from self._markup_space()
        if stage in (ThoughtState.OPENED, ThoughtState.THINKING):
            yield from self._thought()
        elif stage is ThoughtState.ANSWERING and self._format.headed:
            yield from self._text()
        while (yield from self._cursor.more()):
            yield from self._section()

    def _section(self) -> Reading[None]:
        format, cursor = self._format, self._cursor
        tags, sections = format.tags, format.sections
        may_think = self._may_think or format.headed or (tags and tags.recurs)
        self._may_think = False
        yield from cursor.space()
        if tags and may_think and (yield from self._markup(format.thought_header)):
            yield from self._markup_space()
            yield from self._thought()
        elif tags and may_think and (yield from self._markup((tags.close,))):  # it has no thought
            yield from self._markup_space()
        elif (yield from self._markup(format.text_header)):
            yield from self._text()
        elif (
            (yield from self._calls())
            or (yield from self._trailer())
            or (
                sections
                and (
                    (yield from self._markup((sections.next,)))
                    or (yield from self._markup((sections.close,)))
                )
            )
        ):
            pass
        elif format.headed and cursor.ended:  # a header was cut short
            self._output.markup(cursor.release())
            yield from cursor.rest(self._output.markup)
        else:
            self._output.text(cursor.release())
            yield from self._text()

    def _thought(self) -> Reading[None]:
        assert self._format.tags
        closings, headers = self._format.tags.closings, self._format.after_unclosed_thought
        markers = (*closings, *headers, *self._triggers)
        while (yield from self._cursor.scan(markers, self._output.thought)):
            if (yield from self._cursor.accept(*closings)):
                return (yield from self._markup_space())
            if (yield from self._cursor.peek(*headers)) or (yield from self._calls()):
                return
            self._cursor.skip(self._output.thought)

    def _text(self) -> Reading[None]:
        format = self._format
        close = format.sections.close if format.sections else ""
        tags = (format.tags.open, format.tags.close) if format.tags and format.tags.recurs else ()
        # Within a constrained answer, an opener can only be part of the answer.
        triggers = self._triggers if self._reply.schema is None else ()
        markers = tuple(filter(None, (close, format.trailer, *tags, *triggers)))
        while (yield from self._cursor.scan(markers, self._output.text)):
            if (
                (yield from self._cursor.peek(*tags))
                or (triggers and (yield from self._calls()))
                or (yield from self._markup((close,)))
                or (yield from self._trailer())
            ):
                return
            self._cursor.skip(self._output.text)

    def _calls(self) -> Reading[bool]:
        """Reads the calls that one opener begins, or else nothing."""
        if not self._reply.tools:
            return False
        syntax, cursor = self._format.calls, self._cursor
        place, before = cursor.place, self._output.n_calls
        try:
            if (yield from cursor.attempt(pattern.read((syntax.opener,), cursor))) is not None:
                yield from cursor.literal(syntax.list_opener)
            elif not (syntax.unopened or (syntax.one_opener and before)):
                raise Mismatch
            yield from self._call()
            while syntax.closer and not (yield from self._skip((syntax.closer,))):
                yield from cursor.literal(syntax.separator)
                yield from self._call()
        except Mismatch:
            if self._output.n_calls and cursor.ended:
                yield from cursor.rest(_drop)  # all that is left of calls that were cut short
            elif self._output.n_calls == before:
                cursor.rewind(place)
                return False
            else:
                self._output.text(cursor.release())
        cursor.release()
        return True

    def _call(self) -> Reading[None]:
        syntax, cursor, tools = self._format.calls, self._cursor, self._reply.tools
        name = self._unstarted = yield from pattern.read(syntax.head, cursor, tools)
        yield from syntax.arguments.read(cursor, tools[name], self._arguments)
        yield from pattern.read(syntax.tail, cursor)
        yield from cursor.space()
        cursor.release()

    def _arguments(self, text: str) -> None:
        if not text:
            return
        if self._unstarted:
            self._output.start_call(self._unstarted)
            self._unstarted = ""
        self._output.arguments(text)
        self._cursor.release()

    def _skip(self, expected: Pattern) -> Reading[bool]:
        """Reads `expected` and the space after it, or else nothing."""
        found = yield from self._cursor.attempt(pattern.read((*expected, " "), self._cursor))
        return found is not None

    def _markup(self, expected: Pattern) -> Reading[bool]:
        if not any(expected):
            return False
        if (yield from self._cursor.attempt(pattern.read(expected, self._cursor))) is None:
            return False
        self._output.markup(self._cursor.release())
        return True

    def _markup_space(self) -> Reading[None]:
        yield from self._cursor.space()
        self._output.markup(self._cursor.release())

    def _trailer(self) -> Reading[bool]:
        if not (yield from self._markup((self._format.trailer,))):
            return False
        yield from self._markup_space()
        return True


def _drop(text: str) -> None:
    pass
