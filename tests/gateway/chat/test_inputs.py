"""A custom tool's Lark grammar holds in each family's syntax."""

import pytest

from gateway.chat.errors import ChatError
from gateway.routes.openai.custom import InputFormat, as_function
from tests.gateway.chat.families import LOSSLESS, decoded, ending
from tests.gateway.chat.models import byte_model, parse

PATCH = r"""
start: "*** Begin" LF change+ "*** End" LF?
change: "*** File: " path LF line*  // a comment
path: /(.+)/
line: ("+" | "-" | " ") /(.*)/ LF -> a_line
%import common.LF
"""
SUMS = r"""
?start: term (("+" | "-") term)*
term: NUMBER | "(" start ")" | ESCAPED_STRING
%import common (NUMBER, ESCAPED_STRING, WS)
%ignore WS
"""
GRAMMARS = {
    "choice": ('start: "yes" | "no"', ["yes", "no"], ["maybe", "yesno"]),
    "patch": (
        PATCH,
        ['*** Begin\n*** File: a.py\n+x = "é\\n"\t# <b>\n-\n*** End'],
        ["*** Begin\n*** End", "*** Begin\n*** File: a\nx\n*** End"],
    ),
    "recursive": (SUMS, ["1", '(1.5 +\n\t2) - "a\\"b"'], ["(1", "1 +", "a"]),
    "counted": ('start: "a".."c" ~ 2..3 "X"i', ["abx", "abcX"], ["ax", "abcax", "adx"]),
    "escapes only": (r'start: "a" /[\n"]+/ /\\/ "b"', ['a\n"\\b'], ["a\\b", "an\\b"]),
}


def tools_with(definition):
    return (as_function("edit", "", InputFormat(syntax="lark", definition=definition)),)


@pytest.mark.parametrize("template", LOSSLESS)
@pytest.mark.parametrize("name", GRAMMARS)
def test_only_inputs_of_the_grammar_can_be_written(template, name):
    definition, good, bad = GRAMMARS[name]
    model, tools = byte_model(template), tools_with(definition)
    turn = model.turn(tools=tools, tool_choice="required", thinking=False)
    texts = {each: ending(model, ("edit", {"input": each}), tools=tools) for each in good + bad}
    assert [each for each, text in texts.items() if model.accepts(turn.grammar, text)] == good
    for each in good:
        assert decoded(parse(turn, texts[each]).calls) == [("edit", {"input": each})]


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ('first: "a"', "does not define start"),
        ("start: missing", "does not define missing"),
        ('start: ("a"', "not closed"),
        ('start: "a"\nstart: "b"', "defines start twice"),
        ("start: A\n%import python.NAME", "only %ignore and %import common"),
        (r"start: /\p{Nothing}/", "not valid in a regular expression"),
    ],
)
def test_a_grammar_at_fault_is_refused_with_its_cause(definition, words):
    with pytest.raises(ChatError, match=f'the tool "edit" cannot be used: .*{words}'):
        byte_model("chatml").turn(tools=tools_with(definition))
