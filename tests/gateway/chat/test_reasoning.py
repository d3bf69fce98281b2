"""Thoughts: how they come back, how they are limited, and what is enforced after them."""

import pytest

from gateway.chat.conversation import Message, ReasoningFormat
from tests.gateway.chat.families import TOOLS, USER, decoded, ending
from tests.gateway.chat.models import (
    MARKER_KINDS,
    Folded,
    Markers,
    byte_model,
    parse_in_every_split,
)

QWEN, QWQ, OSS = "Qwen-Qwen3-0.6B", "Qwen-QwQ-32B", "openai-gpt-oss-120b"
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
# What a model writes before its thought, after it, and before an answer.
THINKERS = {
    QWEN: ("<think>\n", "\n</think>\n\n", ""),
    "Qwen3.5-4B": ("", "\n</think>\n\n", ""),
    "GLM-4.7-Flash": ("", "</think>", ""),
    "deepseek-ai-DeepSeek-V3.2": ("", "</think>", ""),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[THINK]", "[/THINK]", ""),
    "google-gemma-4-31B-it": ("<|channel>thought\n", "\n<channel|>", ""),
    OSS: (ANALYSIS, NEXT, FINAL),
}


@pytest.mark.parametrize("template", THINKERS)
def test_a_thought_comes_back_apart_from_the_answer(template: str) -> None:
    before, after, lead = THINKERS[template]
    turn = byte_model(template).turn(thinking=True)
    folded = parse_in_every_split(turn, f"{before}Is 1 < 2?\n\nYes.{after}{lead}It is. ")
    assert (folded, turn.grammar) == (Folded("It is. ", "Is 1 < 2?\n\nYes."), "")


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize("template", THINKERS)
def test_a_schema_or_a_forced_tool_applies_after_the_thought(
    template: str, markers: Markers
) -> None:
    model = byte_model(template, markers)
    before, after, lead = THINKERS[template]
    thought = f"{before}Not {{json}} </ at all.{after}"
    grammar = model.turn(thinking=True, schema=SWITCH).grammar
    assert model.accepts(grammar, thought + lead + '{"on": true}')
    assert not model.accepts(grammar, thought + lead + "Yes")
    assert not model.accepts(grammar, thought)

    turn = model.turn(thinking=True, tools=TOOLS, tool_choice="required")
    text = thought + ending(model, ("ping", {}))
    assert model.accepts(turn.grammar, text)
    assert not model.accepts(turn.grammar, thought + lead + "Yes")
    folded = parse_in_every_split(turn, text)
    assert (folded.text, decoded(folded.calls)) == ("", [("ping", {})])


@pytest.mark.parametrize("markers", MARKER_KINDS)
@pytest.mark.parametrize("template", THINKERS)
def test_the_budget_ends_a_thought_and_leaves_the_answer_free(
    template: str, markers: Markers
) -> None:
    model = byte_model(template, markers)
    before, after, lead = THINKERS[template]
    grammar = model.turn(thinking=True, reasoning_budget=10).grammar
    assert model.accepts(grammar, f"{before}{'a' * 7}{after}{lead}{'b' * 100}")
    assert not model.accepts(grammar, f"{before}{'a' * 41}{after}{lead}b")


def test_the_budget_is_exact_where_the_closing_tag_is_a_token() -> None:
    model = byte_model("GLM-4.7-Flash")
    grammar = model.turn(reasoning_budget=10).grammar
    assert model.accepts(grammar, "a" * 10 + "</think>b")
    assert not model.accepts(grammar, "a" * 11 + "</think>b")


def test_thinking_is_turned_off_even_where_the_template_has_no_switch() -> None:
    assert byte_model(QWEN).turn(thinking=False).text.endswith("<think>\n\n</think>\n\n")
    always = byte_model("deepseek-ai-DeepSeek-R1-Distill-Llama-8B")
    assert always.turn().text.endswith("<think>\n")
    assert always.turn(reasoning_budget=0).text.endswith("<think>\n</think>\n\n")
    model = byte_model(OSS)
    grammar = model.turn(thinking=False).grammar
    assert model.accepts(grammar, f"{ANALYSIS}{NEXT}{FINAL}Hi")
    assert not model.accepts(grammar, f"{ANALYSIS}Hm{NEXT}{FINAL}Hi")


@pytest.mark.parametrize(("typed", "meant"), [("false", False), (0, False), ("True", True)])
def test_enable_thinking_as_a_form_sends_it(typed, meant) -> None:
    turn = byte_model(QWEN).turn(template_kwargs={"enable_thinking": typed})
    assert turn.text == byte_model(QWEN).turn(thinking=meant).text


