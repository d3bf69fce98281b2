"""Rewrite a regular expression so that it matches its texts as they are escaped in JSON."""

import json
import re
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

from gateway.http.fair_limiter import stop_if_abandoned

_ATOM = r"""
    \[\^?\]?(?:\\.|\[:\^?\w+:\]|[^\]\\])*\]
    | \\[pPxuU]\{[^}]*\} | \\[pP]. | \\x\w{2} | \\u\w{4} | \\U\w{8} | \\. | [^()|*+?^$]
"""
_TOKEN = re.compile(
    rf"""
    (?P<flags> \(\?[A-Za-z-]*[:)] )
    | (?P<times> \{{\d*,?\d*\}} )
    | (?P<atom> {_ATOM} )
    | \(\?P?<\w+> | .
    """,
    re.VERBOSE | re.DOTALL,
)
_RUN = re.compile(rf"(\()?(?P<atom>{_ATOM})(?P<times>[*+])(?(1)\))", re.VERBOSE | re.DOTALL)
_UNESCAPED = r'[^"\\\x00-\x1f]'
_SHORT_ESCAPES = '"\\\b\f\n\r\t'
_OTHER_CONTROLS = [chr(code) for code in range(32) if chr(code) not in _SHORT_ESCAPES]


def escaped_pattern(pattern: str) -> str:
    """Return `pattern` with each character as JSON escapes it, or raise ValueError."""
    parts = []
    dot_is_any = [False]  # for each open group: whether `.` matches a line break
    for match in _TOKEN.finditer(pattern):
        stop_if_abandoned()
        token = match[0]
        if match.lastgroup == "atom":
            token = _either(*_split_atom(token, dot_is_any[-1]))
        elif match.lastgroup == "flags":
            is_any = _has_flag_s(token, dot_is_any[-1])
            if token.endswith(")"):  # it holds for the rest of the group that is open
                dot_is_any.pop()
            dot_is_any.append(is_any)
        elif token.startswith("("):
            dot_is_any.append(dot_is_any[-1])
        elif token == ")" and len(dot_is_any) > 1:
            dot_is_any.pop()
        parts.append(token)
    return "".join(parts)


def split_run(pattern: str) -> tuple[str, str, str] | None:
    """Split a pattern such as `\\s+` into its plain characters, its escapes, and its * or +.

    None if it is no run of one kind of character, or has no escapes.
    """
    run = _RUN.fullmatch(pattern)
    if run is None:
        return None
    plain, escapes = _split_atom(run["atom"], False)
    return (plain, escapes, run["times"]) if escapes else None


def _has_flag_s(token: str, before: bool) -> bool:
    turned_on, _, turned_off = token[2:-1].partition("-")
    if "x" in turned_on:
        raise ValueError("the flag x is not supported")
    return "s" in turned_on or (before and "s" not in turned_off)


def _either(plain: str, escapes: str) -> str:
    return f"(?:{plain}|{escapes})" if escapes else plain


@lru_cache(1024)
def _split_atom(atom: str, dot_is_any: bool) -> tuple[str, str]:
    """Return patterns for the atom's characters that JSON leaves as they are, and for the rest."""
    if len(atom) == 1 and atom not in '."' and atom >= " ":
        return atom, ""
    matcher = _compile_atom(f"(?s:{atom})" if dot_is_any else atom)
    members = [each for each in _SHORT_ESCAPES if matcher.isinstance_python(each)]
    controls = [each for each in _OTHER_CONTROLS if matcher.isinstance_python(each)]
    if not (members or controls):
        return atom, ""
    if controls != _OTHER_CONTROLS:  # a wildcard does without them
        members += controls
    escapes = "|".join(json.dumps(each)[1:-1].replace("\\", "\\\\") for each in members)
    plain = _UNESCAPED if atom == "." else f"[{atom}&&{_UNESCAPED}]"
    return plain, f"(?-i:{escapes})" if escapes else ""


def _compile_atom(atom: str) -> SchemaValidator:
    """Compile `atom` with pydantic, whose patterns are in Rust's dialect, as llguidance's are."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=f"^{atom}$"))
    except SchemaError:
        raise ValueError(f"{atom[:80]!r} is not valid in a regular expression") from None
