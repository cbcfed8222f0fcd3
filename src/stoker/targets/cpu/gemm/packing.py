"""A and B as the microkernel will read them, apart from any tile, and the packing of B into panels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker.ir import functions, sizes
from stoker.ir.dtypes import INT32, DType
from stoker.ir.graph import Value as Tensor
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops.buffers import Buffer, whole
from stoker.loops.contraction import Contraction, extents_of
from stoker.loops.regions import Operand
from stoker.native import Machine, Value
from stoker.targets.cpu.epilogue import Stores
from stoker.targets.cpu.gemm import arithmetic
from stoker.targets.cpu.gemm.arithmetic import Arithmetic
from stoker.targets.cpu.gemm.macrokernel import PackedGemm
from stoker.targets.cpu.gemm.microkernel import Tile
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import address
from stoker.targets.cpu.staging import Stage, arranged


@dataclass(frozen=True)
class Terms:
    """The left side and the epilogue, as in `PackedGemm`, at each point of the `batch` axes.

    The last of those axes are the right side's batch.
    """

    batch: Sequence[Symbol]
    rows: Size
    words: Size
    left: Buffer
    left_offset: Callable[[Size], Size]
    stores: Callable[[Size, Size], Stores]
    taps: tuple[tuple[int, Size], ...] = ()


@dataclass(frozen=True)
class Panels:
    """A right operand of `batch` matrices. Each has `columns`, and sums over `taps` and then over `depth` elements.

    `index(batch, taps, element, column)` is the operand's own index, in which `element` goes along `axis`.
    """

    operand: Operand
    batch: Shape
    taps: Shape
    depth: Size
    columns: Size
    index: Callable[[Shape, Shape, Size, Size], Sequence[Size]]
    axis: int

    @staticmethod
    def of(contraction: Contraction) -> Panels:
        """The gates' columns take turns, so that a vector of sums holds all that the epilogue needs at once."""
        b, (depth, gates, width) = contraction.b, extents_of((contraction.channel, contraction.gate, contraction.n))

        def index(batch: Shape, taps: Shape, channel: Size, column: Size) -> Shape:
            return contraction.b_index(batch, (*taps, channel), column % gates, column // gates)

        return Panels(b.operand, extents_of(contraction.batch), contraction.window, depth, gates * width, index, b.axis)

    def arithmetics(self, left: DType, machine: Machine) -> list[Arithmetic]:
        """The fastest first. The last suits any values, as it must: layers of one shape share a timing."""
        right = self.operand
        general = arithmetic.fastest(left, right.dtype, machine, may_shift=right.is_constant)
        if general is not arithmetic.SHORTS or right.array is None:
            return [general] if general else []
        small = arithmetic.for_small_bytes(left, right.array, self.axis, machine)
        return [small, general] if small else [general]

    def gemm(self, terms: Terms, tile: Tile, stage: Stage) -> PackedGemm:
        kind, lead = tile.arithmetic, len(self.batch)
        words = sizes.ceil_div(self.depth, kind.group)
        shape = (*self.batch, tile.panels(self.columns), *self.taps, words, tile.width, kind.group)
        start = (*(axis.size for axis in terms.batch[len(terms.batch) - lead :]), *[0] * (len(shape) - lead))

        def source(*index: Size) -> tuple[Sequence[Size], Size]:
            panel, *taps, word, lane, part = index[lead:]
            element, column = word * kind.group + part, panel * tile.width + lane
            inside = sizes.less(element, self.depth) * sizes.less(column, self.columns)
            return self.index(index[:lead], tuple(taps), element, column), inside

        def column_sums(x: Tensor) -> Tensor:
            summed = [axis for axis in range(lead + 1, len(shape)) if axis != len(shape) - 2]
            return functions.reduce("add", functions.cast(arranged(x, shape, source), INT32), summed) * kind.left_shift

        def unshift(scope: Scope, _row: Size, column: Value, _start: int, total: Value) -> Value:
            sums = whole(self.operand.packed(column_sums))
            return total - scope.f.load(total.type, address(scope, sums.buffer, sums.at(start)).at(column, kind.word))

        packed = stage.arrange(self.operand, shape, source, kind.right)
        return PackedGemm(
            tile,
            terms.rows,
            self.columns,
            terms.words,
            terms.left,
            terms.left_offset,
            packed.buffer,
            packed.at(start),
            terms.stores,
            terms.taps,
            unshift if kind.left_shift else None,
        )
