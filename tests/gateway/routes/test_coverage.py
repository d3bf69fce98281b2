"""Scores spell the text that a client gets, however the output is cut into tokens."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.chat.conversation import Tool
from gateway.generation.coverage import Coverage
from protocol.results import Candidate, Score
from tests.gateway.chat.models import byte_model

CALL = '\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
HARMONY = "<|channel|>analysis<|message|>final<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("template", "output", "returned"),
    [
        ("Qwen-Qwen3-0.6B", f"<think>\né <b>\n</think>\n\né <b>🦩.{CALL}", f"é <b>é <b>🦩.{CALL}"),
        ("Qwen-Qwen3-0.6B", "<<t a", "<<t a"),
        ("openai-gpt-oss-120b", f"{HARMONY}final", "finalfinal"),
    ],
)
@given(data=st.data())
def test_scores_spell_what_comes_back(template, output, returned, data):
    turn = byte_model(template).turn(tools=(Tool("f"),))
    raw = output.encode()
    cuts = sorted({0, len(raw), *data.draw(st.sets(st.integers(0, len(raw))))})
    coverage, scores, n_sent = Coverage(turn.parser(), {1}), [], 0
    for start, end in pairwise(cuts):
        text = raw[:end].decode(errors="ignore")
        score = Score(Candidate(0, raw[start:end], -1), ())
        scores += coverage.take(text[n_sent:], [score], ended=False)
        n_sent = len(text)
    scores += coverage.take("", [Score(Candidate(1, b"</s>", -1), ())], ended=True)
    assert b"".join(score.chosen.piece for score in scores) == returned.encode()
