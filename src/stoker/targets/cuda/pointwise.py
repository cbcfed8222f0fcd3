"""Nests in which each lane has a point of its own: pointwise work, transposes, small windows and ordered nests."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from stoker.ir import sizes
from stoker.ir.dtypes import FLOATS
from stoker.ir.operations import identity_of
from stoker.ir.sizes import Size
from stoker.loops import scalars
from stoker.loops.kernels import Launch
from stoker.loops.nests import Nest, count_of
from stoker.loops.scalars import Apply, Reduction, extent_of
from stoker.targets.cuda.blocks import flattened, lanes, program_index
from stoker.targets.cuda.operations import approximable_parts, spell_operation
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.source import Term
from stoker.targets.cuda.tiling import MOST_UNROLLED, PointwiseTiling
from stoker.targets.cuda.writer import KernelWriter


def write_pointwise(writer: KernelWriter, nest: Nest, tiling: PointwiseTiling) -> Launch:
    _write(writer.body, nest, tiling, "tl.program_id(0)")
    return writer.launch((sizes.product(_block_counts(tiling)),), warps=tiling.warps, contracts=False)


def write_side_by_side(writer: KernelWriter, nests: Sequence[Nest], tilings: Sequence[PointwiseTiling]) -> Launch:
    """One kernel, in which each nest has a range of the blocks."""
    body, ends = writer.body, list(sizes.running_totals(sizes.product(_block_counts(each)) for each in tilings))
    for nest, tiling, start, stop in zip(nests, tilings, ends, ends[1:], strict=False):
        block = body.block.value(f"tl.program_id(0) - {body.size(start)}")
        _write(body.nested(f"if ({block} >= 0) & ({block} < {body.size(stop - start)}):"), nest, tiling, block)
    return writer.launch((ends[-1],), warps=min(each.warps for each in tilings), contracts=False)


def _block_counts(tiling: PointwiseTiling) -> list[Size]:
    return [sizes.ceil_div(count_of(group), step) for group, step in zip(tiling.groups, tiling.block, strict=True)]


def _write(scope: Scope, nest: Nest, tiling: PointwiseTiling, block: str) -> None:
    scope.approximable, counts = approximable_parts(nest.stores), _block_counts(tiling)
    positions = []
    for dimension, (number, step) in enumerate(zip(program_index(scope, counts, block), tiling.block, strict=True)):
        text = scope.block.value(f"{number} * {step} + {lanes(scope, step, dimension, len(counts))}")
        scope, flat = flattened(scope, tiling.groups[dimension], text, step)
        positions.append(Term(text, frozenset({flat})))
    for reduction in nest.reductions:
        taps = count_of(reduction.axes)
        is_small = isinstance(taps, int) and taps <= MOST_UNROLLED
        scope.give(reduction, _unrolled(scope, reduction) if is_small else looped(scope, reduction, positions))
    if nest.ordered:
        scope = _one_by_one(scope, nest)
    scope.store_all(nest.stores)
    if nest.ordered:
        # The thread that loads an element next may not be the one that stored it.
        scope.block.line("tl.debug_barrier()")


def _one_by_one(scope: Scope, over: Nest | Reduction) -> Scope:
    axes = over.columns if isinstance(over, Nest) else over.axes
    loop = scope.nested(f"for step in range({scope.size(count_of(axes))}):")
    return flattened(loop, axes, loop.block.value(f"tl.cast(step, {scope.parameters.index_type})"), 1)[0]


def _identity(scope: Scope, reduction: Reduction) -> Term:
    return scope.scalar(scalars.literal(identity_of(reduction.op, reduction.dtype), reduction.dtype))


def _unrolled(scope: Scope, reduction: Reduction) -> Term:
    body, extents = reduction.body, sizes.static(map(extent_of, reduction.axes)) or (0,)
    sums_products = reduction.op == "add" and body.dtype in FLOATS and isinstance(body, Apply) and body.op == "mul"
    total = None
    for tap in itertools.product(*map(range, extents)):
        at = scope.where(dict(zip(reduction.axes, tap, strict=True)))
        if total is None:
            total = at.scalar(body)
        elif sums_products:
            total = scope.emit("multiply_add({}, {}, {})", *map(at.scalar, body.operands), total)
        else:
            total = scope.emit(spell_operation(reduction.op, reduction.dtype), total, at.scalar(body))
    return total or _identity(scope, reduction)


def looped(scope: Scope, reduction: Reduction, positions: list[Term]) -> Term:
    start = _identity(scope, reduction)
    for position in positions:
        start = scope.spread(start, position)
    total = Term(scope.block.variable(start.text), start.axes)
    loop = _one_by_one(scope, reduction)
    combined = spell_operation(reduction.op, reduction.dtype).format(total, loop.scalar(reduction.body))
    loop.block.line(f"{total} = {combined}")
    return total
