"""Converts tokenizer.json to GGUF metadata: byte-level BPE, SentencePiece BPE or WordPiece."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gguf import TokenType

from worker.models.convert.config import Config, read_config
from worker.models.convert.pretokenizers import (
    byte_level_splitting,
    flatten_steps,
    sentencepiece_spacing,
)
from worker.models.convert.writer import Metadata
from worker.models.errors import ModelError
from worker.models.source import Source

# llama.cpp ends a generation at these tokens by itself. Any other needs one of END_KEYS.
KNOWN_ENDS = frozenset(
    [
        "</s>",
        "<|end|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|im_end|>",
    ]
)
END_KEYS = tuple(f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom"))
NEVER_MERGED = -1e9


@dataclass(frozen=True)
class _Tokens:
    """The text and the type of the token at each row of the embedding table."""

    texts: list[str]
    types: list[int]

    def metadata(self, model: str) -> Metadata:
        if len(set(self.texts)) < len(self.texts):  # llama.cpp would abort.
            raise ValueError("two tokens have the same spelling")
        "".join(self.texts).encode()  # This raises on a lone surrogate, which JSON allows.
        return {
            "tokenizer.ggml.model": model,
            "tokenizer.ggml.tokens": self.texts,
            "tokenizer.ggml.token_type": list(map(int, self.types)),
        }


def decoder_vocabulary(source: Source, config: Config, generation: Config) -> Metadata:
    """Convert the BPE vocabulary of a model that generates, with its BOS and end tokens."""
    settings = read_config(source, "tokenizer_config.json", optional=True)
    with _open_tokenizer(source) as tokenizer:
        model = tokenizer.section("model")
        model.require("type", "BPE")
        model.require("continuing_subword_prefix", "")
        model.require("end_of_word_suffix", "")
        for token in tokenizer.values.get("added_tokens") or ():
            for rule in ("lstrip", "rstrip", "single_word"):
                Config(f"{token['content']} in {tokenizer.origin}", token).require(rule, False)
        tokens = _read_tokens(tokenizer, config.positive_int("vocab_size"))
        is_sentencepiece = model.get("byte_fallback", False)
        ends = _describe_end_tokens(tokens, settings, generation, config)
        if is_sentencepiece:
            metadata = _describe_sentencepiece(tokenizer, tokens)
        else:
            metadata = _describe_byte_level(tokenizer, tokens)
        return metadata | ends | _describe_bos_and_eos(tokenizer, tokens, settings, config)


def wordpiece_vocabulary(source: Source, n_vocab: int, *, n_spare: int) -> Metadata:
    """Convert BERT's vocabulary, followed by `n_spare` ids that no text tokenizes to."""
    with _open_tokenizer(source) as tokenizer:
        model, normalizer = tokenizer.section("model"), tokenizer.section("normalizer")
        model.require("type", "WordPiece")
        model.require("continuing_subword_prefix", "##")
        for stage, kind in [
            ("normalizer", "BertNormalizer"),
            ("pre_tokenizer", "BertPreTokenizer"),
        ]:
            if tokenizer.section(stage).get("type", "") != kind:
                raise tokenizer.error(stage, f"a {kind}")
        normalizer.require("clean_text", True)
        normalizer.require("handle_chinese_chars", True)
        tokens = _read_tokens(tokenizer, n_vocab)
        ids = {
            f"tokenizer.ggml.{role}_token_id": tokens.texts.index(text)
            for role, text in [
                ("bos", "[CLS]"),
                ("eos", "[SEP]"),
                ("seperator", "[SEP]"),  # GGUF's spelling.
                ("unknown", model.get("unk_token", "[UNK]")),
            ]
        }
        texts = [
            _mark_word_start(text) if kind == TokenType.NORMAL else text
            for text, kind in zip(tokens.texts, tokens.types, strict=True)
        ]
        texts += map(_unused_text, range(n_vocab, n_vocab + n_spare))
        lowercase = normalizer.get("lowercase", True)
        return {
            **_Tokens(texts, tokens.types + [TokenType.UNUSED] * n_spare).metadata("bert"),
            **ids,
            "tokenizer.ggml.add_bos_token": True,
            "tokenizer.ggml.add_eos_token": True,
            "tokenizer.ggml.add_sep_token": False,  # The EOS token is the separator already.
            "tokenizer.ggml.normalizer.lowercase": lowercase,
            "tokenizer.ggml.normalizer.strip_accents": normalizer.get("strip_accents", lowercase),
        }


def _mark_word_start(piece: str) -> str:
    """Mark a piece that starts a word, as llama.cpp does. WordPiece marks those that go on."""
    return piece[2:] if re.match("##.", piece) else f"▁{piece}"


@contextmanager
def _open_tokenizer(source: Source) -> Iterator[Config]:
    """Yield tokenizer.json, and turn an error in using it into a ModelError."""
    tokenizer = read_config(source, "tokenizer.json")
    try:
        yield tokenizer
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{tokenizer.origin} is malformed: {error!r:.200}") from error


def _unused_text(token: int) -> str:
    return f"[unused {token}]"  # No word holds a space, so no text can match this.


