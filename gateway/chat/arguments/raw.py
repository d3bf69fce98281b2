"""Strings that are written as they are, up to a marker."""

import re

from gateway.chat.arguments.values import branches, conjuncts
from gateway.chat.lark import Lark, either, quote
from gateway.chat.parameters import Parameters
from gateway.chat.relaxing.relax import shown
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


def raw_string(lark: Lark, parameters: Parameters, node: Node) -> str:
    """A lexeme for the strings that `node` admits; empty if it admits any."""
    if strings := parameters.kind(node).strings:
        return lark.lexeme(either(map(quote, sorted(strings))))
    parts, limits = conjuncts(parameters, node), []
    if alternatives := branches(parameters, parts, {"string"}):
        ways = [raw_string(lark, parameters, each) for each in alternatives]
        return lark.lexeme(either(ways)) if all(ways) else ""
    for part in parts:
        if part.get("minLength") or "maxLength" in part:
            limits.append(f"(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})")
        limits.append(_FORMATS.get(part.get("format", ""), ""))
        if pattern := part.get("pattern"):
            limits.append(_whole(pattern))
            if not limits[-1]:
                parameters.relax(f"the pattern {shown(pattern)} in this model's syntax")
    body = " & ".join(f"/{limit}/" for limit in limits if limit)
    return lark.lexeme(body) if body else ""


def unlabelled(lark: Lark, parameters: Parameters, node: Node) -> tuple[str, list[str]]:
    """Where nothing tells a string from another value: a lexeme for the strings, and the types that
    need a rule beside it. The lexer never backs up, so the two must not begin alike."""
    kind = parameters.kind(node)
    others = sorted(kind.types - {"string"})
    text = raw_string(lark, parameters, node) if "string" in kind.types else ""
    if kind.strings or "string" not in kind.types:
        return text, others
    if text and set(others) - _WORDS.keys():
        parameters.relax("a limited string beside other types in this model's syntax")
        return "", []
    return text and lark.lexeme(either([text, *(_WORDS[name] for name in others)])), []


def _whole(pattern: str) -> str:
    """A schema's pattern, which is a search, as one for the whole string. Empty if it has an anchor
    anywhere but at the ends of its outermost alternatives."""
    ways: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOMS.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            ways.append([])
        else:
            ways[-1].append(atom)
    wholes = []
    for way in ways:
        before, after = way[:1] != ["^"], way[-1:] != ["$"]
        inner = way[not before : len(way) - (not after)]
        if not inner or {"^", "$"} & set(inner):
            return ""
        text = re.sub(r"\\.|[/\n]", _escaped, "".join(inner))
        wholes.append(f"{'(?s:.*)' * before}(?:{text}){'(?s:.*)' * after}")
    return "|".join(wholes)


def _escaped(match: re.Match[str]) -> str:
    return {"/": r"\/", "\n": r"\n"}.get(match[0], match[0])
