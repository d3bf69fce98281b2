"""Translate JavaScript's and Python's regular expressions into Rust's, which llguidance takes."""

import re

_TOKEN = re.compile(
    r"""
    \\[pPux]\{[^{}]*\} | \\.
    | \[\^\] | \[\] | \[\^?(?:\\.|\[:\w+:\]|[^\]\\])*+\]
    | \(\?(?:<?[=!]|P=|P?<\w+>|[a-z]*m[a-z]*[:)])
    | \{(?:\d+,?\d*|,\d+)\} | .
    """,
    re.VERBOSE | re.DOTALL,
)
_IN_CLASS = re.compile(r"\\[pPux]\{[^{}]*\}|\\.|\[:\w+:\]|.", re.DOTALL)
_UNENFORCEABLE = re.compile(r"\\[1-9bBk]|\(\?(?:<?[=!]|P=|[a-z]*m[a-z]*[:)])")
_ANYWHERE = {r"\<": "<", r"\>": ">", r"\0": r"\x00"}
_OUTSIDE = _ANYWHERE | {"[^]": "(?s:.)", r"\Z": "$", "{": r"\{", "}": r"\}", "]": r"\]"}
_INSIDE = _ANYWHERE | {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08"}


class NotRegular(Exception):
    """The pattern is valid, but no finite automaton can match it."""


def translate_pattern(pattern: str) -> str:
    """Return `pattern` in Rust's dialect. Raise NotRegular, or ValueError if it is malformed."""
    tokens: list[str] = []
    depth = 0
    for found in _TOKEN.finditer(pattern):
        token = found[0]
        tokens.append(token)
        if token.startswith("(") and not token.endswith(")"):
            depth += 1
        elif token == ")":
            depth -= 1
        if token in ("[", "\\") or depth < 0:
            raise ValueError(f"its {token} at {found.start()} has no partner")
    if depth:
        raise ValueError("it has a ( that is not closed")
    if any(map(_UNENFORCEABLE.fullmatch, tokens)):
        raise NotRegular("it has a lookaround, a word boundary or a back reference")
    return "".join(map(_translate_token, tokens))


def _translate_token(token: str) -> str:
    if token in _OUTSIDE:
        return _OUTSIDE[token]
    if token.startswith("["):
        inside = "".join(_INSIDE.get(each, each) for each in _IN_CLASS.findall(token[1:-1]))
        return "[" + re.sub(r"(?<!\\)--", r"-\\-", inside) + "]"
    return "{0" + token[1:] if token.startswith("{,") else token
