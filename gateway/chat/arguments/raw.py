"""Strings that are written as they are, up to a marker."""

import re

from gateway.chat.arguments.values import conjuncts
from gateway.chat.lark import Lark, either, quote
from gateway.chat.parameters import Parameters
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
_ATOMS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def raw_string(lark: Lark, parameters: Parameters, node: Node) -> str:
    """A lexeme for the strings that `node` admits; empty if it admits any."""
    if strings := parameters.kind(node).strings:
        return lark.lexeme(either(map(quote, sorted(strings))))
    limits = []
    for part in conjuncts(parameters, node):
        if part.get("minLength") or "maxLength" in part:
            limits.append(f"(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})")
        limits += [_FORMATS.get(part.get("format", ""), ""), _whole(part.get("pattern", ""))]
    body = " & ".join(f"/{limit}/" for limit in limits if limit)
    return lark.lexeme(body) if body else ""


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
