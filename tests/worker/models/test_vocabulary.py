"""A converted vocabulary gives the token ids that the tokenizers library gives."""

import json
from pathlib import Path
from typing import Any

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.checkpoints import CHAT, EMBEDDER, RERANKER
from tests.worker.models.bare import load
from tests.worker.models.synthetic import BYTE_LEVEL, write_checkpoint, write_json
from worker.models.convert import pretokenizers
from worker.models.gguf_file import read_parts
from worker.models.resolve import resolve

TEXTS = [
    "",
    "Hello, world!",
    "I'm sure they'LL say it's O'Neill's, don't you?",
    "tabs\tand\n\n\nnewlines\r\n  trailing   ",
    "3.14159 + 1234567 = 1,234,570.14; 2024-02-29",
    "def fooBar(x):\n    return {'k': x[0] ** 2}  # HTTPServer //\n/usr/bin",
    "naïve café Übermaß ÉCOLE",
    "Привет, мир. Γειά σου. שלום. مرحبا",
    "日本語と中文，混ぜて。",
    "emoji 🦙 and 👩‍👩‍👧 “quoted” — dash…",
    "unbelievably antidisestablishmentarian",
]
SPACED = ["  two leading spaces", " one"]
Json = dict[str, Any]


def assert_same_ids(gguf: Path, tokenizer: Json, texts: list[str]) -> None:
    plain = tokenizer | {"padding": None, "truncation": None}
    theirs = Tokenizer.from_str(json.dumps(plain))
    with load(gguf) as model:
        ours = {text: model.tokenize(text) for text in texts}
    assert ours == {text: list(theirs.encode(text).ids) for text in texts}


def published(repo: str) -> Json:
    return dict(json.loads(Path(hf_hub_download(repo, "tokenizer.json")).read_text()))


def converted(folder: Path, tokenizer: Json) -> Path:
    write_checkpoint(folder, vocab_size=len(tokenizer["model"]["vocab"]), eos_token_id=2)
    write_json(folder / "tokenizer.json", tokenizer)
    return resolve(path=str(folder))


@pytest.fixture(scope="module")
def small_bpe() -> Json:
    """SmolLM2's tokenizer, cut to its first merges."""
    tokenizer = published(CHAT)
    model = tokenizer["model"]
    model["vocab"] = {text: token for text, token in model["vocab"].items() if token < 4000}
    model["merges"] = [
        merge
        for merge in model["merges"]
        if {*merge.split(), merge.replace(" ", "")} <= model["vocab"].keys()
    ]
    return tokenizer


@pytest.mark.parametrize("repo", [CHAT, EMBEDDER, RERANKER])
def test_published_vocabularies(repo: str) -> None:
    marked = ["<|im_start|>user\nHi<|im_end|> there", "a [SEP] b [MASK] [unused 30600]"]
    assert_same_ids(resolve(repo=repo), published(repo), TEXTS + SPACED + marked)


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize(("rule", "name"), pretokenizers.NAMES.items(), ids=lambda v: str(v)[:9])
def test_each_byte_level_pre_tokenizer(
    tmp_path: Path, small_bpe: Json, rule: tuple[tuple[str, ...], bool], name: str
) -> None:
    patterns, ignore_merges = rule
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    steps = [*splits, BYTE_LEVEL | {"use_regex": False}]
    tokenizer = small_bpe | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": small_bpe["model"] | {"ignore_merges": ignore_merges},
    }
    gguf = converted(tmp_path / "model", tokenizer)
    assert read_parts(gguf)[0].metadata["tokenizer.ggml.pre"] == name
    assert_same_ids(gguf, tokenizer, TEXTS + SPACED)


def sentencepiece(words: list[str]) -> Json:
    """A tokenizer shaped like Llama 2's, less its spacing rules."""
    control = ["<unk>", "<s>", "</s>"]
    pieces = [word.replace("Ġ", "▁") for word in words if word.replace("Ġ", "").isascii()]
    texts = control + [f"<0x{byte:02X}>" for byte in range(256)] + pieces
    vocab = {text: token for token, text in enumerate(texts)}
    halves = ([piece[:cut], piece[cut:]] for piece in pieces for cut in range(1, len(piece)))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    framed = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocab[t], "content": t, "special": True} | flags for t in control],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": framed,
            "pair": [*framed, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": vocab,
            "merges": [pair for pair in halves if set(pair) <= vocab.keys()],
        },
    }


@pytest.mark.usefixtures("cache")
def test_llama_2_style_vocabulary(tmp_path: Path, small_bpe: Json) -> None:
    escape = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, escape]
    tokenizer = sentencepiece(list(small_bpe["model"]["vocab"]))
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": steps}
    texts = [*TEXTS, *SPACED, "one</s><s>two"]
    assert_same_ids(converted(tmp_path / "model", tokenizer), tokenizer, texts)


@pytest.mark.usefixtures("cache")
def test_mistral_style_vocabulary_warns_of_where_it_differs(
    tmp_path: Path, small_bpe: Json, caplog: pytest.LogCaptureFixture
) -> None:
    tokenizer = sentencepiece(list(small_bpe["model"]["vocab"]))
    spacing = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    tokenizer["pre_tokenizer"] = spacing
    assert_same_ids(converted(tmp_path / "model", tokenizer), tokenizer, TEXTS)
    assert "after every control token" in caplog.text
