"""A kernel's parameters, numbered in the order in which its source first needs them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from stoker.ir import sizes
from stoker.ir.sizes import Size
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Argument, Status, TensorMap
from stoker.loops.scalars import Fault, memory_dtype
from stoker.targets.cuda.kernel import Parameter
from stoker.targets.cuda.operations import signature_type

_VECTOR_BYTES = 16


class Parameters:
    def __init__(self, *, int32: bool, aligned: Collection[Buffer], is_for_blackwell: bool = False) -> None:
        self.index_type = "tl.int32" if int32 else "tl.int64"
        self.arguments: list[Argument] = []
        self.is_for_blackwell = is_for_blackwell
        self._int32, self._aligned = int32, aligned
        self._names: dict[tuple[Argument, Parameter], str] = {}

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    @property
    def types(self) -> tuple[Parameter, ...]:
        return tuple(parameter for _, parameter in self._names)

    def name(self, argument: Argument, parameter: Parameter, *followers: Argument) -> str:
        if (argument, parameter) not in self._names:
            self._names[argument, parameter] = f"p{len(self._names)}"
            self.arguments += [argument, *followers]
        return self._names[argument, parameter]

    def pointer(self, buffer: Buffer) -> str:
        """A pointer to the buffer's `memory_dtype`; for bools, to bytes."""
        multiple = _VECTOR_BYTES if buffer.is_aligned or buffer in self._aligned else 1
        return self.name(buffer, Parameter(f"*{signature_type(memory_dtype(buffer))}", multiple))

    def size(self, size: Size, *, wide: bool = False) -> str:
        """A number, or a size that the host computes."""
        if isinstance(size, int):
            # A coefficient may leave 32 bits although the sum that it is part of does not. That sum wraps back.
            return str((size + 2**31) % 2**32 - 2**31 if self._int32 and not wide else size)
        multiple = math.gcd(sizes.known_multiple(size), _VECTOR_BYTES)
        return self.name(size, Parameter("i32" if self._int32 and not wide else "i64", multiple))

    def status(self) -> str:
        return self.name(Status(), Parameter("*i32"))

    def fault(self, fault: Fault) -> str:
        return self.name(fault, Parameter("i32"))

    def descriptor(self, tensor_map: TensorMap, block: Sequence[int]) -> str:
        """A tensor descriptor with blocks of this shape. Triton wants its shape and strides passed after it."""
        element = signature_type(memory_dtype(tensor_map.buffer))
        parameter = Parameter(f"tensordesc<{element}{list(block)}>")
        return self.name(tensor_map, parameter, *tensor_map.shape, *tensor_map.strides)
