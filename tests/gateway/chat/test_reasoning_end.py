"""The tokens that a worker forces to end the reasoning, with real templates and their grammars."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from gateway.generation.reasoning_control import make_reasoning_end
from tests.gateway.chat.models import Folded, byte_model, parse
from tests.gateway.chat.test_reasoning import ANALYSIS, NEXT, OSS, QWEN, SWITCH, THINKERS
from worker.slots.reasoning import ReasoningEnder


class Reply:
    """A reply that is told to end its reasoning, on a vocabulary of bytes and markers."""

    def __init__(self, template, markers="control", *, has_tools=False, **fields):
        self.model = byte_model(template, markers)
        self.turn = self.model.turn(thinking=True, **fields)
        self._order = make_reasoning_end(self.turn, " Enough.", has_tools=has_tools)

    def piece(self, token):
        return self.model.pieces[token]

    def tokenize(self, text, parse_special=True):
        tokens, rest = [], text.encode()
        while rest:
            special = (t.id for t in self.model.info.special if rest.startswith(self.piece(t.id)))
            tokens.append(next(special, rest[0]) if parse_special else rest[0])
            rest = rest[len(self.piece(tokens[-1])) :]
        return tokens

    def text(self, tokens):
        return b"".join(map(self.piece, tokens)).decode()

    def ender(self, position):
        vocabulary = SimpleNamespace(piece=self.piece, tokenize=self.tokenize)
        return ReasoningEnder(replace(self._order, position=position), vocabulary)


def generate(ender, tokens, wanted=()):
    """Go on with the tokens that the model wants, until the ender has forced all that it will."""
    tokens, wanted = list(tokens), list(wanted)
    while True:
        forced = ender.next_token(tokens)
        if not ender.is_active or (forced is None and not wanted):
            return tokens
        tokens.append(wanted.pop(0) if forced is None else forced)


@pytest.mark.parametrize("markers", ["control", "text"])
@pytest.mark.parametrize("template", THINKERS)
def test_the_answer_follows_and_a_resumed_task_forces_the_same(template, markers):
    reply = Reply(template, markers, schema=SWITCH)
    begun = reply.tokenize(f"{THINKERS[template][0]}Hmm.")
    position = len(begun) - 2  # the gateway is two tokens behind the worker
    tokens = generate(reply.ender(position), begun)
    text = reply.text(tokens) + '{"on": true}'
    assert parse(reply.turn, [text]) == Folded('{"on": true}', "Hmm. Enough.")
    assert reply.model.accepts(reply.turn.grammar, text)
    for n_delivered in range(len(begun), len(tokens) + 1):
        assert generate(reply.ender(position), tokens[:n_delivered]) == tokens


@pytest.mark.parametrize(
    ("begun", "wanted", "whole"),
    [
        (b"", b"<think>Hmm", "<think> Enough.</think>"),
        (b"<think>\xc3", b"\xa9 more", "<think>é Enough.</think>"),
        (b"<think>Hmm</th", b"ing", "<think>Hmm</think>"),
        (b"<think>Hmm</think>", b"Use <think> tags", "<think>Hmm</think>U"),
        (b"No <think>", b" tags", "No <think>"),
    ],
    ids=["not begun", "within a character", "within the closing", "ended", "only mentioned"],
)
def test_only_open_reasoning_is_ended_and_at_a_safe_place(begun, wanted, whole):
    reply = Reply(QWEN, "text")
    assert reply.text(generate(reply.ender(len(begun)), begun, wanted)) == whole


def test_a_model_that_may_call_a_tool_can_reason_again_and_be_ended_again():
    reply = Reply(OSS, has_tools=True)
    ender = reply.ender(0)
    first = generate(ender, reply.tokenize(f"{ANALYSIS}One."))
    assert reply.text(first) == f"{ANALYSIS}One. Enough.{NEXT}"
    again = first + reply.tokenize(f"{ANALYSIS}Two.")
    assert generate(ender, again) == again
    ender.repeat(len(again))
    assert reply.text(generate(ender, again)).endswith(f"Two. Enough.{NEXT}")
