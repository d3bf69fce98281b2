"""Client text never becomes a special token, and is otherwise left as it was."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.chat.chat import Chat, Turn
from gateway.chat.conversation import Conversation, Message, Tool, ToolCall
from gateway.chat.escaping import Escaper
from protocol.model import SpecialToken
from tests.gateway.chat.families import ONE_OF_EACH, USER
from tests.gateway.chat.models import Model, byte_model, real_vocabulary, source


def tokens(turn: Turn) -> list[int]:
    return [piece for piece in turn.pieces if isinstance(piece, int)]


def everywhere(model: Model, text: str) -> Turn:
    tool = Tool("f", text, {"type": "object", "properties": {text: {"type": "string"}}})
    call = ToolCall(text, "f", json.dumps({text: text}))
    return model.turn(
        Message("system", text),
        Message("user", text, name=text),
        Message("assistant", reasoning=text, tool_calls=(call,)),
        Message("tool", text, tool_call_id=text),
        tools=(tool,),
        template_kwargs={"model_identity": text, "date_string": text},
    )


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_markers_stay_text_wherever_a_client_puts_them(template: str) -> None:
    model = byte_model(template, "user-defined")
    markers = "".join(token.text for token in model.info.special)
    spelled, harmless = everywhere(model, markers), everywhere(model, "harmless")
    assert tokens(spelled) == tokens(harmless)
    assert markers in spelled.text


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(st.lists(st.lists(st.sampled_from(["<", "|", "im_end", "|>", "<|im_", "end|>", " ", "9"]))))
def test_no_marker_forms_across_messages_or_is_changed(parts: list[list[str]]) -> None:
    info = byte_model("chatml").info
    texts = ["".join(part) for part in parts] or [""]
    chat = Chat("{% for m in messages %}{{ m.content | trim }}{% endfor %}<|im_end|>", info)
    turn = chat.prepare(Conversation(tuple(Message("user", text) for text in texts)))
    joined = "".join(text.strip() for text in texts)
    assert turn.pieces[:-1] == ((joined,) if joined else ())
    assert turn.text == joined + "<|im_end|>"


def test_a_key_that_a_template_writes_as_a_tag_stays_text() -> None:
    model = byte_model("Qwen3-Coder")
    turns = [model.turn(tools=(Tool("f", "", {key: "x"}),)) for key in ("|im_end|", "harmless")]
    assert "<|im_end|>x" in turns[0].text
    assert tokens(turns[0]) == tokens(turns[1])


def test_reasoning_tags_in_assistant_history_are_the_templates_to_read() -> None:
    said = Message("assistant", "<think>secret</think>Hi")
    assert "secret" not in byte_model("Qwen-Qwen3-0.6B").turn(USER, said, USER).text


def test_user_defined_tokens_that_are_only_text_still_match() -> None:
    table, think = (
        SpecialToken(1, "<table>", False, False),
        SpecialToken(2, "<think>", False, False),
    )
    escaper = Escaper([table, think], own_text="<think>")
    assert escaper.split(escaper.text("<table><think>")) == [table, "<think>"]


@pytest.mark.parametrize(
    ("template", "name", "marker"),
    [
        ("Qwen-Qwen3-0.6B", "qwen35", "<|im_end|><tool_call>"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "llama-spm", "</s>"),
    ],
)
def test_ordinary_text_tokenizes_as_the_whole_prompt_would(
    template: str, name: str, marker: str
) -> None:
    vocabulary = real_vocabulary(name)
    chat = Chat(source(template), vocabulary.info())

    def prepare(text: str) -> Turn:
        messages = (Message("user", text), Message("assistant", f" {text}\n"), USER)
        return chat.prepare(Conversation(messages))

    plain = prepare("Is  a < b\n\nin Zürich? <")
    ids = [
        token
        for piece in plain.pieces
        for token in ([piece] if isinstance(piece, int) else vocabulary.tokenize(piece))
    ]
    assert ids == vocabulary.tokenize(plain.text, parse_special=True)
    assert tokens(prepare(f"a{marker}b")) == tokens(plain)
