"""Templates that no table has heard of get their own syntax too."""

import pytest

from gateway.chat.conversation import Message
from tests.gateway.chat.families import PLAN, TOOLS, TRIP, asking, decoded, written
from tests.gateway.chat.models import Folded, byte_model, parse_in_every_split

FRAME = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}:
{% if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}<|mused|>{% endif %}
{%- if m.tool_calls %}CALLS{% else %}TEXT{% endif %}<|eot|>
{%- endfor %}{% if add_generation_prompt %}<|turn|>assistant:
{% endif %}"""
EACH = "{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}"
PAIRS = "{% for k, v in f.arguments.items() %}PAIR{% endfor %}"
RAW = "{{ v if v is string else v | tojson }}"
CALLS = {
    "JSON, each in its own tags": EACH.replace(
        "CALL", '<|do|>{"tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}}<|done|>'
    ),
    "numbered, in one block": "[RUN]"
    + EACH.replace("CALL", "#{{ loop.index }} {{ f.name }} {{ c.id }} {{ f.arguments | tojson }};")
    + "[/RUN]",
    "elements": "<acts>"
    + EACH.replace("CALL", f"<act for='{{{{ f.name }}}}'>{PAIRS}</act>").replace(
        "PAIR", f"<set key='{{{{ k }}}}'>{RAW}</set>"
    )
    + "</acts>",
    "elements with a type each": EACH.replace(
        "CALL", f"<|call_of|>{{{{ f.name }}}}<|with|>{PAIRS}<|no_more|>"
    ).replace(
        "PAIR",
        "<|key|>{{ k }}<|kind|>{{ 'text' if v is string else 'list' if v is sequence else 'any' }}"
        f"<|is|>{RAW}<|so|>",
    ),
}


def template(calls, text="{{ m.content }}"):
    return FRAME.replace("CALLS", calls).replace("TEXT", text)


@pytest.mark.parametrize("markers", ["control", "text"])
@pytest.mark.parametrize("name", CALLS)
def test_calls_and_thoughts_are_derived(name, markers):
    model = byte_model(template(CALLS[name]), markers)
    calls = [(PLAN.name, TRIP), ("ping", {})]
    text = written(model, asking(*calls, reasoning="Hm"), tools=TOOLS)
    turn = model.turn(tools=TOOLS)
    folded = parse_in_every_split(turn, text)
    assert (model.chat.format, folded.text, folded.reasoning) == ("derived", "", "Hm")
    assert decoded(folded.calls) == calls
    assert model.refused(turn.grammar, text) is None


def test_markers_around_an_answer_are_derived():
    model = byte_model(template(CALLS["elements"], "<|say|>{{ m.content }}<|said|>"))
    text = written(model, Message("assistant", "Hi", "Hm"))
    assert parse_in_every_split(model.turn(), text) == Folded("Hi", "Hm")


def test_a_syntax_that_cannot_be_read_back_gives_way_to_the_generic_one():
    pairs = PAIRS.replace("PAIR", "{{ k }} {{ v }} ")
    model = byte_model(template(EACH.replace("CALL", "{{ f.name }} " + pairs)))
    assert model.chat.format == "generic"
    assert "<tool_call>" in model.turn(tools=TOOLS).text


def test_a_variable_may_choose_the_syntax():
    model = byte_model("IFM-K2-Horizon")
    settings = {"tools": TOOLS, "template_kwargs": {"tool_call_format": "json"}}
    text = written(model, asking(("ping", {})), **settings)
    assert '{"name": "ping"' in text
    assert parse_in_every_split(model.turn(**settings), text).calls == [("ping", "{}")]
