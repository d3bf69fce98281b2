"""Grammars for raw strings, which have no quotes or escapes and end at a marker."""

import re

from gateway.chat.arguments.rules import branches, conjuncts
from gateway.chat.lark import LarkBuilder, either, quote
from gateway.chat.parameters import Parameters
from gateway.chat.relaxing.relax import quote_for_message
from gateway.chat.schema import Node

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_OFFSET = r"([zZ]|[+-][0-2][0-9]:[0-5][0-9])"
_TIME = rf"([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\.[0-9]+)?{_OFFSET}"
_HOST = r"[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1?[0-9]{1,2})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": r"P([0-9]+[YMWD])*(T([0-9]+[HMS])+)?",
    "email": rf"[^\s@]+@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": r"[0-9A-Fa-f]{0,4}(:[0-9A-Fa-f]{0,4}){2,7}",
    "uri": r"[A-Za-z][0-9A-Za-z+.-]*:\S*",
    "uuid": r"[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}
_WORDS = {"boolean": "/[Tt]rue|[Ff]alse/", "null": "/null|None/"}
_ATOMS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def raw_string(lark: LarkBuilder, parameters: Parameters, node: Node) -> str | None:
    """Return a lexeme for the strings that `node` allows, or None if it allows any string."""
    if strings := parameters.value_types(node).strings:
        return lark.lexeme(either(map(quote, sorted(strings))))
    parts = conjuncts(parameters, node)
    if alternatives := branches(parameters, parts, {"string"}):
        lexemes = [raw_string(lark, parameters, each) for each in alternatives]
        return lark.lexeme(either(filter(None, lexemes))) if all(lexemes) else None
    limits = []
    for part in parts:
        if part.get("minLength") or "maxLength" in part:
            limits.append(f"(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})")
        if part.get("format") in _FORMATS:
            limits.append(_FORMATS[part["format"]])
        if pattern := part.get("pattern"):
            if regex := _as_full_match(pattern):
                limits.append(regex)
            else:
                parameters.relax(f"the pattern {quote_for_message(pattern)} in this model's syntax")
    return lark.lexeme(" & ".join(f"/{limit}/" for limit in limits)) if limits else None


def untyped_value(
    lark: LarkBuilder, parameters: Parameters, node: Node
) -> tuple[str | None, list[str]]:
    """Constrain a value in a notation that does not mark strings apart from other types.

    Return a lexeme as `raw_string` does, and the types that need a rule beside it. The lexer never
    backs up, so the two must not begin alike.
    """
    kind = parameters.value_types(node)
    others = sorted(kind.types - {"string"})
    if "string" not in kind.types:
        return None, others
    lexeme = raw_string(lark, parameters, node)
    if kind.strings:
        return lexeme, others
    if lexeme is None:
        return None, []
    if set(others) - _WORDS.keys():
        parameters.relax("a limited string beside other types in this model's syntax")
        return None, []
    return lark.lexeme(either([lexeme, *(_WORDS[name] for name in others)])), []


def _as_full_match(pattern: str) -> str | None:
    """Turn a schema's pattern, which is a search, into a regex for the whole string.

    Return None if it has an anchor anywhere but at the ends of its outermost alternatives.
    """
    alternatives: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOMS.findall(pattern):
        if atom == "(":
            depth += 1
        elif atom == ")":
            depth -= 1
        if atom == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    regexes = []
    for atoms in alternatives:
        before = after = "(?s:.*)"
        if atoms[:1] == ["^"]:
            before = ""
            del atoms[0]
        if atoms[-1:] == ["$"]:
            after = ""
            del atoms[-1]
        if not atoms or {"^", "$"} & set(atoms):
            return None
        text = re.sub(r"\\.|[/\n]", _escape_for_lark, "".join(atoms))
        regexes.append(f"{before}(?:{text}){after}")
    return "|".join(regexes)


def _escape_for_lark(match: re.Match[str]) -> str:
    return {"/": r"\/", "\n": r"\n"}.get(match[0], match[0])
