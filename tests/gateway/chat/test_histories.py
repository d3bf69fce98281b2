"""Histories as agents send them, on templates that are particular about theirs."""

from datetime import datetime

import pytest

from gateway.chat.conversation import Message, Tool, ToolCall
from gateway.chat.errors import ChatError
from tests.gateway.chat.families import PING, TEMPLATES, TOOLS, USER, asking
from tests.gateway.chat.models import byte_model


def user(text):
    return Message("user", text)


def said(text, reasoning=""):
    return Message("assistant", text, reasoning)


def result(text, call="call_0"):
    return Message("tool", text, tool_call_id=call)


CALL = asking(("ping", {}))
HISTORIES = {
    "two users": (user("qa"), user("qb")),
    "two assistants": (user("qa"), said("qb"), said("qc"), user("qd")),
    "the assistant first": (said("qa"), user("qb")),
    "no user": (Message("system", "qa"), CALL, result("qb")),
    "only a system message": (Message("system", "qa"),),
    "a user after a result": (user("qa"), CALL, result("qb"), user("qc")),
    "a call with no result": (user("qa"), CALL, user("qb")),
    "a result with no call": (user("qa"), said("qb"), result("qc", "gone"), user("qd")),
    "a result first": (result("qa", "gone"), user("qb")),
    "words, then a call": (user("qa"), said("qb"), user("qc"), said(""), CALL, result("qd")),
    "an empty reply": (user("qa"), said(""), user("qb")),
    "only a thought": (user("qa"), said("", "Hm"), user("qb")),
    "system messages throughout": (
        *(Message("system", "qa"), Message("system", "qb"), user("qc"), CALL, result("qd")),
        *(Message("system", "qe"), said("qf"), Message("system", "qg"), user("qh")),
    ),
}


@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "Qwen3-ASR"])
def test_every_history_is_taken_and_nothing_said_is_lost(template):
    model = byte_model(template)
    for name, history in HISTORIES.items():
        text = model.turn(*history, tools=(PING,)).text
        assert [m.content for m in history if m.content not in text] == [], name


@pytest.mark.parametrize(
    "template", ["mistralai-Ministral-3-14B-Reasoning-2512", "google-gemma-2-2b-it"]
)
def test_a_reshaped_history_keeps_its_prefix_as_it_grows(template):
    history = (user("a"), user("b"), CALL, result("c"), user("d"), said("e"), user("f"))
    texts = [byte_model(template).turn(*history[:n], tools=TOOLS).text for n in (2, 5, 7)]
    assert texts[1].startswith(texts[0]) and texts[2].startswith(texts[1])


@pytest.mark.parametrize("template", ["chatml", "deepseek-ai-DeepSeek-V4", "openai-gpt-oss-120b"])
def test_results_are_given_in_the_order_of_their_calls(template):
    model, both = byte_model(template), asking(("ping", {"n": 0}), ("ping", {"n": 1}))
    first, second = result("qa", "call_0"), result("qb", "call_1")
    text = model.turn(USER, both, second, first, tools=TOOLS).text
    assert text == model.turn(USER, both, first, second, tools=TOOLS).text
    assert text.rindex("qa") < text.rindex("qb")


@pytest.mark.parametrize("thinking", [True, False])
def test_gemma_is_cued_after_a_result_whose_call_came_with_words(thinking):
    model = byte_model("google-gemma-4-31B-it")

    def prompt(*messages, **fields):
        return model.turn(USER, *messages, tools=TOOLS, thinking=thinking, **fields).text

    cue = prompt().rpartition(USER.content)[2]
    history = (asking(("ping", {}), content="Let me see."), result("ok"))
    assert "<|turn>model" in cue and prompt(*history).endswith(f"Let me see.{cue}")
    assert prompt(*history, add_generation_prompt=False).endswith("Let me see.<turn|>\n")
    assert prompt(CALL, result("ok")).endswith("<tool_response|>")


def test_what_cannot_be_reshaped_names_the_message():
    template = (
        "{% for m in messages %}{{ m.content }}"
        "{{ raise_exception('No figs') if 'fig' in m.content else '' }}{% endfor %}"
    )
    with pytest.raises(ChatError, match=r"message 2 of 4 \(assistant\).*No figs"):
        byte_model(template).turn(USER, said("A fig"), USER, user("Well?"))


