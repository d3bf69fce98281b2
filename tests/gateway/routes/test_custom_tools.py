import pytest

from gateway.chat.errors import ChatError
from gateway.routes.openai.custom import InputFormat, as_function


def test_a_lark_grammar_is_shown_to_the_model_and_enforced():
    tool = as_function("edit", "", InputFormat(syntax="lark", definition='start: "+"'))
    assert 'start: "+"' in tool.description
    assert tool.grammar == 'start: "+"'


def test_another_syntax_is_refused():
    with pytest.raises(ChatError, match="write lark or regex"):
        as_function("edit", "", InputFormat(syntax="peg", definition="a"))


def test_a_regular_expression_is_enforced(caplog):
    tool = as_function("count", "", InputFormat(syntax="regex", definition="a|b"))
    assert tool.parameters["properties"]["input"]["pattern"] == "^(?:a|b)$"
    assert not caplog.messages
