"""Floating-point operations within sizes, where a float is carried as the bits of a float64.

A float32 operation is the float64 one followed by `fsingle`, which rounds exactly as the float32 one would.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

LARGEST_WHOLE = 2**62
"""`ftrunc` stops here, and gives the negative of this for NaN."""

_INFINITY_BITS = 0x7FF << 52
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "fdiv": np.divide,
    "fsqrt": np.sqrt,
    "ffloor": np.floor,
    "fceil": np.ceil,
    "fround": np.rint,
    "fsingle": np.float32,
}
_TO_INTEGERS: dict[str, Callable[..., Any]] = {
    "ftrunc": lambda x: np.fmin(np.fmax(x, -float(LARGEST_WHOLE)), float(LARGEST_WHOLE)),
    "fless": np.less,
    "fequal": np.equal,
}
OPERATIONS = ("float", *_ON_FLOATS, *_TO_INTEGERS)


def bits_of(number: float) -> int:
    return int(np.float64(number).view(np.int64))


def compute(op: str, *operands: int) -> int:
    if op == "float":
        return bits_of(*operands)
    numbers = np.array([operand % 2**64 for operand in operands], np.uint64).view(np.float64)
    with np.errstate(all="ignore"):
        return bits_of(_ON_FLOATS[op](*numbers)) if op in _ON_FLOATS else int(_TO_INTEGERS[op](*numbers))


def bounds(op: str, ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Floats that are not negative are in the order of their bits, and each operation is monotonic on those."""
    if op in ("fless", "fequal"):
        return 0, 1
    if all(low >= 0 and high < (math.inf if op == "float" else _INFINITY_BITS) for low, high in ranges):
        corners = [compute(op, *map(int, corner)) for corner in itertools.product(*ranges)]
        if all(0 <= corner <= _INFINITY_BITS or op == "ftrunc" for corner in corners):
            return min(corners), max(corners)
    return (-LARGEST_WHOLE, LARGEST_WHOLE) if op == "ftrunc" else (-(2**63), 2**63 - 1)
