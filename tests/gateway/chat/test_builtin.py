"""The built-in templates, with llama.cpp's own as the oracle."""

import ctypes
from dataclasses import replace

import pytest

from gateway.chat.chat import Chat
from gateway.chat.conversation import Conversation, Message
from gateway.config.builtin_templates import LAYOUTS
from protocol.model import SpecialToken
from tests.gateway.chat.families import TOOLS, USER, asking
from tests.gateway.chat.models import byte_model
from worker.engine.library import llama_cpp

SYSTEM, ASKED = Message("system", "Be {brief}."), Message("user", "Grüß {{ dich }}\n")
ANSWER, AGAIN = Message("assistant", " Hello \n"), Message("user", '\t"More"\\ ')


def of_llama_cpp(name, messages, *, reply):
    chat = (llama_cpp.llama_chat_message * len(messages))(
        *[(message.role.encode(), message.content.encode()) for message in messages]
    )
    text = ctypes.create_string_buffer(4096)
    size = llama_cpp.llama_chat_apply_template(name.encode(), chat, len(chat), reply, text, 4096)
    return text.raw[:size].decode()


def test_the_names_are_those_of_llama_cpp():
    names = (ctypes.c_char_p * 256)()
    count = llama_cpp.llama_chat_builtin_templates(names, len(names))
    assert list(LAYOUTS) == [name.decode() for name in names[:count]]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_prompt_is_that_of_llama_cpp(name):
    chat = Chat(name, byte_model("chatml").info)
    histories = [(ASKED,), (ASKED, ANSWER), (ASKED, ANSWER, AGAIN)]
    if name != "yandex":
        histories += [(SYSTEM, *history) for history in histories]
    for messages in histories:
        reply = messages[-1].role == "user"
        conversation = Conversation(messages, add_generation_prompt=reply, prefill=False)
        assert chat.prepare(conversation).text == of_llama_cpp(name, messages, reply=reply)


@pytest.mark.parametrize("name", LAYOUTS)
def test_nothing_is_dropped(name):
    result = Message("tool", "pong", tool_call_id="call_0")
    messages = (SYSTEM, USER, asking(("ping", {})), result, Message("system", "Later"), AGAIN)
    text = Chat(name, byte_model("chatml").info).prepare(Conversation(messages, TOOLS)).text
    assert all(message.content.strip() in text for message in messages)


def test_a_marker_in_a_message_stays_text():
    info = byte_model("chatml").info
    end = SpecialToken(info.size, "<|eot_id|>", control=True, ends_generation=True)
    chat = Chat("llama3", replace(info, special=(end,)))
    before, *rest = chat.prepare(Conversation((Message("user", "a<|eot_id|>b"),))).pieces
    assert before.endswith("\n\na<|eot_id|>b")
    assert rest == [end.id, "<|start_header_id|>assistant<|end_header_id|>\n\n"]
