"""tokenizer.json as GGUF metadata: byte-level BPE, SentencePiece-style BPE and WordPiece."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gguf import TokenType

from worker.models.convert.config import Config, read_config
from worker.models.convert.pretokenizers import byte_level_splitting, sentencepiece_spacing, steps
from worker.models.convert.writer import Metadata
from worker.models.errors import ModelError
from worker.models.source import Source

# llama.cpp ends a generation at these spellings by itself. Any other needs one of END_KEYS.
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
    """One spelling and one type for each row of the embedding table."""

    texts: list[str]
    types: list[int]

    def metadata(self, model: str) -> Metadata:
        if len(set(self.texts)) < len(self.texts):  # llama.cpp would abort.
            raise ValueError("two tokens have the same spelling")
        "".join(self.texts).encode()  # JSON can spell a lone surrogate; UTF-8 cannot.
        return {
            "tokenizer.ggml.model": model,
            "tokenizer.ggml.tokens": self.texts,
            "tokenizer.ggml.token_type": list(map(int, self.types)),
        }


def decoder_vocabulary(source: Source, config: Config, generation: Config) -> Metadata:
    settings = read_config(source, "tokenizer_config.json", optional=True)
    with _tokenizer(source) as tokenizer:
        model = tokenizer.section("model")
        model.require("type", "BPE")
        model.require("continuing_subword_prefix", "")
        model.require("end_of_word_suffix", "")
        for token in tokenizer.values.get("added_tokens") or ():
            for rule in ("lstrip", "rstrip", "single_word"):
                Config(f"{token['content']} in {tokenizer.origin}", token).require(rule, False)
        tokens = _read_tokens(tokenizer, config.count("vocab_size"))
        describe = _sentencepiece if model.get("byte_fallback", False) else _byte_level
        ends = _end_tokens(tokens, settings, generation, config)
        return describe(tokenizer, tokens) | ends | _framing(tokenizer, tokens, settings, config)


def wordpiece_vocabulary(source: Source, n_vocab: int, *, spare: int) -> Metadata:
    """BERT's vocabulary, followed by `spare` ids that no text tokenizes to."""
    with _tokenizer(source) as tokenizer:
        model, normalizer = tokenizer.section("model"), tokenizer.section("normalizer")
        model.require("type", "WordPiece")
        model.require("continuing_subword_prefix", "##")
        for stage, kind in [
            ("normalizer", "BertNormalizer"),
            ("pre_tokenizer", "BertPreTokenizer"),
        ]:
            if tokenizer.section(stage).get("type", "") != kind:
                raise tokenizer.refuse(stage, f"a {kind}")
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
        # llama.cpp marks the pieces that start a word, where WordPiece marks those that go on.
        texts = [
            text if kind != TokenType.NORMAL else text[2:] if re.match("##.", text) else f"▁{text}"
            for text, kind in zip(tokens.texts, tokens.types, strict=True)
        ]
        texts += map(_unused, range(n_vocab, n_vocab + spare))
        lowercase = normalizer.get("lowercase", True)
        return {
            **_Tokens(texts, tokens.types + [TokenType.UNUSED] * spare).metadata("bert"),
            **ids,
            "tokenizer.ggml.add_bos_token": True,
            "tokenizer.ggml.add_eos_token": True,
            "tokenizer.ggml.add_sep_token": False,  # The EOS token is the separator already.
            "tokenizer.ggml.normalizer.lowercase": lowercase,
            "tokenizer.ggml.normalizer.strip_accents": normalizer.get("strip_accents", lowercase),
        }


@contextmanager
def _tokenizer(source: Source) -> Iterator[Config]:
    tokenizer = read_config(source, "tokenizer.json")
    try:
        yield tokenizer
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{tokenizer.origin} is malformed: {error!r:.200}") from error


def _unused(token: int) -> str:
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
    rows = [entries.get(token) or (_unused(token), TokenType.UNUSED) for token in range(n_vocab)]
    return _Tokens([text for text, _ in rows], [kind for _, kind in rows])


