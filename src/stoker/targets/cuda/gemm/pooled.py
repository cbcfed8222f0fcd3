"""A GEMM whose results are only reduced over runs of rows, as by a global pooling. They never reach memory.

A block takes tile after tile of one run, and keeps a running result in the accumulator's registers, so that its threads
meet only once. Where runs are short, a tile holds several. Where they are few, several blocks share each.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32, HALVES
from stoker.ir.operations import identity_of
from stoker.ir.sizes import Size
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, whole
from stoker.loops.contraction import axes_over, extents_of
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.nests import Nest, Store, count_of, parts_of, store
from stoker.loops.regions import Region
from stoker.loops.scalars import Accumulator, Apply, Checked, Load, Reduction, Scalar, Substitution, extent_of
from stoker.targets.cuda.blocks import program_index
from stoker.targets.cuda.gemm import cost_model, multistage
from stoker.targets.cuda.gemm.operands import Gemm
from stoker.targets.cuda.gemm.scheduler import along, lanes
from stoker.targets.cuda.gemm.tiles import Part, Tile
from stoker.targets.cuda.guards import fast_guard
from stoker.targets.cuda.nests import nest_candidates
from stoker.targets.cuda.operations import spell_operation
from stoker.targets.cuda.setting import Setting
from stoker.targets.cuda.source import Term
from stoker.targets.cuda.tiling import power_of_two

_SHAPES = ((64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 8), (64, 256, 8))
"""Rows, columns and warps. A thread holds two numbers for each result."""
_DEPTH_BYTES = 256
_MOST_OFFERED = 3
_SHORTEST_RUN = 16
_ROUNDING = 1e-2
"""Results that are not stored are not rounded to 16 bits either."""


@dataclass(frozen=True)
class _Pooling:
    """The GEMM's M is a run and a place in it. `terms` are reduced along the second, and `stores` take the result."""

    gemm: Gemm
    reduction: Reduction
    terms: Scalar
    stores: tuple[Store, ...]


def _pooling(gemm: Gemm, consumer: Region) -> _Pooling | None:
    if consumer.anchor or len(consumer.nests) != 1 or len(gemm.stores) != 1 or gemm.gates > 1:
        return None
    (nest,), (written,) = consumer.nests, gemm.stores
    if len(nest.reductions) != 1 or nest.columns or count_of(gemm.batch) != 1 or written.mask != 1:
        return None
    (reduction,), parts = nest.reductions, list(parts_of([*nest.stores, written]))
    reads = [part for part in parts if isinstance(part, Load) and part.buffer is written.buffer]
    if (
        len(reads) != 1
        or reads[0].mask != 1
        or reduction.dtype != FLOAT32
        or any(isinstance(x, Checked) for x in parts)
    ):
        return None
    columns = [axis for axis in nest.rows if scalars.stride_along(reads[0].offset, axis) == 1]
    outer, length = [axis for axis in nest.rows if axis not in columns], count_of(reduction.axes)
    if extents_of(columns) != (gemm.n_extent,) or count_of(outer) * length != count_of(gemm.m):
        return None
    m, (run, place) = axes_over((count_of(outer), length))
    inside = Substitution(dict(zip(gemm.m, sizes.unravel(run * length + place, extents_of(gemm.m)), strict=True)))
    index = (*sizes.unravel(run, extents_of(outer)), *sizes.unravel(place, extents_of(reduction.axes)), gemm.n.size)
    values = dict(zip((*outer, *reduction.axes, *columns), index, strict=True))
    if sizes.substitute(reads[0].offset, values) != inside.size(written.offset):
        return None
    value = inside.scalar(written.value)
    given: dict[Scalar, Scalar] = {reads[0]: value}
    if (
        isinstance(value, Apply)
        and value.op == "cast"
        and value.dtype in HALVES
        and value.arguments[0].dtype == FLOAT32
    ):
        given[scalars.convert(reads[0], FLOAT32)] = value.arguments[0]
    finishing = Substitution(values, {reduction: Accumulator(FLOAT32, (run, gemm.n.size))})
    return _Pooling(
        replace(
            gemm,
            kind="pooled",
            m=m,
            a=replace(gemm.a, element=inside.scalar(gemm.a.element)),
            stores=(written.substituted(inside),),
        ),
        reduction,
        Substitution(values, given).scalar(reduction.body),
        tuple(item.substituted(finishing) for item in nest.stores),
    )


