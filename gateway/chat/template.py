"""A Jinja chat template, rendered as transformers does, within limits on size and work."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from copy import deepcopy
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, Undefined, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment, modifies_known_mutable
from jinja2.visitor import NodeTransformer

from gateway.chat import leniency
from gateway.chat.errors import ChatError, TemplateRefusal
from gateway.config.builtin_templates import LAYOUTS
from gateway.http.fair_limiter import stop_if_abandoned

MAX_PROMPT_CHARACTERS = 32 * 2**20
MAX_STEPS = 4_000_000  # loop turns and calls; some real templates are quadratic in the messages
MAX_POWER_BITS = 4096

_METER = "the meter"  # the space keeps templates from naming this variable


class Template:
    """A compiled chat template, from Jinja source or a built-in name. Empty means ChatML."""

    def __init__(self, source: str) -> None:
        layout = LAYOUTS.get(source.strip() or "chatml")
        self.source = layout.as_jinja() if layout else source
        try:
            tree = _IMMUTABLE.parse(self.source)
            self._sandbox = _MUTABLE if leniency.changes_values(tree) else _IMMUTABLE
            tree = _Instrument().visit(leniency.Lenient().visit(tree)).set_lineno(1)
            self._compiled = self._sandbox.from_string(tree.set_environment(self._sandbox))
            self._compiled.globals = dict(self._sandbox.globals)  # its ChainMap is slow to copy
        except TemplateSyntaxError as error:
            problem = f"the chat template is invalid at line {error.lineno}: {error.message}"
            raise ChatError(problem, "chat_template") from error
        except (RecursionError, SyntaxError) as error:
            raise ChatError(f"the chat template is invalid: {error}", "chat_template") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        """Render the template. Raise TemplateRefusal if it fails, and ChatError at a limit."""
        parts = []
        size = 0
        try:
            if self._sandbox.mutable:
                variables = deepcopy(dict(variables))
            for part in self._compiled.generate({**variables, _METER: _Meter()}):
                size += len(part)
                _check_size(size)
                parts.append(part)
        except Exception as error:  # a template is a program, and can fail in any way
            kind = ChatError if isinstance(error, _OverLimit) else TemplateRefusal
            raise kind(f"the chat template failed: {error}", "messages") from error
        return "".join(parts)


class _OverLimit(TemplateError):
    pass


class _Meter:
    """Counts the steps of one rendering, and stops it at the limit or when the client leaves."""

    def __init__(self) -> None:
        self._steps = 0

    def charge(self, steps: int) -> None:
        stop_if_abandoned()
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise _OverLimit(f"it takes more than {MAX_STEPS} steps")

    def charge_each(self, numbers: range) -> Iterator[int]:
        for number in numbers:
            self.charge(1)
            yield number


def _check_size(size: int) -> None:
    if size > MAX_PROMPT_CHARACTERS:
        raise _OverLimit(f"it makes more than {MAX_PROMPT_CHARACTERS} characters")


@pass_context
def _metered(context: Context, items: Iterable[Any] | None) -> Iterable[Any]:
    meter: _Meter = context[_METER]
    if isinstance(items, range):  # a search, which may end long before the range does
        return meter.charge_each(items)
    # Templates meant only for tool use loop over `tools` without asking whether there are any.
    turns = [] if items is None else list(items)
    meter.charge(len(turns))
    return turns


def _bounded(value: Any) -> Any:
    if isinstance(value, Sized):
        _check_size(len(value))
    return value


class _Instrument(NodeTransformer):
    """Passes loops and `~` through filters, since the sandbox has no hook for either."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        _end_search_early(node)
        node.iter = self._apply_filter("metered", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return self._apply_filter("bounded", self.generic_visit(node))

    @staticmethod
    def _apply_filter(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _end_search_early(loop: nodes.For) -> None:
    """Add a `break` to a loop that does nothing more once a namespace's flag is set.

    Gemma 4's template runs such a loop over the whole history for each message, which is quadratic.
    """
    match loop:
        case nodes.For(
            target=nodes.Name(name=loop_var), body=[nodes.If() as step], else_=[], test=None
        ):
            pass
        case _:
            return
    match step:
        case nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]):
            idle = step.else_
        case nodes.If(test=flag, body=[]):
            idle = step.body
        case _:
            return
    match flag:
        case nodes.Getattr(node=nodes.Name(name=name)) if name not in (loop_var, "loop"):
            idle.append(nodes.Break(lineno=loop.lineno))


class _Generation(Extension):
    """`{% generation %}` marks the assistant's tokens for training. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(SandboxedEnvironment):
    """Jinja's sandbox with size limits. A `mutable` one lets a template change lists and dicts."""

    intercepted_binops = frozenset({"+", "*", "**"})

    def __init__(self, *, mutable: bool) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, loopcontrols],
            undefined=leniency.Absent,
        )
        self.mutable = mutable
        self.filters.update(leniency.FILTERS, tojson=_tojson, from_json=json.loads)
        self.filters.update(metered=_metered, bounded=_bounded)
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Raise the current error as it is. Jinja's own traceback keeps the chat in a cycle."""
        raise

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        allowed = self.mutable or not modifies_known_mutable(obj, attr)
        return allowed and super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        problem = f"the attribute {attribute!r} of a {type(obj).__name__} is unsafe"
        return Undefined(problem, exc=SecurityError)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        context[_METER].charge(1)
        result = super().call(context, function, *args, **kwargs)
        if self.mutable:
            _bounded(getattr(function, "__self__", None))
        return _bounded(result)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match operator, left, right:
            case "+", str(), _:
                right = leniency.as_text(right)
            case "+", _, str():
                left = leniency.as_text(left)
            case ("*", Sized() as items, int(count)) | ("*", int(count), Sized() as items):
                _check_size(len(items) * count)
            case "**", int(base), int(power) if base.bit_length() * power > MAX_POWER_BITS:
                raise TemplateError(f"it makes a number of more than {MAX_POWER_BITS} bits")
        return _bounded(super().call_binop(context, operator, left, right))


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Write JSON. Unlike Jinja's own filter, keep the order of keys and do not escape HTML."""
    return json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
        default=leniency.as_json,
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


_IMMUTABLE = _Sandbox(mutable=False)
_MUTABLE = _Sandbox(mutable=True)
