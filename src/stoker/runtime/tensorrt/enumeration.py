"""Enumerations that behave as pybind11's do: integers on request, yet true even when their value is 0."""

import enum
import functools
from typing import Dict, SupportsInt, Tuple, Type


class Enumeration(enum.Enum):
    def __int__(self) -> int:
        return int(self.value)

    def __index__(self) -> int:
        return int(self.value)


class _Entries:
    """pybind11's table of members, each with its docstring. Tools tell an enumeration by it."""

    def __get__(self, member: object, owner: Type[Enumeration]) -> Dict[str, Tuple[Enumeration, None]]:
        return {name: (each, None) for name, each in owner.__members__.items()}


setattr(Enumeration, "__entries", _Entries())  # Inside the class, Python would mangle the name.


@functools.total_ordering
class Arithmetic(Enumeration):
    """An enumeration whose members are also ordered, and take part in bit arithmetic."""

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, int) and int(self) == other)

    def __hash__(self) -> int:
        return hash(self.value)

    def __lt__(self, other: SupportsInt) -> bool:
        return int(self) < int(other)

    def __rlshift__(self, other: int) -> int:
        return other << int(self)

    def __or__(self, other: SupportsInt) -> int:
        return int(self) | int(other)

    def __and__(self, other: SupportsInt) -> int:
        return int(self) & int(other)

    __ror__ = __or__
    __rand__ = __and__
