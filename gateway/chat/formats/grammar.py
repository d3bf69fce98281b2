"""The grammar of a whole reply. It leaves text free, and holds a call from its first marker on."""

from gateway.chat import pattern
from gateway.chat.formats.format import Format, Sections
from gateway.chat.lark import GAP, Lark, either, spelled
from gateway.chat.pattern import Blank
from gateway.chat.reasoning import Tags, ThoughtState
from gateway.chat.reply import Reply


class ReplyGrammar:
    def __init__(self, format: Format, reply: Reply, lark: Lark) -> None:
        self._format, self._reply, self._lark = format, reply, lark
        self._body, _ = lark.declare("body")  # all that follows the thought
        self._next = self._maybe(format.headed.next) if format.headed else ""
        self._calls: list[str] = []  # the ways in which calls begin a section
        self._triggers: dict[str, str] = {}  # those in which they end free text, with what follows
        if reply.tools:
            self._add_calls()

    def finish(self) -> str:
        format, reply, lark = self._format, self._reply, self._lark
        text = ""
        if format.headed:
            text = lark.rule(either(self._headed_text(format.headed)))
            section = f"{pattern.rule(format.text_header, lark.literal)} {text}"
            lark.define(self._body, either([section, *self._calls]))
        else:
            lark.define(self._body, either(self._bare_text()))
        if format.headed and reply.stage is ThoughtState.ANSWERING:
            start = text
        elif format.tags and reply.may_think:
            start = self._thinking(format.tags, text)
        else:
            start = f"{self._next} {self._body}"
        trailer = f"({lark.literal(format.trailer)} {GAP})?" if format.trailer else ""
        return lark.finish(f"{start} {trailer}")

    def _bare_text(self) -> list[str]:
        reply = self._reply
        if reply.free:
            unmarked = [] if self._format.calls.opener else self._calls
            return [self._lark.text(), *self._interrupted(), *unmarked]
        answer = [self._lark.rule(reply.schema.answer())] if reply.schema else []
        return [f"{GAP} {either(self._calls)}"] if reply.must_call else answer + self._calls

    def _headed_text(self, sections: Sections) -> list[str]:
        """A section of text after its header, and all that may follow it."""
        reply, lark = self._reply, self._lark
        if reply.free:
            ways = [lark.text(), *self._interrupted()]
            if sections.close:
                ways.append(f"{lark.until(sections.close)} ({self._next} {self._body})?")
            return ways
        if sections.close:
            ways = [f"{lark.literal(sections.close)} {self._next} {calls}" for calls in self._calls]
        else:
            ways = [f"{lark.literal(marker)} {rest}" for marker, rest in self._triggers.items()]
        if reply.schema and not reply.must_call:
            ways.append(f"{lark.rule(reply.schema.answer())} {self._maybe(sections.close)}")
        return ways

    def _interrupted(self) -> list[str]:
        return [f"{self._lark.until(marker)} {rest}" for marker, rest in self._triggers.items()]

    def _thinking(self, tags: Tags, text: str) -> str:
        """`text` is the rule for what follows the answer's header."""
        reply, lark, headed = self._reply, self._lark, self._format.headed
        sections, _ = lark.declare("thoughts and body")
        after = f"{GAP} {self._next} {sections if headed and reply.budget < 0 else self._body}"
        endings = dict.fromkeys(tags.closings, after) | self._triggers  # a call ends it too
        endings |= dict.fromkeys(self._format.after_unclosed_thought, text)
        if reply.budget < 0:
            thought, _ = lark.declare("thought")
            if (opener := self._format.calls.opener) in endings:
                endings[opener] = either([endings[opener], f"{self._no_call()} {thought}"])
            lark.define(thought, either(f"{lark.until(m)} {rest}" for m, rest in endings.items()))
        else:
            thought = lark.within(reply.budget, endings, reply.budget_message)
        if headed:
            header = pattern.rule(self._format.thought_header, lark.literal)
            lark.define(sections, either([f"{header} {thought}", self._body]))
        if reply.stage is not ThoughtState.START:
            return thought
        if headed:
            return f"{self._next} {sections}"
        leading = lark.leading if reply.free else lark.literal
        ways = [f"{leading(tags.open)} {thought}", f"{leading(tags.close)} {after}"]
        return either([f"{GAP if reply.must_call else ''} {either(ways)}", self._body])

    def _no_call(self) -> str:
        """What follows an opener that is only spoken of: anything but the beginning of a call."""
        syntax, lark = self._format.calls, self._lark
        named = (dict.fromkeys(Blank, name) for name in self._reply.tools)
        heads = [syntax.list_opener + pattern.write(syntax.head, blanks) for blanks in named]
        # A bracket may begin the thought's closing tag, which must be seen whole.
        firsts = sorted({"<", "[", *(head.lstrip()[0] for head in heads)})
        taken = "".join(f"\\x{{{ord(first):x}}}" for first in firsts)
        other = f"{GAP} /[^\\s{taken}]/" if heads[0][0].isspace() else f"/[^{taken}]/"
        closing = syntax.opener.replace("<", "</", 1)
        is_paired = closing != syntax.opener and closing in syntax.markers
        return either([other, lark.literal(closing)]) if is_paired else other

    def _add_calls(self) -> None:
        syntax, reply, lark = self._format.calls, self._reply, self._lark
        tail = pattern.rule(syntax.tail, lark.literal)
        ends = {
            name: lark.rule(f"{syntax.arguments.rule(lark, parameters)} {tail}")
            for name, parameters in reply.tools.items()
        }
        call = lark.rule(either(f"{self._head(name)} {end}" for name, end in ends.items()))
        rest = lark.rule(self._after_a_call(call))
        opened = lark.rule(f"{lark.literal(syntax.list_opener)} {call} {rest}")
        self._calls.append(f"{lark.literal(syntax.opener)} {opened}")
        if syntax.opener:
            self._triggers[syntax.opener] = opened
        if syntax.unopened:
            before, after = syntax.unopened
            marker = after.rstrip() or after
            others = (after.removeprefix(marker), *syntax.head[syntax.head.index(Blank.NAME) + 2 :])
            for name, end in ends.items():
                head = pattern.rule(others, lark.literal, name)
                self._triggers[before + name + marker] = f"{head} {end} {rest}"

    def _head(self, name: str) -> str:
        format, lark = self._format, self._lark
        head = pattern.rule(format.calls.head, lark.literal, name)
        if not self._reply.free or format.calls.opener or format.headed:
            return head
        # Free text can begin as a call does, so it is one only once its head is whole.
        whole = lark.rule(f"{GAP} {pattern.rule(format.calls.head, spelled, name)}", "lazy")
        return either([head, f"{whole} {GAP}"])

    def _after_a_call(self, call: str) -> str:
        syntax, reply, lark = self._format.calls, self._reply, self._lark
        between = (self._maybe if syntax.unopened else lark.literal)(syntax.between)
        more = f"({GAP} {between} {call})*" if reply.parallel else ""
        end = f"{more} {self._maybe(syntax.closer)} {GAP}"
        if not (syntax.text_after and reply.free and reply.parallel):
            return end
        close = lark.literal(self._format.headed.close) if self._format.headed else ""
        return f"{end} ({close} {self._next} {self._body})?"

    def _maybe(self, text: str) -> str:
        return f"({self._lark.literal(text)})?" if text else ""
