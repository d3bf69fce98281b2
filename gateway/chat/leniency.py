"""Values for what Jinja would refuse, as templates are written for tidier tools than clients send.

Each rule replaces an error, so a prompt that transformers can render stays as it is.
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
        """A schema may be `true`, its `items` a list, and its description null."""
        if _is_empty(self._undefined_obj) or (
            isinstance(self._undefined_obj, list) and self._undefined_name == "get"
        ):
            return self
        return self._fail_with_undefined_error()


def _is_empty(value: Any) -> bool:
    return value is None or isinstance(value, bool | Undefined)


def as_text(value: Any) -> Any:
    """What is added to a string. A list or mapping stays an error, which tells what a template
    takes for arguments and content."""
    if value is None or isinstance(value, Undefined):
        return ""
    return str(value) if isinstance(value, int | float) else value


def as_json(value: Any) -> Any:
    if isinstance(value, Undefined):
        return None
    return list(value)


def _collection(value: Any) -> Any:
    if isinstance(value, Iterator):  # as `map` and `select` give
        return list(value)
    return Absent() if _is_empty(value) else value


def _of_collection(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: function(_collection(value))


FILTERS = {
    "collection": _collection,
    "count": _of_collection(len),
    "items": _of_collection(do_items),
    "length": _of_collection(len),
}


def changes_values(tree: nodes.Template) -> bool:
    return any(
        isinstance(call.node, nodes.Getattr) and call.node.attr in _CHANGING_METHODS
        for call in tree.find_all(nodes.Call)
    )


class Lenient(NodeTransformer):
    def visit_Operand(self, node: nodes.Operand) -> nodes.Node:
        self.generic_visit(node)
        if node.op in ("in", "notin"):
            node.expr = nodes.Filter(node.expr, "collection", [], [], None, None)
        return node

    def visit_Macro(self, macro: nodes.Macro) -> nodes.Node:
        """Hermes and Command R take a type that they do not know, such as "null", for a list of
        types, and then each of its letters, without end."""
        self.generic_visit(macro)
        for branch in list(macro.find_all(nodes.If)):
            match branch.test:
                case nodes.Test(name="iterable", node=value) if _recurses(macro, branch, value):
                    is_text = nodes.Test(value, "string", [], [], None, None)
                    branch.test = nodes.And(branch.test, nodes.Not(is_text))
                    _name_null(macro)
        return macro


def _recurses(macro: nodes.Macro, branch: nodes.If, value: nodes.Expr) -> bool:
    return any(
        call.node == nodes.Name(macro.name, "load")
        for loop in branch.body
        if isinstance(loop, nodes.For) and loop.iter == value
        for call in loop.find_all(nodes.Call)
    )


def _name_null(macro: nodes.Macro) -> None:
    for table in macro.find_all(nodes.Dict):
        if nodes.Pair(nodes.Const("string"), nodes.Const("str")) in table.items:
            table.items.insert(0, nodes.Pair(nodes.Const("null"), nodes.Const("None")))
