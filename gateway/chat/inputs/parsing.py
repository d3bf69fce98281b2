"""Read a Lark grammar into its definitions. It takes the part of Lark that OpenAI's API does."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

MAX_CHARACTERS = 2**16

_TOKEN = re.compile(
    r"""
    (?P<space> [ \t\r]+ | (?://|\#)[^\n]* )
    | (?P<string> "(?:\\.|[^"\\\n])*" (?:i\b)? )
    | (?P<regex> /(?:\\.|[^/\\\n])+/[a-z]* )
    | (?P<times> \{\s*\d*\s*,?\s*\d*\s*\} | ~\s*\d+(?:\s*\.\.\s*\d+)? )
    | (?P<directive> %\w+ )
    | (?P<name> [A-Za-z_](?:\w|-(?!>))* )
    | (?P<sign> \.\. | -> | \.-?\d+ | [\n:|()\[\]?*+!.,] )
    | (?P<other> . )
    """,
    re.VERBOSE,
)
_OPERATORS = frozenset("|()[]?*+")
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = rf"[0-9]+[eE][+-]?[0-9]+|(?:{_DECIMAL})(?:[eE][+-]?[0-9]+)?"
_COMMON = {  # what `%import common` offers
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][0-9A-Za-z_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": r"--[^\n]*",
}


@dataclass(frozen=True, slots=True)
class Literal:
    text: str


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str


@dataclass(frozen=True, slots=True)
class Reference:
    name: str


Item = Literal | Regex | Reference | str  # text is an operator, as llguidance writes it
_Token = tuple[str, str]  # its kind, and its text


@dataclass(slots=True)
class Definitions:
    bodies: dict[str, list[Item]] = field(default_factory=dict)
    ignored: list[list[Item]] = field(default_factory=list)

    @property
    def is_recursive(self) -> bool:
        uses = {name: _names_in(body) for name, body in self.bodies.items()}
        try:
            TopologicalSorter(uses).prepare()
        except CycleError:
            return True
        return False


def is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def parse(text: str) -> Definitions:
    """Raises ValueError."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_CHARACTERS} characters")
    found = Definitions()
    for statement in _statements(text):
        match statement:
            case [("directive", "%ignore"), *body]:
                found.ignored.append(_items(body))
            case [("directive", "%import"), ("name", "common"), *names]:
                found.bodies |= _imported(names)
            case [("directive", other), *_]:
                raise ValueError(f"only %ignore and %import common are supported, not this {other}")
            case _:
                name, body = _definition(statement)
                if name in found.bodies:
                    raise ValueError(f"it defines {name} twice")
                found.bodies[name] = _items(body)
    used = {"start"}.union(*map(_names_in, [*found.bodies.values(), *found.ignored]))
    if missing := used - found.bodies.keys():
        raise ValueError(f"it does not define {min(missing)}")
    return found


def _names_in(body: list[Item]) -> set[str]:
    return {item.name for item in body if isinstance(item, Reference)}


def _statements(text: str) -> list[list[_Token]]:
    """A statement ends with its line, unless a bracket is open or the next line begins with |."""
    statements: list[list[_Token]] = []
    begins_line, depth = True, 0
    for match in _TOKEN.finditer(text):
        kind, token = match.lastgroup or "other", match[0]
        if token == "\n":
            begins_line = depth == 0
        elif kind != "space":
            if not statements or (begins_line and token != "|"):
                statements.append([])
            statements[-1].append((kind, token))
            begins_line = False
            if token in ("(", "["):
                depth += 1
            elif token in (")", "]"):
                depth -= 1
            if depth < 0:
                raise ValueError(f"its {token} at {match.start()} has no partner")
    if depth:
        raise ValueError("it has a bracket that is not closed")
    return statements


def _definition(statement: list[_Token]) -> tuple[str, list[_Token]]:
    """Return its name and its body. Marks that shape only Lark's tree are dropped."""
    if statement[0][1] in ("?", "!"):
        statement = statement[1:]
    match statement:
        case [("name", name), ("sign", ":"), *body]:
            return name, body
        case [("name", name), ("sign", priority), ("sign", ":"), *body] if priority[0] == ".":
            return name, body
    beginning = " ".join(text for _, text in statement[:4])
    raise ValueError(f"write NAME: EXPRESSION in place of {beginning[:80]!r}")


def _imported(tokens: list[_Token]) -> dict[str, list[Item]]:
    names = [text for kind, text in tokens if kind == "name"]
    pairs = (
        [(names[0], names[-1])]
        if ("sign", "->") in tokens and names
        else zip(names, names, strict=True)
    )
    imported: dict[str, list[Item]] = {}
    for name, alias in pairs:
        if name not in _COMMON:
            raise ValueError(f"common has no {name}")
        imported[alias] = [Regex(_COMMON[name])]
    return imported


def _items(tokens: list[_Token]) -> list[Item]:
    items: list[Item] = []
    rest = iter(tokens)
    for kind, text in rest:
        if kind == "string":
            items.append(_string(text))
        elif kind == "regex":
            pattern, _, flags = text[1:].rpartition("/")
            items.append(Regex(f"(?{flags}:{pattern})" if flags else pattern))
        elif kind == "name":
            items.append(Reference(text))
        elif kind == "times":
            items.append(_times(text))
        elif text == "..":
            items.append(_range(items.pop() if items else "", rest))
        elif text == "->":
            next(rest, None)  # an alias names a node of Lark's tree
        elif text in _OPERATORS:
            items.append(text)
        else:
            raise ValueError(f"{text[:80]!r} is not supported in a rule")
    return items


def _string(token: str) -> Literal | Regex:
    try:
        text: str = json.loads(token.removesuffix("i"), strict=False)
    except ValueError:
        raise ValueError(f"the string {token[:80]} has an escape that JSON lacks") from None
    if token.endswith("i"):
        return Regex(f"(?i:{''.join(map(_code_of, text))})")
    return Literal(text)


def _range(first: Item, rest: Iterator[_Token]) -> Regex:
    kind, text = next(rest, ("", ""))
    last = _string(text) if kind == "string" else None
    match first, last:
        case Literal(low), Literal(high) if len(low) == len(high) == 1:
            return Regex(f"[{_code_of(low)}-{_code_of(high)}]")
    raise ValueError('write a range as "a".."z"')


def _times(token: str) -> str:
    """Lark's `~ 2..3` is llguidance's `{2,3}`."""
    bounds = "".join(token.strip("{~}").split()).replace("..", ",")
    return f"{{{bounds}}}"


def _code_of(character: str) -> str:
    return f"\\x{{{ord(character):x}}}"
