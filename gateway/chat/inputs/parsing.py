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
    """A quoted string in a grammar."""

    text: str


@dataclass(frozen=True, slots=True)
class Regex:
    """A regular expression in a grammar."""

    pattern: str


@dataclass(frozen=True, slots=True)
class Reference:
    """The name of another rule or terminal."""

    name: str


Item = Literal | Regex | Reference | str  # text is an operator, as llguidance writes it
_Token = tuple[str, str]  # its kind, and its text


@dataclass(slots=True)
class Definitions:
    """A parsed grammar: the body of each rule and terminal, and those of its `%ignore` lines."""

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
    """Parse a Lark grammar, or raise ValueError."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_CHARACTERS} characters")
    found = Definitions()
    for statement in _split_statements(text):
        match statement:
            case [("directive", "%ignore"), *body]:
                found.ignored.append(_parse_items(body))
            case [("directive", "%import"), ("name", "common"), *names]:
                found.bodies |= _parse_import(names)
            case [("directive", other), *_]:
                raise ValueError(f"only %ignore and %import common are supported, not this {other}")
            case _:
                name, body = _parse_definition(statement)
                if name in found.bodies:
                    raise ValueError(f"it defines {name} twice")
                found.bodies[name] = _parse_items(body)
    used = {"start"}.union(*map(_names_in, [*found.bodies.values(), *found.ignored]))
    if missing := used - found.bodies.keys():
        raise ValueError(f"it does not define {min(missing)}")
    return found


def _names_in(body: list[Item]) -> set[str]:
    return {item.name for item in body if isinstance(item, Reference)}


def _split_statements(text: str) -> list[list[_Token]]:
    """Split a grammar into statements.

    A statement ends with its line, unless a bracket is open or the next line begins with `|`.
    """
    statements: list[list[_Token]] = []
    begins_line = True
    depth = 0
    for match in _TOKEN.finditer(text):
        kind = match.lastgroup or "other"
        token = match[0]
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


def _parse_definition(statement: list[_Token]) -> tuple[str, list[_Token]]:
    """Return a definition's name and body. Marks that shape only Lark's tree are dropped."""
    if statement[0][1] in ("?", "!"):
        statement = statement[1:]
    match statement:
        case [("name", name), ("sign", ":"), *body]:
            return name, body
        case [("name", name), ("sign", priority), ("sign", ":"), *body] if priority[0] == ".":
            return name, body
    beginning = " ".join(text for _, text in statement[:4])
    raise ValueError(f"write NAME: EXPRESSION in place of {beginning[:80]!r}")


def _parse_import(tokens: list[_Token]) -> dict[str, list[Item]]:
    names = [text for kind, text in tokens if kind == "name"]
    pairs = [(name, name) for name in names]
    if names and ("sign", "->") in tokens:
        pairs = [(names[0], names[-1])]
    imported: dict[str, list[Item]] = {}
    for name, alias in pairs:
        if name not in _COMMON:
            raise ValueError(f"common has no {name}")
        imported[alias] = [Regex(_COMMON[name])]
    return imported


def _parse_items(tokens: list[_Token]) -> list[Item]:
    items: list[Item] = []
    rest = iter(tokens)
    for kind, text in rest:
        if kind == "string":
            items.append(_parse_string(text))
        elif kind == "regex":
            pattern, _, flags = text[1:].rpartition("/")
            items.append(Regex(f"(?{flags}:{pattern})" if flags else pattern))
        elif kind == "name":
            items.append(Reference(text))
        elif kind == "times":
            items.append(_parse_times(text))
        elif text == "..":
            items.append(_parse_range(items.pop() if items else "", rest))
        elif text == "->":
            next(rest, None)  # an alias names a node of Lark's tree
        elif text in _OPERATORS:
            items.append(text)
        else:
            raise ValueError(f"{text[:80]!r} is not supported in a rule")
    return items


def _parse_string(token: str) -> Literal | Regex:
    try:
        text: str = json.loads(token.removesuffix("i"), strict=False)
    except ValueError:
        raise ValueError(f"the string {token[:80]} has an escape that JSON lacks") from None
    if token.endswith("i"):
        return Regex(f"(?i:{''.join(map(_hex_escape, text))})")
    return Literal(text)


def _parse_range(first: Item, rest: Iterator[_Token]) -> Regex:
    kind, text = next(rest, ("", ""))
    last = _parse_string(text) if kind == "string" else None
    match first, last:
        case Literal(low), Literal(high) if len(low) == len(high) == 1:
            return Regex(f"[{_hex_escape(low)}-{_hex_escape(high)}]")
    raise ValueError('write a range as "a".."z"')


def _parse_times(token: str) -> str:
    """Translate a count of repetitions: Lark's `~ 2..3` is llguidance's `{2,3}`."""
    bounds = "".join(token.strip("{~}").split()).replace("..", ",")
    return f"{{{bounds}}}"


def _hex_escape(character: str) -> str:
    return f"\\x{{{ord(character):x}}}"
