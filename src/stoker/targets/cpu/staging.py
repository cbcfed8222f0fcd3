"""Bringing operands into the order and type that a template reads: once at load time if they are constant."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import BOOL, INT32, DType, working_dtype
from stoker.ir.graph import Value as Tensor
from stoker.ir.sizes import Shape, Size
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, Placement, whole
from stoker.loops.kernels import Launch
from stoker.loops.nests import Nest, store
from stoker.loops.regions import Operand
from stoker.targets.cpu.nests import render_nest
from stoker.targets.cpu.setting import Setting

Source = Callable[..., tuple[Sequence[Size], Size]]
"""From an index of the new arrangement to the operand's index, and the condition that it is not padding."""


def arranged(x: Tensor, shape: Shape, source: Source) -> Tensor:
    """The tensor of `shape` that `source` describes, with zeros for padding."""

    def clamped(*index: Size) -> list[Size]:
        return [sizes.clamp(at, 0, extent - 1) for at, extent in zip(source(*index)[0], x.shape, strict=True)]

    viewed = shaping.view(x, shape, clamped)
    if source(*(sizes.new_axis(extent).size for extent in shape))[1] == 1:
        return viewed
    return functions.where(shaping.indexed(shape, lambda *index: source(*index)[1], BOOL), viewed, 0)


@dataclass
class Stage:
    """Collects the launches that have to run before a template's own."""

    setting: Setting
    nests: list[Nest] = field(default_factory=list)

    def arrange(self, operand: Operand, shape: Shape, source: Source, dtype: DType, shift: int = 0) -> Placement:
        """A row-major copy of the operand as `dtype`. `shift` is added to every element, padding included."""
        if operand.is_constant and not shift:

            def arrange(x: Tensor) -> Tensor:
                return functions.cast(arranged(functions.cast(x, operand.dtype), shape, source), dtype)

            return whole(operand.packed(arrange))
        copy, axes = whole(Buffer(dtype, shape, name="staged")), tuple(map(sizes.new_axis, shape))
        index = [axis.size for axis in axes]
        original, inside = source(*index)
        element = scalars.convert(operand.element(original, inside), working_dtype(operand.dtype))
        if shift:
            element = scalars.apply("add", scalars.convert(element, INT32), scalars.literal(shift, INT32))
        element = scalars.convert(element, working_dtype(dtype))
        self.nests.append(Nest(axes, (), (store(copy.buffer, copy.at(index), element),)))
        return copy

    @property
    def workspace(self) -> Size:
        return sizes.total(item.buffer.nbytes for nest in self.nests for item in nest.stores)

    def launches(self) -> list[Launch]:
        machine, hints = self.setting.machine, self.setting.hints
        return [launch for nest in self.nests for launch in render_nest(nest, machine, hints)]
