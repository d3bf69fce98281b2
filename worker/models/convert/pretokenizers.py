"""Matches the pre-tokenizer in a tokenizer.json to one of those that llama.cpp has built in.

A GGUF file names its pre-tokenizer and cannot describe one. A near match would load, and then
quietly tokenize some texts differently, so only exact matches are accepted.
"""

import logging
from typing import Any

from worker.models.convert.config import Config
from worker.models.convert.writer import Metadata
from worker.models.errors import UnknownPretokenizerError

Step = dict[str, Any]

log = logging.getLogger(__name__)

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")

DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", DIGIT + "{1,3}", _SIGNS + r"[\r\n]*", _SPACES])
QWEN2 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", DIGIT, _SIGNS + r"[\r\n]*", _SPACES])
TEKKEN = "|".join([*_CASED_WORDS, DIGIT, _SIGNS + r"[\r\n/]*", _SPACES])

# llama.cpp's name for each pre-tokenizer. The key has the patterns that split the text in turn,
# and whether a word that is in the vocabulary skips merging.
NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    ((GPT2,), False): "gpt-2",
    ((DIGIT, GPT2), False): "smollm",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "smaug-bpe",
    ((QWEN2,), False): "qwen2",
    ((TEKKEN,), True): "tekken",
}

_PREPEND_SPACE = {"type": "Prepend", "prepend": "▁"}
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def flatten_steps(stage: Step | None) -> list[Step]:
    """List the steps of a normalizer, pre-tokenizer or post-processor, out of nested sequences."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors")
    return [step for item in inner or () for step in flatten_steps(item)]


def byte_level_splitting(tokenizer: Config) -> Metadata:
    """Return the metadata that names the pre-tokenizer of a byte-level BPE."""
    if flatten_steps(tokenizer.values.get("normalizer")):
        raise tokenizer.error("normalizer", "none, as llama.cpp does not normalize for BPE")
    splitters = flatten_steps(tokenizer.values.get("pre_tokenizer"))
    patterns = tuple(filter(None, map(_pattern, splitters)))
    name = NAMES.get((patterns, tokenizer.section("model").get("ignore_merges", False)))
    if name is None or splitters[-1]["type"] != "ByteLevel":
        raise UnknownPretokenizerError(f"{tokenizer.origin} has an unknown pre_tokenizer")
    return {"tokenizer.ggml.pre": name, "tokenizer.ggml.clean_spaces": False}


def _pattern(step: Step) -> str | None:
    """Return the pattern that a step splits by, or None if it does not split."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return GPT2 if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return DIGIT
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Isolated"}:
            return regex
        case _:
            return "unknown"


def sentencepiece_spacing(tokenizer: Config) -> Metadata:
    """Return the metadata that says whether a space is put before the text."""
    normalizers = flatten_steps(tokenizer.values.get("normalizer"))
    match flatten_steps(tokenizer.values.get("pre_tokenizer")):
        case [] if normalizers in ([_PREPEND_SPACE, _ESCAPE_SPACES], [_ESCAPE_SPACES]):
            prefixed = _PREPEND_SPACE in normalizers
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step] if not normalizers:
            prefixed = step.get("prepend_scheme") != "never"
            if prefixed:
                log.warning(
                    "%s: llama.cpp, like SentencePiece, adds a space before all text and after "
                    "every control token, which transformers does not always do for this model",
                    tokenizer.origin,
                )
        case _:
            raise tokenizer.error("pre_tokenizer", "the spacing rules of Llama 2 or Mistral")
    return {"tokenizer.ggml.add_space_prefix": prefixed}
