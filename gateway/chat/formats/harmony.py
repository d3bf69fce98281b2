"""gpt-oss's layout: a reply is several messages, each with a header that names its channel."""

from dataclasses import dataclass

from gateway.chat.arguments.plain import JsonArguments
from gateway.chat.cursor import Cursor, Mismatch, Reading
from gateway.chat.formats.call import PendingCall
from gateway.chat.lark import GAP, Lark, either
from gateway.chat.output import Output
from gateway.chat.reasoning import Tags, ThoughtState
from gateway.chat.reply import Reply

_END = "<|end|>"
_NEXT = "<|start|>assistant"
_MESSAGE = "<|message|>"
_ANALYSIS = "<|channel|>analysis"
_COMMENTARY = "<|channel|>commentary"
_FINAL = "<|channel|>final"
_CONSTRAIN = "<|constrain|>"
_CHANNELS = (_ANALYSIS, _COMMENTARY, _FINAL)
_RECIPIENT = "to=functions."
_TAGS = Tags(_ANALYSIS + _MESSAGE, _END + _NEXT, before_answer=_FINAL + _MESSAGE)
_ARGUMENTS = JsonArguments()


@dataclass(frozen=True, slots=True)
class Harmony:
    name: str = "harmony"
    short_ids: bool = False
    own_tags: Tags = _TAGS
    markers: str = f"{_END} {_NEXT} {_FINAL} {_CONSTRAIN} {_MESSAGE}"

    def example(self, name: str, key: str, value: str, call_id: str) -> str:
        header = f"{_COMMENTARY} {_RECIPIENT}{name} {_CONSTRAIN}json{_MESSAGE}"
        return header + _ARGUMENTS.example(key, value)

    def is_in(self, prompt: str, name: str, key: str, value: str, call_id: str) -> bool:
        return _COMMENTARY in prompt and f"{_RECIPIENT}{name}" in prompt

    def rule(self, lark: Lark, reply: Reply) -> str:
        content_type = f'({GAP} {lark.literal(_CONSTRAIN)}? {GAP} "json")? {lark.literal(_MESSAGE)}'
        calls = [
            either(
                [
                    lark.literal(f"{_COMMENTARY} {_RECIPIENT}{name}"),
                    lark.literal(f" {_RECIPIENT}{name}{_COMMENTARY}"),
                ]
            )
            + f" {content_type} {_ARGUMENTS.rule(lark, parameters)}"
            for name, parameters in reply.tools.items()
        ]
        body = lark.rule(reply.schema.answer()) if reply.schema else lark.text()
        if reply.stage is ThoughtState.ANSWERING:
            return f"{lark.literal(_END + _NEXT)} {either(calls)}" if reply.must_call else body
        answers = calls
        if calls and reply.free:
            preamble = f"{lark.literal(_COMMENTARY + _MESSAGE)} {lark.until(_END)}"
            answers = [f"({preamble} {lark.literal(_NEXT)})? {either(calls)}"]
        if not reply.must_call:
            answers = [*answers, f"{lark.literal(_FINAL)} {content_type} {body}"]
        thought = f"{lark.within(reply.budget, _END)} {lark.literal(_NEXT)}"
        if reply.stage is ThoughtState.START:
            thought = f"({lark.literal(_ANALYSIS + _MESSAGE)} {thought})?"
        return f"{thought} {either(answers)}"

    def read(self, cursor: Cursor, reply: Reply, output: Output) -> Reading[None]:
        if reply.stage is ThoughtState.START:
            more = yield from _read_message(cursor, reply, output)
        else:
            sink = output.text if reply.stage is ThoughtState.ANSWERING else output.thought
            more = yield from cursor.until(_END, sink)
        while more:
            yield from cursor.accept(_NEXT)
            output.markup(cursor.release())
            more = yield from _read_message(cursor, reply, output)


def _read_message(cursor: Cursor, reply: Reply, output: Output) -> Reading[bool]:
    """Reads a header and its body, and tells whether another message can follow."""
    sink = output.text
    call = PendingCall(cursor, output)
    try:
        channel = yield from _read_header(cursor, reply, call)
        if call.name:
            yield from _ARGUMENTS.read(cursor, reply.tools[call.name], call.emit)
        else:
            output.markup(cursor.release())
            sink = output.thought if channel == _ANALYSIS else output.text
    except Mismatch:
        yield from call.abandon()
    return (yield from cursor.until(_END, sink))


def _read_header(cursor: Cursor, reply: Reply, call: PendingCall) -> Reading[str]:
    """Returns the channel, and names `call` if there is a recipient. The two come in any order."""
    channel = ""
    while True:
        yield from cursor.space()
        field = yield from cursor.require(*_CHANNELS, _RECIPIENT, _CONSTRAIN, "json", _MESSAGE)
        if field == _MESSAGE:
            return channel
        if field == _RECIPIENT:
            call.name = yield from cursor.require(*reply.tools)
        elif field in _CHANNELS:
            channel = field
