"""Nests whose reductions the lanes of a block share: softmax, normalisations, sums and arg-extremes.

A row that fits the block is loaded once, because every pass over it spells the same loads. A longer one is looped over.
Where rows are few and long, several blocks share each: a kernel for each long reduction stores their partial results,
which later kernels combine in a fixed order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from stoker.ir import sizes
from stoker.ir.dtypes import BOOL
from stoker.ir.operations import identity_of
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Launch
from stoker.loops.nests import Nest, count_of, store
from stoker.loops.scalars import Accumulator, Reduction
from stoker.targets.cuda.blocks import flattened, lanes, program_index
from stoker.targets.cuda.operations import approximable_parts, spell_operation
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.source import Term
from stoker.targets.cuda.tiling import ReductionTiling, power_of_two
from stoker.targets.cuda.writer import KernelWriter


def partial_buffers(nest: Nest, tiling: ReductionTiling) -> dict[Reduction, Buffer]:
    """Where the blocks that share a row leave their results."""
    return {
        reduction: Buffer(reduction.dtype, (count_of(nest.rows), tiling.splits))
        for reduction in nest.reductions
        if tiling.splits > 1 and not _fits(count_of(reduction.axes), tiling)
    }


def write_reduction(new_writer: Callable[[], KernelWriter], nest: Nest, tiling: ReductionTiling) -> list[Launch]:
    partials = partial_buffers(nest, tiling)
    launches = [
        _ReductionKernel(new_writer(), nest, tiling, partials, tiling.splits).partial(each) for each in partials
    ]
    splits = 1 if _fits(count_of(nest.columns), tiling) else tiling.splits
    return [*launches, _ReductionKernel(new_writer(), nest, tiling, partials, splits).final()]


def _fits(count: Size, tiling: ReductionTiling) -> bool:
    return sizes.at_most(count, tiling.width)


class _ReductionKernel:
    def __init__(
        self,
        writer: KernelWriter,
        nest: Nest,
        tiling: ReductionTiling,
        partials: Mapping[Reduction, Buffer],
        splits: int,
    ) -> None:
        self._writer, self._nest, self._tiling, self._partials, self._splits = writer, nest, tiling, partials, splits
        scope = writer.body
        scope.approximable = approximable_parts(nest.stores)
        self._grid = sizes.ceil_div(count_of(nest.rows), tiling.rows), splits
        last = f"{scope.size(sizes.product(self._grid) - 1)} - " if tiling.backwards else ""
        group, self._split = program_index(scope, self._grid, f"({last}tl.program_id(0))")
        positions = scope.block.value(f"{group} * {tiling.rows} + {lanes(scope, tiling.rows, 0, 2)}")
        self._scope, self._row = flattened(scope, nest.rows, positions, tiling.rows)
        self._rows = Term(positions, frozenset({self._row}))

    def partial(self, reduction: Reduction) -> Launch:
        self._supply([part for part in scalars.walk([reduction.body]) if isinstance(part, Reduction)])
        split = sizes.new_axis(self._splits)
        scope = self._scope.where({})
        scope.accumulator = self._reduce(reduction, self._splits)
        scope.bind(split, self._split, in_range=True)
        offset = self._row.size * self._splits + split.size
        scope.store(store(self._partials[reduction], offset, Accumulator(reduction.dtype, ())))
        return self._launch()

    def final(self) -> Launch:
        self._supply(self._nest.reductions)
        columns, stores = self._nest.columns, self._nest.stores
        of_rows = [
            x for x in stores if scalars.symbols_behind([x.offset, x.mask]).union(x.value.symbols).isdisjoint(columns)
        ]
        scope = self._along(columns, self._splits)[0] if columns else self._scope
        scope.store_all([each for each in stores if each not in of_rows])
        self._scope.store_all(of_rows)
        return self._launch()

    def _launch(self) -> Launch:
        return self._writer.launch((sizes.product(self._grid),), warps=self._tiling.warps, contracts=False)

    def _supply(self, reductions: Sequence[Reduction]) -> None:
        for reduction in reductions:
            whole = reduction
            if reduction in self._partials:
                split = sizes.new_axis(self._tiling.splits)
                part = scalars.load(self._partials[reduction], self._row.size * self._tiling.splits + split.size)
                whole = Reduction(reduction.dtype, reduction.op, (split,), part)
            self._scope.give(reduction, self._reduce(whole, 1))

    def _along(self, axes: Sequence[Symbol], splits: int) -> tuple[Scope, Term]:
        """A scope that visits this block's share of the axes, and the positions that it is at."""
        scope, count = self._scope, count_of(axes)
        width = power_of_two(sizes.bounds(count)[1], self._tiling.width)
        positions = lanes(scope, width, 1, 2)
        if _fits(count, self._tiling):
            # Only a loop skips the block when the count is 0.
            step = width if count == width else None
        else:
            first = f"{self._split} * {width}" if splits > 1 else "0"
            scope = scope.nested(f"for start in range({first}, {scope.size(count)}, {width * splits}):")
            positions, step = scope.block.value(f"start + {positions}"), width
        scope, flat = flattened(scope, axes, positions, step)
        return scope, Term(positions, frozenset({flat}))

    def _reduce(self, reduction: Reduction, splits: int) -> Term:
        outer, count = self._scope, count_of(reduction.axes)
        identity = outer.scalar(scalars.literal(identity_of(reduction.op, reduction.dtype), reduction.dtype))
        if count == 0:
            return identity
        total = None
        if not _fits(count, self._tiling):
            total = outer.block.variable(f"tl.broadcast_to({identity}, {self._tiling.rows}, {self._tiling.width})")
        scope, positions = self._along(reduction.axes, splits)
        terms = scope.scalar(reduction.body)
        if inside := scope.mask(positions.axes):
            terms = scope.emit("tl.where({}, {}, {})", inside, terms, identity)
        if total is None:
            total = scope.spread(scope.spread(terms, positions), self._rows).text
        else:
            scope.block.line(f"{total} = {spell_operation(reduction.op, reduction.dtype).format(total, terms)}")
        widened, narrowed = (".to(tl.int32)", " != 0") if reduction.dtype == BOOL else ("", "")
        text = f"tl.reduce({total}{widened}, 1, combine_{reduction.op}, keep_dims=True){narrowed}"
        return Term(outer.block.value(text), self._rows.axes)
