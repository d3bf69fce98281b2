"""Parse a reply section by section, as its format lays it out.

The reader accepts more than the grammar allows, since a reply need not have been made under one.
Whatever it cannot parse stays text.
"""

from gateway.chat import pattern
from gateway.chat.cursor import Cursor, Mismatch, Reading
from gateway.chat.formats.format import Format
from gateway.chat.output import EventBuilder
from gateway.chat.pattern import Pattern
from gateway.chat.reasoning import ThoughtState
from gateway.chat.reply import ReplySpec


class ReplyReader:
    """Reads one reply from `cursor` into `output`.

    An `_accept_...` method reads its part and returns True, or reads nothing and returns False.
    """

    def __init__(
        self, format: Format, reply: ReplySpec, cursor: Cursor, output: EventBuilder
    ) -> None:
        self._format = format
        self._reply = reply
        self._cursor = cursor
        self._output = output
        self._triggers = format.calls.triggers if reply.tools else ()
        self._may_think = reply.state is ThoughtState.START
        self._pending_call: str | None = None  # a name with no arguments yet, so it may be text

    def read(self) -> Reading[None]:
        tags = self._format.tags
        state = self._reply.state
        if tags and state is ThoughtState.OPENED:
            self._output.add_markup(tags.open)
            yield from self._read_markup_space()
        if state in (ThoughtState.OPENED, ThoughtState.THINKING):
            yield from self._read_thought()
        elif state is ThoughtState.ANSWERING and self._format.required_sections:
            yield from self._read_text()
        while (yield from self._cursor.wait_for_text()):
            yield from self._read_section()

    def _read_section(self) -> Reading[None]:
        format = self._format
        cursor = self._cursor
        tags = format.tags
        may_think = self._may_think or format.required_sections or (tags and tags.recurs)
        self._may_think = False
        yield from cursor.read_space()
        if tags and may_think and (yield from self._accept_markup(format.thought_header)):
            yield from self._read_markup_space()
            yield from self._read_thought()
        elif tags and may_think and (yield from self._accept_markup((tags.close,))):
            # The model closed a thought without opening one.
            yield from self._read_markup_space()
        elif (yield from self._accept_markup(format.text_header)):
            yield from self._read_text()
        elif (yield from self._accept_calls()) or (yield from self._accept_boundary()):
            pass
        elif format.required_sections and cursor.ended:  # a header was cut short
            self._output.add_markup(cursor.release())
            yield from cursor.stream_rest(self._output.add_markup)
        else:
            self._output.add_text(cursor.release())
            yield from self._read_text()

    def _read_thought(self) -> Reading[None]:
        assert self._format.tags
        closings = self._format.tags.closings
        headers = self._format.after_unclosed_thought
        markers = (*closings, *headers, *self._triggers)
        while (yield from self._cursor.scan(markers, self._output.add_thought)):
            if (yield from self._cursor.accept(*closings)):
                yield from self._read_markup_space()
                return
            if (yield from self._cursor.peek(*headers)) or (yield from self._accept_calls()):
                return
            self._cursor.stream_character(self._output.add_thought)

    def _read_text(self) -> Reading[None]:
        format = self._format
        close = format.sections.close if format.sections else ""
        tags = (format.tags.open, format.tags.close) if format.tags and format.tags.recurs else ()
        # Within a constrained answer, an opener can only be part of the answer.
        triggers = self._triggers if self._reply.schema is None else ()
        markers = tuple(filter(None, (close, format.trailer, *tags, *triggers)))
        while (yield from self._cursor.scan(markers, self._output.add_text)):
            if (
                (yield from self._cursor.peek(*tags))
                or (triggers and (yield from self._accept_calls()))
                or (yield from self._accept_markup((close,)))
                or (yield from self._accept_trailer())
            ):
                return
            self._cursor.stream_character(self._output.add_text)

    def _accept_calls(self) -> Reading[bool]:
        """Read the calls that one opener begins."""
        if not self._reply.tools:
            return False
        syntax = self._format.calls
        cursor = self._cursor
        checkpoint = cursor.checkpoint
        n_earlier = self._output.n_calls
        try:
            if (yield from self._accept((syntax.opener,))):
                yield from cursor.literal(syntax.list_opener)
            elif not (syntax.name_markers or (syntax.one_opener and n_earlier)):
                raise Mismatch
            yield from self._read_call()
            while syntax.closer and not (yield from self._accept((syntax.closer, " "))):
                yield from cursor.literal(syntax.separator)
                yield from self._read_call()
        except Mismatch:
            if self._output.n_calls and cursor.ended:  # drop the rest of calls that were cut short
                yield from cursor.stream_rest(lambda _: None)
            elif self._output.n_calls == n_earlier:
                cursor.rewind(checkpoint)
                return False
            else:
                self._output.add_text(cursor.release())
        cursor.release()
        return True

    def _read_call(self) -> Reading[None]:
        syntax = self._format.calls
        cursor = self._cursor
        tools = self._reply.tools
        name = yield from pattern.read(syntax.head, cursor, tools)
        self._pending_call = name
        yield from syntax.arguments.read(cursor, tools[name], self._emit_arguments)
        yield from pattern.read(syntax.tail, cursor)
        yield from cursor.read_space()
        cursor.release()

    def _emit_arguments(self, text: str) -> None:
        if not text:
            return
        if self._pending_call:
            self._output.start_call(self._pending_call)
            self._pending_call = None
        self._output.add_arguments(text)
        self._cursor.release()

    def _accept(self, expected: Pattern) -> Reading[bool]:
        found = yield from self._cursor.attempt(pattern.read(expected, self._cursor))
        return found is not None

    def _accept_markup(self, expected: Pattern) -> Reading[bool]:
        if not any(expected) or not (yield from self._accept(expected)):
            return False
        self._output.add_markup(self._cursor.release())
        return True

    def _read_markup_space(self) -> Reading[None]:
        yield from self._cursor.read_space()
        self._output.add_markup(self._cursor.release())

    def _accept_boundary(self) -> Reading[bool]:
        """Read the trailer, or a marker that separates or closes sections."""
        sections = self._format.sections
        if (yield from self._accept_trailer()):
            return True
        if sections is None:
            return False
        if (yield from self._accept_markup((sections.separator,))):
            return True
        return (yield from self._accept_markup((sections.close,)))

    def _accept_trailer(self) -> Reading[bool]:
        if not (yield from self._accept_markup((self._format.trailer,))):
            return False
        yield from self._read_markup_space()
        return True