def _read_tokens(tokenizer: Config, n_vocab: int) -> _Tokens:
    vocab = tokenizer.values["model"]["vocab"]
    entries = {token: (text, TokenType.NORMAL) for text, token in vocab.items()}
    for added in tokenizer.values.get("added_tokens") or ():
        kind = TokenType.CONTROL if added.get("special") else TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    if max(entries) >= n_vocab:
        raise ModelError(
            f"{tokenizer.origin} has token id {max(entries)}, "
            f"but config.json has a vocab_size of only {n_vocab}"
        )
    rows = [
        entries.get(token) or (_unused_text(token), TokenType.UNUSED) for token in range(n_vocab)
    ]
    return _Tokens([text for text, _ in rows], [kind for _, kind in rows])


def _read_merges(tokenizer: Config) -> list[list[str]]:
    merges = tokenizer.values["model"]["merges"]
    if not merges:
        raise ValueError("it has no merges")
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def _describe_byte_level(tokenizer: Config, tokens: _Tokens) -> Metadata:
    merges = [f"{left} {right}" for left, right in _read_merges(tokenizer)]
    splitting = byte_level_splitting(tokenizer)
    return tokens.metadata("gpt2") | splitting | {"tokenizer.ggml.merges": merges}


def _describe_sentencepiece(tokenizer: Config, tokens: _Tokens) -> Metadata:
    ids = {text: token for token, text in enumerate(tokens.texts)}
    unknown = ids[tokenizer.section("model").get("unk_token", "<unk>")]
    types = list(tokens.types)
    types[unknown] = TokenType.UNKNOWN
    for byte in range(256):
        types[ids[f"<0x{byte:02X}>"]] = TokenType.BYTE
    # llama.cpp joins the pair whose result scores highest, so an earlier merge scores more.
    scores: dict[str, float] = {}
    for left, right in _read_merges(tokenizer):
        scores.setdefault(left + right, -float(len(scores)))
    return {
        **_Tokens(tokens.texts, types).metadata("llama"),
        **sentencepiece_spacing(tokenizer),
        "tokenizer.ggml.scores": [scores.get(text, NEVER_MERGED) for text in tokens.texts],
        "tokenizer.ggml.unknown_token_id": unknown,
    }


def _find_ids(role: str, tokens: _Tokens, settings: Config, *configs: Config) -> list[int]:
    """Return the ids that the files give a role, `bos` or `eos`, the tokenizer's choice first."""
    named = settings.values.get(f"{role}_token")
    text = named.get("content") if isinstance(named, dict) else named
    ids = [tokens.texts.index(text)] if text in tokens.texts else []
    for config in configs:
        value = config.values.get(f"{role}_token_id")
        if value is None:
            continue
        listed = value if isinstance(value, list) else [value]
        if not all(type(token) is int and 0 <= token < len(tokens.texts) for token in listed):
            raise config.error(f"{role}_token_id", f"token ids below {len(tokens.texts)}")
        ids += listed
    return list(dict.fromkeys(ids))


def _describe_end_tokens(
    tokens: _Tokens, settings: Config, generation: Config, config: Config
) -> Metadata:
    rules = generation if generation.values.get("eos_token_id") is not None else config
    ids = _find_ids("eos", tokens, settings, rules)
    if not ids:
        raise config.error("eos_token_id", "a token that ends a generation")
    ids[1:] = [token for token in ids[1:] if tokens.texts[token] not in KNOWN_ENDS]
    if len(ids) > len(END_KEYS):
        raise rules.error("eos_token_id", f"at most {len(END_KEYS)} end tokens")
    return dict(zip(END_KEYS, ids, strict=False))


def _describe_bos_and_eos(
    tokenizer: Config, tokens: _Tokens, settings: Config, config: Config
) -> Metadata:
    """Return the BOS token, and whether a text gets it in front and the EOS token behind."""
    before: list[int] = []
    after: list[int] = []
    for step in flatten_steps(tokenizer.values.get("post_processor")):
        if step["type"] not in ("TemplateProcessing", "ByteLevel"):
            raise tokenizer.error("post_processor", "a TemplateProcessing or none")
        side = before
        for item in step.get("single", ()):
            if "Sequence" in item:
                side = after
            else:
                side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    eos = _find_ids("eos", tokens, settings, config)[:1]
    if len(before) > 1 or after not in ([], eos):
        raise tokenizer.error("post_processor", "at most a BOS token before and an EOS after")
    # With no BOS token named, llama.cpp would take an arbitrary ordinary one.
    bos = before or _find_ids("bos", tokens, settings, config) or eos
    add_bos, add_eos = bool(before), bool(after)
    if settings.get("tokenizer_class", "").startswith(
        "Llama"
    ):  # These classes rebuild the template.
        add_bos = settings.get("add_bos_token", add_bos)
        add_eos = settings.get("add_eos_token", add_eos)
    metadata: Metadata = {"tokenizer.ggml.bos_token_id": bos[0]} if bos else {}
    metadata["tokenizer.ggml.add_bos_token"] = add_bos
    metadata["tokenizer.ggml.add_eos_token"] = add_eos
    return metadata
