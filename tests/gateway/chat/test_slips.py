"""What real models write beside their template's way. Grammar and reader both take it."""

import json

import pytest

from gateway.chat.conversation import Tool
from tests.gateway.chat.families import PLAN, TOOLS, decoded, ending
from tests.gateway.chat.models import MARKER_KINDS, Folded, byte_model, parse_in_every_split

PING = [("ping", "{}")]
XML = "<function=ping>\n</function>\n</tool_call>"
OSS, NEXT = "openai-gpt-oss-120b", "<|end|><|start|>assistant"
KIMI = "<|tool_call_begin|>functions.ping:7<|tool_call_argument_begin|>{}<|tool_call_end|>"
DSML = '<｜DSML｜invoke name="ping">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
SLIPS = {
    "a call in a thought": ("Qwen3.5-4B", f"Hm.\n\n<tool_call>\n{XML}", Folded("", "Hm.", PING)),
    "a call in an opened thought": (
        "Qwen-Qwen3-0.6B",
        '<think>\nHm.\n<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>',
        Folded("", "Hm.", PING),
    ),
    "a call in GLM's thought": (
        "GLM-4.7-Flash",
        "Hm.<tool_call>ping</tool_call>",
        Folded("", "Hm.", PING),
    ),
    "a call in Gemma's thought": (
        "google-gemma-4-31B-it",
        "<|channel>thought\nHm.<|tool_call>call:ping{}<tool_call|>",
        Folded("", "Hm.", PING),
    ),
    "a call in Kimi's thought": (
        "Kimi-K2-Thinking",
        f"<think>Hm.<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>",
        Folded("", "Hm.", PING),
    ),
    "an answer in Kimi's thought": (
        "Kimi-K3",
        "Hm.<|open|>response<|sep|>Hi<|close|>response<|sep|><|close|>message<|sep|>",
        Folded("Hi", "Hm."),
    ),
    "an answer in Cohere's thought": (
        "Cohere2MoE",
        "Hm.<|START_TEXT|>Hi<|END_TEXT|>",
        Folded("Hi", "Hm."),
    ),
    "no opener": ("Qwen3-Coder", f"Look.\n\n{XML}", Folded("Look.", "", PING)),
    "no opener for two": ("Qwen3-Coder", f"{XML}\n{XML}", Folded("", "", PING * 2)),
    "no section": ("Kimi-K2-Instruct", f"{KIMI}<|tool_calls_section_end|>", Folded("", "", PING)),
    "no DSML block": ("deepseek-ai-DeepSeek-V4", f"Hm.</think>{DSML}", Folded("", "Hm.", PING)),
    "no call at all": ("Qwen3-Coder", "<function=pong> <f", Folded("<function=pong> <f")),
    "the analysis channel": (
        OSS,
        "<|channel|>analysis to=functions.ping code<|message|>{}",
        Folded("", "", PING),
    ),
    "another content type": (
        OSS,
        " to=functions.ping<|channel|>analysis <|constrain|>jsonl<|message|>{}",
        Folded("", "", PING),
    ),
    "a stray channel, and two thoughts": (
        OSS,
        f"<|channel|>commentary<|channel|>analysis<|message|>A{NEXT}<|channel|>analysis<|message|>B"
        f"{NEXT}<|channel|>commentary to=assistant<|channel|>final<|message|>Hi",
        Folded("Hi", "AB"),
    ),
    "a space after each token": (
        "llm-jp-llm-jp-4.1-8b-thinking",
        "<|channel|> analysis<|message|> Hm<|end|><|start|> assistant to=functions.ping"
        "<|channel|> commentary <|constrain|> json<|message|> {}",
        Folded("", "Hm", PING),
    ),
    "a thought closed and never opened": ("MiniMax-M3", "</mm:think>Hi", Folded("Hi")),
    "commentary between calls": (
        "muse-spark",
        ' to=ping<|message|><atem:function_calls><atem:invoke name="ping"></atem:invoke>'
        "</atem:function_calls><|eom|><|start|>assistant to=commentary<|message|>Wait",
        Folded("Wait", "", PING),
    ),
    "no name before the call": (
        "thinkingmachines-Inkling",
        '<|content_invoke_tool_json|>{"name":"ping","args":{}}<|end_message|>',
        Folded("", "", PING),
    ),
    "a call that the template leaves to the client": (
        "ibm-granite-granite-3.3-2B-Instruct",
        '<|tool_call|>[{"name": "ping", "arguments": {}}]',
        Folded("", "", PING),
    ),
    "Granite's response tags": (
        "ibm-granite-granite-3.3-2B-Instruct",
        "<think>Hm</think><response>Hi</response>",
        Folded("Hi", "Hm"),
    ),
    "a Python call": (
        "LFM2-8B-A1B",
        "<|tool_call_start|>[ping(), ping()]<|tool_call_end|>Wait",
        Folded("Wait", "", PING * 2),
    ),
    "Apriel's words": (
        "unsloth-Apriel-1.5",
        "Here are my reasoning steps:\nHm\n[BEGIN FINAL RESPONSE]\nHi[END FINAL RESPONSE]",
        Folded("Hi", "Hm"),
    ),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_allowed_and_read(slip):
    template, text, expected = SLIPS[slip]
    assert parse_in_every_split(byte_model(template).turn(tools=TOOLS), text) == expected
    for markers in MARKER_KINDS:
        model = byte_model(template, markers)
        assert model.refused(model.turn(tools=TOOLS).grammar, text) is None, markers


@pytest.mark.parametrize("lead", ["Hm.<tool_call>\n", "Hm.", "Hm.</think>"])
def test_a_call_that_has_slipped_is_still_held_to_its_schema(lead):
    model = byte_model("Qwen3.5-4B")
    grammar = model.turn(tools=TOOLS).grammar
    assert not model.accepts(grammar, lead + XML.replace("ping", "ping_plan"))


def test_a_thought_that_only_mentions_a_call_goes_on():
    turn = byte_model("Qwen3.5-4B").turn(tools=TOOLS)
    folded = parse_in_every_split(turn, "Use <tool_call> or <function=x>.</think>Hi")
    assert folded == Folded("Hi", "Use <tool_call> or <function=x>.")


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize("template", ["Qwen-QwQ-32B", "Qwen3.5-4B", "GLM-4.7-Flash"])
def test_speaking_of_the_opener_in_a_thought_forces_no_call(template, markers):
    model = byte_model(template, markers)
    turn = model.turn(tools=TOOLS)
    thought = "Calls go in <tool_call> tags, `<tool_call>`, or <tool_call></tool_call>. Not now."
    text = f"{thought}</think>Hi"
    assert model.refused(turn.grammar, text) is None
    assert parse_in_every_split(turn, text) == Folded("Hi", thought)
    lacking = ending(model, (PLAN.name, {"days": 1}))
    assert not model.accepts(turn.grammar, f"{thought}{lacking}</think>Hi")


@pytest.mark.parametrize(
    ("template", "properties", "given"),
    [
        ("LFM2.5-8B-A1B", {"file name": {"type": "string"}}, {"file name": "a"}),
        ("LFM2.5-8B-A1B", {"size>=": {"type": "integer"}}, {"size>=": 1}),
        ("Qwen3-Coder", {"level": {"enum": ["1", 2]}}, {"level": "1"}),
        ("MiniMax-M3", {"level": {"enum": ["true", False]}}, {"level": "true"}),
    ],
)
def test_what_the_grammar_holds_a_call_to_is_read_back(template, properties, given):
    model, tools = byte_model(template), (Tool("f", "", {"properties": properties}),)
    turn, text = model.turn(tools=tools, thinking=False), ending(model, ("f", given), tools=tools)
    assert model.accepts(turn.grammar, text)
    assert decoded(parse_in_every_split(turn, text).calls) == [("f", given)]


def test_gemma_may_open_or_close_a_thought_after_its_answer():
    turn = byte_model("google-gemma-4-31B-it").turn(thinking=False)
    for stray in ("<|channel>thought\n<channel|>", "<channel|>"):
        assert parse_in_every_split(turn, f"Hi{stray}") == Folded("Hi")


def test_each_effort_has_its_tags_and_the_usual_one_closes_any():
    turn = byte_model("IFM-K2-Horizon").turn(reasoning_effort="low")
    for close in ("</ifm|think_faster>", "</ifm|think>"):
        assert parse_in_every_split(turn, f"Hm{close}Hi") == Folded("Hi", "Hm")


ANY = (Tool("f", "", {"type": "object"}),)
GIVEN = {"a b": "it's\né🦩\\d", "c": [True, None, {"d": 1.5}]}


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (
            "LFM2.5-8B-A1B",
            r"""<|tool_call_start|>[f(x={'a b': 'it\'s\n\xe9\U0001f9a9\d', "c": [True, null,"""
            """ {'d': 1.5}]})]<|tool_call_end|>""",
        ),
        (
            "google-gemma-4-31B-it",
            '<|tool_call>call:f{"x":{<|"|>a b<|"|>:<|"|>it\'s\né🦩\\d<|"|>,'
            " c: [true,None,{d:1.5}]}}<tool_call|>",
        ),
        (
            "chatml",
            f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'x': GIVEN}}, indent=2)}"
            "</tool_call>",
        ),
    ],
)
def test_values_in_a_notation_s_other_spellings(template, text):
    model = byte_model(template)
    turn = model.turn(tools=ANY, thinking=False)
    assert decoded(parse_in_every_split(turn, text).calls) == [("f", {"x": GIVEN})]
    assert model.refused(turn.grammar, text) is None