def _merges(tokenizer: Config) -> list[list[str]]:
    merges = tokenizer.values["model"]["merges"]
    if not merges:
        raise ValueError("it has no merges")
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def _byte_level(tokenizer: Config, tokens: _Tokens) -> Metadata:
    merges = [f"{left} {right}" for left, right in _merges(tokenizer)]
    splitting = byte_level_splitting(tokenizer)
    return tokens.metadata("gpt2") | splitting | {"tokenizer.ggml.merges": merges}


def _sentencepiece(tokenizer: Config, tokens: _Tokens) -> Metadata:
    ids = {text: token for token, text in enumerate(tokens.texts)}
    unknown = ids[tokenizer.section("model").get("unk_token", "<unk>")]
    types = list(tokens.types)
    types[unknown] = TokenType.UNKNOWN
    for byte in range(256):
        types[ids[f"<0x{byte:02X}>"]] = TokenType.BYTE
    # llama.cpp joins the pair whose result scores highest, so an earlier merge scores more.
    scores: dict[str, float] = {}
    for left, right in _merges(tokenizer):
        scores.setdefault(left + right, -float(len(scores)))
    return {
        **_Tokens(tokens.texts, types).metadata("llama"),
        **sentencepiece_spacing(tokenizer),
        "tokenizer.ggml.scores": [scores.get(text, NEVER_MERGED) for text in tokens.texts],
        "tokenizer.ggml.unknown_token_id": unknown,
    }


def _ids_for(role: str, tokens: _Tokens, settings: Config, *configs: Config) -> list[int]:
    """The tokens that the checkpoint's files give a role, with the tokenizer's own choice first."""
    named = settings.values.get(f"{role}_token")
    text = named.get("content") if isinstance(named, dict) else named
    ids = [tokens.texts.index(text)] if text in tokens.texts else []
    for config in configs:
        value = config.values.get(f"{role}_token_id")
        listed = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(token) is int and 0 <= token < len(tokens.texts) for token in listed):
            raise config.refuse(f"{role}_token_id", f"token ids below {len(tokens.texts)}")
        ids += listed
    return list(dict.fromkeys(ids))


def _end_tokens(tokens: _Tokens, settings: Config, generation: Config, config: Config) -> Metadata:
    rules = generation if generation.values.get("eos_token_id") is not None else config
    ids = _ids_for("eos", tokens, settings, rules)
    if not ids:
        raise config.refuse("eos_token_id", "a token that ends a generation")
    ids[1:] = [token for token in ids[1:] if tokens.texts[token] not in KNOWN_ENDS]
    if len(ids) > len(END_KEYS):
        raise rules.refuse("eos_token_id", f"at most {len(END_KEYS)} end tokens")
    return dict(zip(END_KEYS, ids, strict=False))


def _framing(tokenizer: Config, tokens: _Tokens, settings: Config, config: Config) -> Metadata:
    """The BOS token, and whether encoding a text puts it before and the EOS token after."""
    before: list[int] = []
    after: list[int] = []
    for step in steps(tokenizer.values.get("post_processor")):
        if step["type"] not in ("TemplateProcessing", "ByteLevel"):
            raise tokenizer.refuse("post_processor", "a TemplateProcessing or none")
        side = before
        for item in step.get("single", ()):
            if "Sequence" in item:
                side = after
            else:
                side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    eos = _ids_for("eos", tokens, settings, config)[:1]
    if len(before) > 1 or after not in ([], eos):
        raise tokenizer.refuse("post_processor", "at most a BOS token before and an EOS after")
    # With no BOS token named, llama.cpp would take an arbitrary ordinary one.
    bos = before or _ids_for("bos", tokens, settings, config) or eos
    add_bos, add_eos = bool(before), bool(after)
    if settings.get("tokenizer_class", "").startswith("Llama"):  # These rebuild the template.
        add_bos = settings.get("add_bos_token", add_bos)
        add_eos = settings.get("add_eos_token", add_eos)
    return {
        **({"tokenizer.ggml.bos_token_id": bos[0]} if bos else {}),
        "tokenizer.ggml.add_bos_token": add_bos,
        "tokenizer.ggml.add_eos_token": add_eos,
    }
