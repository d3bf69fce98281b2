"""Turns constraints other than JSON schemas into llguidance expressions, or raises ValueError."""

import re
from collections.abc import Sequence
from typing import Any

from llguidance import StructTag, regex_to_lark
from llguidance.gbnf_to_lark import GrammarParser, resolve

from gateway.chat.answer import enforceable_schema
from gateway.chat.conversation import Expression
from gateway.chat.relaxing.patterns import NotRegular, translate_pattern
from gateway.http import limits

MAX_GRAMMAR = 2**16  # characters

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)


def from_regex(pattern: str) -> Expression:
    _check_length(pattern)
    try:
        regex = regex_to_lark(translate_pattern(pattern), "dw")
    except NotRegular as error:
        raise ValueError(f"{error}, which no grammar can check") from None
    return Expression(f"/{regex}/", f"text that matches this regular expression:\n{pattern}")


def from_choices(choices: Sequence[str]) -> Expression:
    """Return an expression for one of the texts. It is one lexeme, however many they are."""
    if not choices:
        raise ValueError("give at least one choice")
    if sum(map(len, choices)) > limits.GRAMMAR_BYTES:
        raise ValueError(f"the limit is {limits.GRAMMAR_BYTES} characters")
    escaped = (re.sub(r"\W", lambda c: f"\\x{{{ord(c[0]):x}}}", choice) for choice in choices)
    return Expression(f"/{'|'.join(escaped)}/", "\n".join(["one of these:", *choices]))


def from_grammar(text: str) -> Expression:
    """Return an expression for a grammar in GBNF or Lark, as vLLM takes either."""
    _check_length(text)
    lark = _gbnf_to_lark(text) if _GBNF_RULE.search(text) else text
    return _embed_lark(lark, f"text that follows this grammar:\n{text}")


def from_structural_tag(tag: dict[str, Any], field: str) -> Expression:
    """Return an expression for free text, in which each trigger begins one of the structures."""
    match tag:
        case {"structures": [_, *_] as structures, "triggers": [*triggers]}:
            tags = [_struct_tag(structure, triggers, field) for structure in structures]
            return _embed_lark(StructTag.to_grammar(tags, assume_special=False))
    raise ValueError("give structures and triggers; a tag with a format is not supported")


def _struct_tag(structure: Any, triggers: list[Any], field: str) -> StructTag:
    match structure:
        case {"begin": str(begin), "schema": dict(declared), "end": str(end)}:
            matching = [each for each in triggers if each and begin.startswith(str(each))]
            if not matching:
                raise ValueError("the begin of each structure must start with one of the triggers")
            schema = enforceable_schema(declared, field, strict=True)
            grammar = schema.document(schema.root)
            return StructTag(trigger=str(matching[0]), begin=begin, grammar=grammar, end=end)
    raise ValueError("each structure needs a begin, a schema and an end")


def _gbnf_to_lark(text: str) -> str:
    try:
        rules = GrammarParser().parse(text)
        resolve(rules)
    except Exception as error:  # the library raises no narrower class
        raise ValueError(f"it is not valid GBNF: {' '.join(str(error).split())[:200]}") from None
    start = rules["start"]
    if not start.alternatives.is_terminal():
        return "\n".join(map(str, rules.values()))
    # As one lexeme it means just what it does in GBNF. Each of several would be matched greedily.
    start.name = "WHOLE_ANSWER_"
    return "\n".join([f"start: {start.name}", *map(str, rules.values())])


def _embed_lark(lark: str, description: str = "") -> Expression:
    return Expression(f"%lark {{\n{lark}\n}}", description)


def _check_length(text: str) -> None:
    if len(text) > MAX_GRAMMAR:
        raise ValueError(f"the limit is {MAX_GRAMMAR} characters")
