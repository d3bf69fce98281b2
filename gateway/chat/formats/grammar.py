"""Build the grammar of a whole reply. Text is free, and a call is constrained once it begins."""

from gateway.chat import pattern
from gateway.chat.formats.format import Format, Sections
from gateway.chat.lark import GAP, LarkBuilder, either, plain_literal
from gateway.chat.pattern import Placeholder
from gateway.chat.reasoning import ReasoningTags, ThoughtState
from gateway.chat.reply import ReplySpec


class ReplyGrammar:
    """Builds one reply's grammar. Its methods return Lark expressions, or lists of alternatives."""

    def __init__(self, format: Format, reply: ReplySpec, lark: LarkBuilder) -> None:
        self._format = format
        self._reply = reply
        self._lark = lark
        self._body, _ = lark.declare("body")  # all that follows the thought
        self._separator = self._optional(format.section_separator)
        self._calls: list[str] = []  # rules for calls at the start of a section
        self._triggers: dict[str, str] = {}  # from a marker that begins calls in text to their rule
        if reply.tools:
            self._add_calls()

    def build(self) -> str:
        """Return the text of the grammar."""
        format = self._format
        reply = self._reply
        lark = self._lark
        text = ""
        if format.required_sections:
            text = lark.rule(either(self._section_text(format.required_sections)))
            section = f"{pattern.rule(format.text_header, lark.literal)} {text}"
            lark.define(self._body, either([section, *self._calls]))
        else:
            lark.define(self._body, either(self._bare_text()))
        if format.required_sections and reply.state is ThoughtState.ANSWERING:
            start = text
        elif format.tags and reply.may_think:
            start = self._thought_then_body(format.tags, text)
        else:
            start = f"{self._separator} {self._body}"
        trailer = f"({lark.literal(format.trailer)} {GAP})?" if format.trailer else ""
        return lark.finish(f"{start} {trailer}")

    def _bare_text(self) -> list[str]:
        """Match what follows the thought, in a format whose text has no header."""
        reply = self._reply
        if reply.allows_free_text:
            unmarked = [] if self._format.calls.opener else self._calls
            return [self._lark.text(), *self._text_then_calls(), *unmarked]
        answer = [self._lark.rule(reply.schema.answer())] if reply.schema else []
        return [f"{GAP} {either(self._calls)}"] if reply.must_call else answer + self._calls

    def _section_text(self, sections: Sections) -> list[str]:
        """Match a section of text after its header, and all that may follow it."""
        reply = self._reply
        lark = self._lark
        if reply.allows_free_text:
            options = [lark.text(), *self._text_then_calls()]
            if sections.close:
                options.append(f"{lark.until(sections.close)} ({self._separator} {self._body})?")
            return options
        if sections.close:
            options = [
                f"{lark.literal(sections.close)} {self._separator} {calls}" for calls in self._calls
            ]
        else:
            options = [f"{lark.literal(marker)} {rest}" for marker, rest in self._triggers.items()]
        if reply.schema and not reply.must_call:
            options.append(f"{lark.rule(reply.schema.answer())} {self._optional(sections.close)}")
        return options

    def _text_then_calls(self) -> list[str]:
        return [f"{self._lark.until(marker)} {rest}" for marker, rest in self._triggers.items()]

    def _thought_then_body(self, tags: ReasoningTags, text: str) -> str:
        """Match a reply that may think first. `text` is what follows the answer's header."""
        reply = self._reply
        lark = self._lark
        has_sections = self._format.required_sections is not None
        sections, _ = lark.declare("thoughts and body")
        may_think_again = has_sections and reply.budget < 0
        after = f"{GAP} {self._separator} {sections if may_think_again else self._body}"
        endings = dict.fromkeys(tags.closings, after) | self._triggers  # a call ends it too
        endings |= dict.fromkeys(self._format.after_unclosed_thought, text)
        if reply.budget < 0:
            thought, _ = lark.declare("thought")
            opener = self._format.calls.opener
            if opener in endings:
                endings[opener] = either([endings[opener], f"{self._not_a_call()} {thought}"])
            lark.define(thought, either(f"{lark.until(m)} {rest}" for m, rest in endings.items()))
        else:
            thought = lark.until_budget(reply.budget, endings, reply.budget_message)
        if has_sections:
            header = pattern.rule(self._format.thought_header, lark.literal)
            lark.define(sections, either([f"{header} {thought}", self._body]))
        if reply.state is not ThoughtState.START:
            return thought
        if has_sections:
            return f"{self._separator} {sections}"
        leading = lark.leading if reply.allows_free_text else lark.literal
        options = [f"{leading(tags.open)} {thought}", f"{leading(tags.close)} {after}"]
        return either([f"{GAP if reply.must_call else ''} {either(options)}", self._body])

    def _not_a_call(self) -> str:
        """Match what follows an opener that a thought only mentions: anything but a call."""
        syntax = self._format.calls
        lark = self._lark
        named = (dict.fromkeys(Placeholder, name) for name in self._reply.tools)
        heads = [syntax.list_opener + pattern.write(syntax.head, values) for values in named]
        # A bracket may begin the thought's closing tag, which must be seen whole.
        firsts = sorted({"<", "[", *(head.lstrip()[0] for head in heads)})
        taken = "".join(f"\\x{{{ord(first):x}}}" for first in firsts)
        other = f"{GAP} /[^\\s{taken}]/" if heads[0][0].isspace() else f"/[^{taken}]/"
        closing = syntax.opener.replace("<", "</", 1)
        is_paired = closing != syntax.opener and closing in syntax.markers
        return either([other, lark.literal(closing)]) if is_paired else other

    def _add_calls(self) -> None:
        """Define the rules of calls, and fill in `_calls` and `_triggers`."""
        syntax = self._format.calls
        lark = self._lark
        tail = pattern.rule(syntax.tail, lark.literal)
        ends = {
            name: lark.rule(f"{syntax.arguments.rule(lark, parameters)} {tail}")
            for name, parameters in self._reply.tools.items()
        }
        call = lark.rule(either(f"{self._call_head(name)} {end}" for name, end in ends.items()))
        rest = lark.rule(self._after_a_call(call))
        opened = lark.rule(f"{lark.literal(syntax.list_opener)} {call} {rest}")
        self._calls.append(f"{lark.literal(syntax.opener)} {opened}")
        if syntax.opener:
            self._triggers[syntax.opener] = opened
        if syntax.name_markers:
            before, after = syntax.name_markers
            marker = after.rstrip() or after
            name_at = syntax.head.index(Placeholder.NAME)
            others = (after.removeprefix(marker), *syntax.head[name_at + 2 :])
            for name, end in ends.items():
                head = pattern.rule(others, lark.literal, name)
                self._triggers[before + name + marker] = f"{head} {end} {rest}"

    def _call_head(self, name: str) -> str:
        format = self._format
        lark = self._lark
        head = pattern.rule(format.calls.head, lark.literal, name)
        if not self._reply.allows_free_text or format.calls.opener or format.required_sections:
            return head
        # Free text can begin as a call does, so it is one only once its head is whole.
        whole = lark.rule(f"{GAP} {pattern.rule(format.calls.head, plain_literal, name)}", "lazy")
        return either([head, f"{whole} {GAP}"])

    def _after_a_call(self, call: str) -> str:
        """Match any further calls, the closer, and text if the format allows it there."""
        syntax = self._format.calls
        reply = self._reply
        lark = self._lark
        if syntax.name_markers:  # a call is recognized without what comes before it
            between = self._optional(syntax.between)
        else:
            between = lark.literal(syntax.between)
        more = f"({GAP} {between} {call})*" if reply.parallel else ""
        end = f"{more} {self._optional(syntax.closer)} {GAP}"
        if not (syntax.text_after and reply.allows_free_text and reply.parallel):
            return end
        sections = self._format.required_sections
        close = lark.literal(sections.close) if sections else ""
        return f"{end} ({close} {self._separator} {self._body})?"

    def _optional(self, text: str) -> str:
        return f"({self._lark.literal(text)})?" if text else ""
