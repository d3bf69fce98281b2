from gateway.routes.openai.custom import InputFormat, as_function


def test_a_grammar_that_is_only_shown_to_the_model_is_named_in_the_log_once(caplog):
    for _ in range(2):
        tool = as_function("edit", "", InputFormat(syntax="lark", definition='start: "+"'))
    assert 'start: "+"' in tool.description
    assert caplog.messages == [
        'the tool "edit" is relaxed: the grammar does not enforce its "lark" grammar'
    ]


def test_a_regular_expression_is_enforced(caplog):
    tool = as_function("count", "", InputFormat(syntax="regex", definition="a|b"))
    assert tool.parameters["properties"]["input"]["pattern"] == "^(?:a|b)$"
    assert not caplog.messages
