"""Read libstdc++'s `std::map`, in which llama.cpp reports memory."""

import ctypes
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_void_p
from typing import TypeVar

S = TypeVar("S", bound=ctypes.Structure)


class _Node(ctypes.Structure):
    """The header of a tree's node. The key and the value follow it in memory."""

    _fields_ = (("color", c_int), ("parent", c_void_p), ("children", c_void_p * 2))


class StdMap(ctypes.Structure):
    """A `std::map`, of which only the root is read."""

    _fields_ = (("before", c_size_t * 2), ("root", c_void_p), ("after", c_size_t * 3))

    def entries(self, kind: type[S]) -> Iterator[S]:
        """Yield each key and value as one struct of this kind, in any order."""
        addresses = [self.root]
        while addresses:
            if address := addresses.pop():
                yield kind.from_address(address + ctypes.sizeof(_Node))
                addresses += _Node.from_address(address).children
