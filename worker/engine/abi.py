"""Compares ctypes declarations with the C headers that an engine was compiled from.

ctypes trusts its declarations, so a struct or a function that has changed in llama.cpp would
corrupt memory without an error. The shim holds a table of what the compiler saw.
"""

import ctypes
import re
from collections.abc import Iterator, Sequence
from typing import Any


def describe_type(kind: Any) -> str:
    """Name a ctypes type by what matters in a call or a layout, as shim/abi_table.cpp does."""
    if kind is None:
        return "void"
    if issubclass(kind, ctypes.Array):
        return f"{describe_type(kind._type_)}[{kind._length_}]"
    if issubclass(kind, ctypes.Structure | ctypes.Union):
        return f"struct{ctypes.sizeof(kind)}"
    if issubclass(kind, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return f"{_describe_signature(kind._restype_, kind._argtypes_)}*"
    if issubclass(kind, ctypes._Pointer):
        target = describe_type(kind._type_)
        return f"{target}*" if re.fullmatch(r"bool|(int|float)\d+", target) else "pointer"
    if kind is ctypes.c_void_p:
        return "pointer"
    if kind is ctypes.c_char_p:
        return "int8*"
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

    def compare_function(self, name: str, result: Any, arguments: Sequence[Any]) -> Iterator[str]:
        """Compare a function's signature, and first the structs that it passes or points to."""
        for kind in (result, *arguments):
            yield from self.compare_structs_in(kind)
        ours = _describe_signature(result, arguments)
        theirs = self._signatures.get(name)
        if theirs is None:
            yield f"it has no function {name}"
        elif not _types_agree(ours, theirs):
            yield f"its function {name} is {theirs}, and slotpool calls {ours}"

    def compare_constant(self, name: str, value: int) -> Iterator[str]:
        if name not in self.constants:
            yield f"it has no constant {name}"
        elif self.constants[name] != value:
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
            elif theirs[0] != offset or not _types_agree(ours[1], theirs[1]):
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


def _describe_signature(result: Any, arguments: Sequence[Any]) -> str:
    return f"{describe_type(result)}({','.join(map(describe_type, arguments))})"


def _types_agree(ours: str, theirs: str) -> bool:
    """Compare two descriptions. A pointer to void or to a struct agrees with any other pointer."""
    if ours == theirs:
        return True
    if "pointer" in (ours, theirs):
        return ours.endswith("*") or theirs.endswith("*")
    if "(" not in ours or "(" not in theirs:
        return False
    our_parts = _split_signature(ours)
    their_parts = _split_signature(theirs)
    return len(our_parts) == len(their_parts) and all(map(_types_agree, our_parts, their_parts))


def _split_signature(signature: str) -> list[str]:
    """Return a signature's result and its arguments, each of which may be a callback."""
    result, _, arguments = signature.removesuffix("*").removesuffix(")").partition("(")
    return [result, *re.findall(r"[^,(]+(?:\([^)]*\)\*)?", arguments)]