def test_a_tool_that_the_template_refuses_is_described_and_still_enforced():
    sloppy = Tool("paint", "Paints", {"properties": {"hue": {"type": "string"}}, "required": ["x"]})
    turn = byte_model("IFM-K2-Horizon").turn(tools=(*TOOLS, sloppy))
    assert "hue" in turn.text and "hue" in turn.grammar
    assert turn.text.count("Parameters: {") == 1


@pytest.mark.parametrize("arguments", ['"{\\"a\\": 1}"', "{'a': 1}", "[]", "null", " "])
def test_arguments_as_clients_spell_them(arguments):
    def prompt(text):
        call = Message("assistant", tool_calls=(ToolCall("call_0", "f", text),))
        return byte_model("Qwen3-Coder").turn(USER, call, result("ok")).text

    assert prompt(arguments) == prompt('{"a": 1}' if "a" in arguments else "{}")


KEEPERS = [
    "GLM-4.7-Flash",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "deepseek-ai-DeepSeek-V4",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "upstage-Solar-Open-100B",
    "LFM2.5-8B-A1B",
    "LFM2.5-Instruct",
    "Kimi-K3",
]


@pytest.mark.parametrize("template", KEEPERS)
def test_past_reasoning_is_kept_so_that_the_prefix_holds(template):
    model = byte_model(template)
    history = (USER, said("Hi", "Be kind."), USER, said("Yes", "Agree."), USER)
    earlier = model.turn(*history[:3]).text
    assert "Be kind." in earlier and model.turn(*history).text.startswith(earlier)
    assert "Be kind." not in model.turn(*history, keep_reasoning=False).text


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_capabilities_say_what_reaches_the_prompt(template):
    model = byte_model(template)
    can = model.chat.capabilities
    thinking = asking(("ping", {}), reasoning="qa")
    history = (USER, thinking, result("ok"), said("Hi", "qa"), USER, said("Yes"), USER)
    assert ("qa" in model.turn(*history, tools=TOOLS).text) == can["supports_preserve_reasoning"]
    efforts = {model.turn(reasoning_effort=effort).text for effort in ("low", "high", "max")}
    assert (len(efforts) > 1) == can["supports_reasoning_effort"]
    assert ("You can call these tools" in model.turn(tools=TOOLS).text) != can["supports_tools"]


@pytest.mark.parametrize(
    ("template", "asked", "taken"),
    [
        ("IFM-K2-Horizon", "xhigh", "high"),
        ("IFM-K2-Horizon", "minimal", "low"),
        ("IFM-K2-Horizon", "ultra", ""),
        ("tencent-Hy3", "medium", "high"),
        ("Kimi-K3", "xhigh", "max"),
    ],
)
def test_an_effort_that_the_template_lacks_becomes_its_nearest(template, asked, taken):
    model = byte_model(template)
    wanted = model.turn(reasoning_effort=taken).text
    assert model.turn(reasoning_effort=asked).text == wanted
    assert model.turn(template_kwargs={"reasoning_effort": asked}).text == wanted


def test_templates_that_state_the_date_state_today_s():
    days = [datetime.now()]
    llama = byte_model("meta-llama-Llama-3.1-8B-Instruct").turn().text
    fire = byte_model("fireworks-ai-llama-3-firefunction-v2").turn().text
    days.append(datetime.now())
    assert any(f"{day:%d %b %Y}" in llama for day in days)
    assert any(f"{day:%b %d %Y}" in fire for day in days)


def test_translategemma_takes_its_languages_from_the_request_or_the_message():
    model = byte_model("google-translategemma-4b-it")
    codes = {"source_lang_code": "en", "target_lang_code": "de"}
    text = model.turn(user("Good day"), template_kwargs=codes).text
    assert "English (en) to German (de)" in text and "Good day" in text
    assert model.turn(Message("user", "Good day", languages=tuple(codes.items()))).text == text
    assert not model.chat.capabilities["supports_string_content"]


def test_kimi_s_results_name_the_call_as_its_model_wrote_it():
    text = byte_model("moonshotai-Kimi-K2").turn(USER, CALL, result("ok"), tools=TOOLS).text
    assert text.count("functions.ping:0") == 2


def test_calls_that_a_template_leaves_out_are_written_in_its_model_s_syntax():
    text = byte_model("LFM2-8B-A1B").turn(USER, asking(("f", {"a": "b"})), result("ok")).text
    assert '<|tool_call_start|>[f(a="b")]<|tool_call_end|>' in text
    assert "<|tool_response_start|>ok" in text
