"""Make Jinja accept values that it would refuse. Templates expect tidier tools than clients send.

Each rule only replaces an error, so a prompt that transformers can render stays the same.
"""

from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import Undefined, nodes
from jinja2.filters import do_items
from jinja2.visitor import NodeTransformer

_CHANGING_METHODS = frozenset(
    {"append", "extend", "insert", "pop", "remove", "update", "setdefault", "sort", "reverse"}
)


class Absent(Undefined):
    """An undefined value whose own attributes and items are undefined too."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(obj=self, name=name)

    def __getitem__(self, key: Any) -> Any:
        return Absent(obj=self, name=key)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Allow a method call on a schema that is `true`, a null description or `items` list."""
        if _is_empty(self._undefined_obj) or (
            isinstance(self._undefined_obj, list) and self._undefined_name == "get"
        ):
            return self
        return self._fail_with_undefined_error()


def _is_empty(value: Any) -> bool:
    return value is None or isinstance(value, bool | Undefined)


def as_text(value: Any) -> Any:
    """Convert a null or a number that is added to a string.

    A list or mapping stays an error, which shows what form a template takes for arguments and
    content.
    """
    if value is None or isinstance(value, Undefined):
        return ""
    return str(value) if isinstance(value, int | float) else value


def as_json(value: Any) -> Any:
    """Convert an undefined value or an iterator for `tojson`."""
    if isinstance(value, Undefined):
        return None
    return list(value)


def _as_collection(value: Any) -> Any:
    if isinstance(value, Iterator):  # as `map` and `select` give
        return list(value)
    return Absent() if _is_empty(value) else value


def _of_collection(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: function(_as_collection(value))


FILTERS = {
    "collection": _as_collection,
    "count": _of_collection(len),
    "items": _of_collection(do_items),
    "length": _of_collection(len),
}


def changes_values(tree: nodes.Template) -> bool:
    """Return whether a template calls a method that changes a list or mapping in place."""
    return any(
        isinstance(call.node, nodes.Getattr) and call.node.attr in _CHANGING_METHODS
        for call in tree.find_all(nodes.Call)
    )


class Lenient(NodeTransformer):
    """Rewrites a template's syntax tree to tolerate missing values and unknown types."""

    def visit_Operand(self, node: nodes.Operand) -> nodes.Node:
        """Let `in` and `not in` search a null, a boolean or an iterator."""
        self.generic_visit(node)
        if node.op in ("in", "notin"):
            node.expr = nodes.Filter(node.expr, "collection", [], [], None, None)
        return node

    def visit_Macro(self, macro: nodes.Macro) -> nodes.Node:
        """Keep a recursive macro from iterating over a string.

        Hermes and Command R take a type that they do not know, such as "null", for a list of types,
        and then recurse on each of its letters without end.
        """
        self.generic_visit(macro)
        for branch in list(macro.find_all(nodes.If)):
            match branch.test:
                case nodes.Test(name="iterable", node=value) if _recurses(macro, branch, value):
                    is_text = nodes.Test(value, "string", [], [], None, None)
                    branch.test = nodes.And(branch.test, nodes.Not(is_text))
                    _add_null_type(macro)
        return macro


def _recurses(macro: nodes.Macro, branch: nodes.If, value: nodes.Expr) -> bool:
    return any(
        call.node == nodes.Name(macro.name, "load")
        for loop in branch.body
        if isinstance(loop, nodes.For) and loop.iter == value
        for call in loop.find_all(nodes.Call)
    )


def _add_null_type(macro: nodes.Macro) -> None:
    """Add "null" to the macro's table from JSON types to Python types."""
    for table in macro.find_all(nodes.Dict):
        if nodes.Pair(nodes.Const("string"), nodes.Const("str")) in table.items:
            table.items.insert(0, nodes.Pair(nodes.Const("null"), nodes.Const("None")))
