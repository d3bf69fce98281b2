"""Compares ctypes declarations with the C headers that an engine was compiled from.

ctypes trusts its declarations, so a struct or a function that has changed in llama.cpp would
corrupt memory without an error. The shim holds a table of what the compiler saw.
"""

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any


def describe_type(kind: Any) -> str:
    """Name a ctypes type by what matters in a call or a layout, as shim/abi_table.cpp does."""
    if kind is None:
        return "void"
    if issubclass(kind, ctypes.Array):
        return f"{describe_type(kind._type_)}[{kind._length_}]"
    if issubclass(kind, ctypes.Structure | ctypes.Union):
        return f"struct{ctypes.sizeof(kind)}"
    if not issubclass(kind, ctypes._SimpleCData) or kind in (ctypes.c_void_p, ctypes.c_char_p):
        return "pointer"
    if kind is ctypes.c_bool:
        return "bool"
    family = "float" if kind in (ctypes.c_float, ctypes.c_double) else "int"
    return f"{family}{8 * ctypes.sizeof(kind)}"


class Abi:
    """The functions, structs and constants in an engine's headers.

    Each `compare_*` method yields a sentence for each difference that it finds.
    """

    def __init__(self, table: str) -> None:
        self.constants: dict[str, int] = {}
        self._signatures: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._fields: dict[str, tuple[int, str]] = {}  # the offset and type, by "struct.field"
        for line in table.splitlines():
            kind, name, number, types = line.split(" ", 3)
            if kind == "function":
                self._signatures[name] = types
            elif kind == "struct":
                self._sizes[name] = int(number)
            elif kind == "field":
                self._fields[name] = int(number), types
            else:
                self.constants[name] = int(number)

    def compare_function(self, name: str, result: Any, arguments: Iterable[Any]) -> Iterator[str]:
        """Compare a function's signature, and first the structs that it passes or points to."""
        kinds = [result, *arguments]
        for kind in kinds:
            yield from self.compare_structs_in(kind)
        ours = " ".join(map(describe_type, kinds))
        if name not in self._signatures:
            yield f"it has no function {name}"
        elif self._signatures[name] != ours:
            theirs = _as_c(self._signatures[name])
            yield f"its function {name} is {theirs}, and slotpool calls {_as_c(ours)}"

    def compare_constant(self, name: str, value: int) -> Iterator[str]:
        if self.constants.get(name, value) != value:  # a macro is not in the table
            yield f"its constant {name} is {self.constants[name]}, and slotpool expects {value}"

    def compare_structs_in(self, kind: Any) -> Iterator[str]:
        """Compare the struct that a type is, points to, or is an array of, if there is one."""
        while kind and issubclass(kind, ctypes._Pointer | ctypes.Array):
            kind = kind._type_
        if not (kind and issubclass(kind, ctypes.Structure) and hasattr(kind, "_fields_")):
            return
        struct = kind.__name__
        if struct not in self._sizes:
            yield f"it has no struct {struct}"
            return
        for name, offset, field_kind in _fields_of(kind):
            ours = offset, describe_type(field_kind)
            theirs = self._fields.get(f"{struct}.{name}")
            if theirs is None:
                yield f"its struct {struct} has no field {name}"
            elif theirs != ours:
                yield (
                    f"in its struct {struct}, {name} is {theirs[1]} at byte {theirs[0]},"
                    f" and slotpool expects {ours[1]} at byte {ours[0]}"
                )
        if self._sizes[struct] != ctypes.sizeof(kind):
            sizes = f"{self._sizes[struct]} bytes, and slotpool expects {ctypes.sizeof(kind)}"
            yield f"its struct {struct} has {sizes}"


def _fields_of(struct: Any) -> Iterator[tuple[str, int, Any]]:
    """Yield each field's name, offset and type. The members of a union count as fields."""
    for name, kind in struct._fields_:
        offset = getattr(struct, name).offset
        if issubclass(kind, ctypes.Union):
            yield from ((member, offset, each) for member, each, *_ in kind._fields_)
        else:
            yield name, offset, kind


def _as_c(signature: str) -> str:
    result, *arguments = signature.split()
    return f"{result}({', '.join(arguments)})"