def test_template_kwargs_and_effort_reach_the_template() -> None:
    turn = byte_model(QWEN).turn(thinking=False, template_kwargs={"enable_thinking": True})
    assert turn.text.endswith("assistant\n")
    assert "Reasoning: high" in byte_model(OSS).turn(reasoning_effort="high").text


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("deepseek", Folded("Hi", "Hm")),
        ("none", Folded("<think>\nHm\n</think>\n\nHi")),
        ("deepseek-legacy", Folded("<think>\nHm\n</think>\n\nHi", "Hm")),
    ],
)
def test_reasoning_formats(format: ReasoningFormat, expected: Folded) -> None:
    turn = byte_model(QWEN).turn(reasoning_format=format)
    assert parse_in_every_split(turn, "<think>\nHm\n</think>\n\nHi") == expected


def test_only_a_leading_tag_opens_a_thought_and_an_unclosed_one_is_kept() -> None:
    turn = byte_model(QWEN).turn()
    assert parse_in_every_split(turn, " A <think>b</think>") == Folded(" A <think>b</think>")
    assert parse_in_every_split(turn, "<think>so </thi") == Folded("", "so </thi")


def test_control_tokens_are_kept_only_while_the_parser_needs_them() -> None:
    model = byte_model(QWEN)

    def kept(**fields: object) -> set[bytes]:
        return {model.pieces[token] for token in model.turn(**fields).keep_tokens}

    assert kept() == {b"<think>", b"</think>"}
    assert kept(thinking=False) == set()
    assert kept(thinking=False, tools=TOOLS) == {b"<tool_call>", b"</tool_call>"}


def test_harmony_has_a_preamble_and_either_order_of_header() -> None:
    model = byte_model(OSS)
    turn = model.turn(tools=TOOLS)
    call = "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}"
    text = f"{ANALYSIS}Hm{NEXT}<|channel|>commentary<|message|>One moment.{NEXT}{call}"
    assert model.accepts(turn.grammar, text)
    assert parse_in_every_split(turn, text) == Folded("One moment.", "Hm", [("ping", "{}")])


@pytest.mark.parametrize(
    ("template", "begun", "prompt_ends", "output", "expected"),
    [
        ("chatml", Message("assistant", "It is "), "assistant\nIt is ", " 5", Folded(" 5")),
        (QWEN, Message("assistant", "It"), "assistant\nIt", " <think>", Folded(" <think>")),
        (QWEN, Message("assistant", "", "So"), "<think>\nSo", " 5</think>A", Folded("A", " 5")),
        (QWEN, Message("assistant", "<think>So"), "<think>\nSo", "!</think>A", Folded("A", "!")),
        (QWEN, Message("assistant", "It", "So"), "<think>\nSo</think>\n\nIt", " is", Folded(" is")),
        ("Qwen3.5-4B", Message("assistant", "It"), "<think>\n</think>\n\nIt", "s", Folded("s")),
        ("Qwen3.5-4B", Message("assistant"), "<think>\n", "So</think>A", Folded("A", "So")),
        (OSS, Message("assistant", "It"), f"assistant{FINAL}It", " is", Folded(" is")),
        (
            OSS,
            Message("assistant", "", "So"),
            f"{ANALYSIS}So",
            f"!{NEXT}{FINAL}A",
            Folded("A", "!"),
        ),
    ],
)
def test_a_last_assistant_message_is_continued(
    template: str, begun: Message, prompt_ends: str, output: str, expected: Folded
) -> None:
    turn = byte_model(template).turn(USER, begun)
    assert turn.text.endswith(prompt_ends)
    assert parse_in_every_split(turn, output) == expected


def test_without_prefill_a_last_assistant_message_is_history() -> None:
    turn = byte_model("chatml").turn(USER, Message("assistant", "It"), prefill=False)
    assert turn.text.endswith("It<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(("markers", "spent"), [("control", 10), ("text", 40)])
def test_the_budget_s_message_ends_only_a_thought_that_has_spent_it(markers, spent) -> None:
    model = byte_model("GLM-4.7-Flash", markers)
    grammar = model.turn(reasoning_budget=10, reasoning_budget_message=" Enough.").grammar
    assert model.accepts(grammar, "aaa</think>b")
    assert model.accepts(grammar, "a" * spent + " Enough.</think>b")
    assert not model.accepts(grammar, "a" * spent + "</think>b")