def pooled_candidates(gemm: Gemm, consumer: Region, setting: Setting) -> Iterator[Candidate]:
    is_plain = gemm.arithmetic.on_tensor_cores and isinstance(gemm.b.element, Load) and not gemm.gathers
    pooling = _pooling(gemm, consumer) if is_plain else None
    if pooling is None:
        return
    work, gpu = cost_model.work_of(pooling.gemm, setting), setting.gpu
    runs, length = work.row_shape
    depth = max(power_of_two(work.k, _DEPTH_BYTES // work.itemsize // min(work.passes, 2)), gemm.arithmetic.least_k)
    work = replace(work, result_bytes=0, memory_bytes=sum(setting.hint(x.nbytes) for x in gemm.operands))
    found: list[tuple[float, Tile, int]] = []
    for (rows, columns, warps), stages in itertools.product(_SHAPES, (3, 2)):
        height = power_of_two(length, rows)
        tile = Tile(rows, columns, depth, warps, stages, box=(rows // height, height))
        resident = cost_model.resident_blocks(work, tile, gpu)
        if (
            length >= _SHORTEST_RUN
            and resident
            and columns < 2 * max(work.n, 64)
            and all(tile.box != x.box or tile.n != x.n for _, x, _ in found)
        ):
            blocks = -(-runs // tile.box[0]) * -(-work.n // columns)
            splits = max(min(min(resident, 8 // warps) * gpu.multiprocessors // blocks, length // height // 2), 1)
            found.append((cost_model.seconds(work, tile, gpu) + gpu.seconds_to_move(0) * (splits > 1), tile, splits))
    guard = fast_guard(
        [*pooling.gemm.stores, *consumer.nests[0].stores], [count_of(gemm.m), gemm.b.k_extent], gemm.operands
    )
    tolerance = _ROUNDING if gemm.stores[0].buffer.dtype in HALVES else 0.0
    for cost, tile, splits in sorted(found, key=lambda each: each[0])[:_MOST_OFFERED]:
        name = f"pooled {tile}{f' split {splits}' * (splits > 1)}{gemm.arithmetic.label}"
        workspace = extent_of(pooling.gemm.m[0]) * gemm.n_extent * splits * FLOAT32.itemsize * (splits > 1)
        yield Candidate(
            name, functools.partial(_launches, pooling, tile, splits, setting, guard), cost, guard, workspace, tolerance
        )


def _launches(pooling: _Pooling, tile: Tile, splits: int, setting: Setting, guard: Guard) -> list[Launch]:
    (run, _), n = pooling.gemm.m, pooling.gemm.n
    kernel, split, result = (
        _Kernel(pooling.gemm, tile, setting, guard),
        sizes.new_axis(splits),
        Accumulator(FLOAT32, (run.size, n.size)),
    )
    if splits == 1:
        return [kernel.pooled(pooling, split, pooling.stores)]
    partial = whole(Buffer(FLOAT32, (extent_of(run), splits, extent_of(n)), name="partial results"))
    offset = partial.at((run.size, split.size, n.size))
    combined = Reduction(FLOAT32, pooling.reduction.op, (split,), scalars.load(partial.buffer, offset))
    rows = tuple(axis for axis in (run, n) if extent_of(axis) != 1)
    last = Nest(rows, (), tuple(x.substituted(Substitution({}, {result: combined})) for x in pooling.stores))
    finishing = next(each for each in nest_candidates([last], setting.hints, setting.gpu) if each.workspace == 0)
    return [kernel.pooled(pooling, split, (store(partial.buffer, offset, result),)), *finishing.launches()]


class _Kernel(multistage.Kernel):
    def pooled(self, pooling: _Pooling, split: sizes.Symbol, stores: tuple[Store, ...]) -> Launch:
        gemm, tile, op = self._gemm, self._tile, pooling.reduction.op
        (run, place), (runs, height), scope = gemm.m, tile.box, self._scope
        counts: list[Size] = [
            sizes.ceil_div(extent_of(run), runs),
            extent_of(split),
            sizes.ceil_div(gemm.n_extent, tile.n),
        ]
        self._blocks, coords = sizes.product(counts), self._coords
        group, share, column = program_index(scope, counts)
        coords.first_column, first_run = (
            scope.block.value(f"{at} * {n}") for at, n in ((column, tile.n), (group, runs))
        )
        self._prefetch()
        self._writer.wait()
        nothing = scope.scalar(scalars.literal(identity_of(op, FLOAT32), FLOAT32))
        running = scope.block.variable(f"tl.broadcast_to({nothing}, {tile.m}, {tile.n})")
        steps = f"{share} * {height}, {scope.size(extent_of(place))}, {scope.size(extent_of(split) * height)}"
        self._scope = coords.scope = loop = scope.nested(f"for start in range({steps}):")
        coords.corner = [first_run, loop.block.value("tl.cast(start, tl.int32)")]
        results = coords.results(Part(0, tile.n))
        at = results.given(self._sums(self._coords))
        terms = at.scalar(pooling.terms)
        if inside := at.mask(results.axes - {gemm.n}):
            terms = at.emit("tl.where({}, {}, {})", inside, terms, nothing)
        loop.block.line(f"{running} = {spell_operation(op, FLOAT32).format(running, terms)}")

        reduced = f"tl.reduce({running}, 0, combine_{op}, keep_dims=True)"
        if runs > 1:
            reduced = f"tl.reduce({running}.reshape({runs}, {height}, {tile.n}), 1, combine_{op})"
        at = along(scope, run, f"{first_run} + {lanes(scope, runs, 0)}", runs)
        at = along(coords.on_columns(at, Part(0, tile.n)), split, share, 1)
        at.accumulator, at.approximable = Term(scope.block.value(reduced), frozenset({run, gemm.n})), frozenset()
        at.store_all(stores)
        return self._launch()
