"""A chat's way to tokens, on a BPE vocabulary and on SentencePiece ones."""

import pytest

from gateway.chat.chat import Chat
from gateway.chat.conversation import Conversation, Message, Tool, ToolCall
from protocol.tasks import SpecialTokenMode
from protocol.tokens import pack
from scripts.native import llama_cpp_tree
from tests.vocabularies import vocabulary_of
from worker.tokenizer.prompts import PromptTokenizer

TEMPLATES = {
    "qwen35": "chatml",
    "llama-spm": "{% for m in messages %}<s>[{{ m.role }}] {{ m.content }} </s>{% endfor %}",
    "phi-3": "{% for m in messages %}<|user|>\n{{ m.content }}<|end|>\n{% endfor %}<|assistant|>\n",
}


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request):
    vocabulary = vocabulary_of(llama_cpp_tree() / "models" / f"ggml-vocab-{request.param}.gguf")
    chat, tokenizer = Chat(TEMPLATES[request.param], vocabulary.info()), PromptTokenizer(vocabulary)

    def tokens_of(*messages, **fields):
        turn = chat.prepare(Conversation(messages, **fields))
        pieces = [piece if isinstance(piece, str) else pack([piece]) for piece in turn.pieces]
        return turn.text, tokenizer.tokenize(pieces, False, SpecialTokenMode.ALL_AS_TEXT)

    return vocabulary, tokens_of


@pytest.mark.parametrize("text", ["Hello, world.", "  two  spaces\n\n", "a < b and [c] 🦩", "x<"])
def test_ordinary_text_tokenizes_as_the_whole_prompt_would(model, text):
    vocabulary, tokens_of = model
    prompt, tokens = tokens_of(Message("system", "Be brief."), Message("user", text))
    assert tokens == vocabulary.tokenize(prompt, parse_special=True)


def test_special_spellings_stay_text_in_messages_tool_results_and_tools(model):
    vocabulary, tokens_of = model
    special = {token.id: token.text for token in vocabulary.info().special}
    soup = "".join(list(special.values())[:40])

    def chat_with(text):
        asked = Message("assistant", tool_calls=(ToolCall("1", "lamp", "{}"),))
        messages = Message("user", text), asked, Message("tool", text, tool_call_id="1")
        return tokens_of(*messages, tools=(Tool("lamp", text),))[1]

    plain, loaded = chat_with("plain"), chat_with(soup)
    assert [t for t in loaded if t in special] == [t for t in plain if t in special]
    assert b"".join(map(vocabulary.piece, loaded)).count(soup.encode()) == 3
