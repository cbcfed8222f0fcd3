"""Rendering a nest as one kernel."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from stoker.ir import sizes
from stoker.ir.operations import identity_of
from stoker.ir.sizes import Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Launch
from stoker.loops.nests import Nest, Store, count_of
from stoker.loops.scalars import Load, Reduction, Scalar, Substitution, extent_of
from stoker.native import I32, Machine, Value, Variable
from stoker.targets.cpu import operations
from stoker.targets.cpu.axes import recut
from stoker.targets.cpu.elements import register_type
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.schedule import Loop, Schedule, direct_parts, is_costly, rereads, schedule
from stoker.targets.cpu.scope import Scope, roots_of


def render_nest(nest: Nest, machine: Machine, hints: Mapping[Symbol, int], *, runs_once: bool = False) -> list[Launch]:
    """The nest's launch, or none if it is known to be empty."""
    points = count_of(nest.rows + nest.columns)
    if points == 0:
        return []
    nest, kept_terms = _keep_costly_terms(recut(nest))
    plan = schedule(nest, machine, hints, runs_once=runs_once)
    writer = KernelWriter(machine, "nest")
    written = {item.buffer for item in nest.stores if nest.ordered}
    body = _Body(roots_of(nest.stores), lambda scope, _: scope.store(nest.stores), plan.repeatable, written)
    _run_tasks(_NestScope(writer, plan.reductions, kept_terms), plan, body)
    tasks = sizes.ceil_div(sizes.product(loop.steps for loop in plan.shared), plan.grain)
    # Loads are moved out of loops, which is safe only if the loops run.
    return [writer.launch(sizes.select(sizes.less(0, points), tasks, 0), quick=plan.is_tiny)]


def _keep_costly_terms(nest: Nest) -> tuple[Nest, dict[Reduction, Store]]:
    """Where the columns need a reduction's costly terms again, as a softmax's do, they read them back from the result.

    Returns the new nest, and the store with which that reduction must leave each term there.
    """
    (item, *others), reductions = nest.stores, nest.reductions
    if others or item.mask != 1 or rereads(nest) or not nest.columns:
        return nest, {}
    for reduction in reductions:
        term = reduction.body
        fits = reduction.axes == nest.columns and term.dtype == item.value.dtype and term.symbols >= set(nest.rows)
        if fits and is_costly(term) and term in direct_parts([item.value]):
            replacements: dict[Scalar, Scalar] = {each: each for each in reductions}
            replacements[term] = Load(term.dtype, item.buffer, item.offset, 1)
            stores = (item.substituted(Substitution({}, replacements)),)
            return replace(nest, stores=stores), {reduction: replace(item, value=term)}
    return nest, {}


@dataclass(frozen=True)
class _Body:
    """What the innermost loop does, and the scalars that it needs for that.

    If it is `repeatable`, a loop's last vector is moved back to end where the axis ends, which spares the code for a
    tail. `run` is then told how many of the vector's first lanes it has seen before.
    """

    roots: Sequence[Scalar]
    run: Callable[[Scope, Value | None], None]
    repeatable: bool
    written: Collection[Buffer] = ()


def _run_tasks(scope: Scope, plan: Schedule, body: _Body) -> None:
    f, writer = scope.f, scope.writer
    if not plan.shared:
        _run_loops(scope, plan.private, body)
        return
    *outer, last = plan.shared
    scope.hoist(body.roots, {loop.axis for loop in plan.shared + plan.private}, body.written)
    grain, steps = writer.argument(plan.grain), writer.argument(last.steps)
    begin = writer.begin * grain
    end = f.minimum(writer.end * grain, writer.argument(sizes.product(loop.steps for loop in plan.shared)))

    def run_line(line: Scope, first: Value, stop: Value) -> None:
        limit = f.minimum(stop * last.step, scope.size(extent_of(last.axis)))
        _run_loops(line, (last, *plan.private), body, (first * last.step, limit))

    if not outer:
        run_line(scope, begin, end)
        return
    with f.loop(begin // steps, (end - 1) // steps + 1) as line:
        rest, position = line, {}
        for loop in outer[:0:-1]:
            extent = writer.argument(loop.steps)
            rest, position[loop.axis] = rest // extent, rest % extent
        position[outer[0].axis] = rest
        run_line(scope.at(position), f.maximum(begin - line * steps, 0), end - line * steps)


def _run_loops(
    scope: Scope, loops: Sequence[Loop], body: _Body, span: tuple[Value, Value] | None = None, seen: Value | None = None
) -> None:
    """`span` limits the first loop to some of its steps."""
    if not loops:
        body.run(scope, seen)
        return
    f, (loop, *inner) = scope.f, loops
    scope.hoist(body.roots, {each.axis for each in loops}, body.written)
    extent = extent_of(loop.axis)
    length = scope.size(extent)
    start, stop = span or (f.value(0), length)
    for width in (*loop.widths, 1):
        divides = sizes.known_multiple(extent) % width == 0
        overlaps = not divides and body.repeatable and width == loop.widths[-1]
        finishes = divides or (overlaps and sizes.at_most(width, extent))
        if finishes:
            limit = stop
        else:
            limit = f.select(length >= width, stop, 0) if overlaps else f.minimum(stop, length & -width)
        with f.loop(start, limit, width) as wanted:
            first = f.minimum(wanted, length - width) if overlaps else wanted
            point = scope.at({loop.axis: first}, along=loop.axis, lanes=width)
            _run_loops(point, inner, body, seen=wanted - first if overlaps else seen)
        if finishes:
            return
        start = f.maximum(start, limit)


class _NestScope(Scope):
    def __init__(
        self,
        writer: KernelWriter,
        reductions: Mapping[Reduction, tuple[Loop, ...]],
        kept_terms: Mapping[Reduction, Store],
    ) -> None:
        super().__init__(writer)
        self._reductions = reductions
        self._kept_terms = kept_terms

    def _reduce(self, reduction: Reduction) -> Value:
        f, loops = self.f, self._reductions[reduction]
        identity = f.constant(identity_of(reduction.op, reduction.dtype), register_type(reduction.dtype))
        across_rows = self.along in reduction.symbols
        widths = (self.lanes,) if across_rows else (*(width for loop in loops for width in loop.widths), 1)
        totals = {width: f.variable(identity.splat(width)) for width in widths}
        used: dict[int, Variable] = {}

        def accumulate(scope: Scope, seen: Value | None) -> None:
            width = scope.lanes if across_rows or scope.along in reduction.axes else 1
            term = scope.value(reduction.body)
            if reduction in self._kept_terms:
                scope.store([self._kept_terms[reduction]])
            if seen is not None and reduction.op in ("add", "mul"):
                term = f.select(f.lane_numbers(I32.vector(width)) < seen.cast(I32), identity, term)
            total = used[width] = totals[width]
            total.value = operations.apply(f, reduction.op, term, total.value)

        # Other reductions come first, since their results are needed beyond the branch below.
        for part in self._reductions:
            if part is reduction:
                break
            if part.symbols <= reduction.symbols:
                self.value(part)
        with f.when(self.size(count_of(reduction.axes)) > 0):
            _run_loops(self.at({}), loops, _Body([reduction.body], accumulate, repeatable=True))
        if across_rows:
            return totals[self.lanes].value
        return self._combine(reduction.op, [total.value for total in used.values()])

    def _combine(self, op: str, totals: Sequence[Value]) -> Value:
        """Folds vectors, widest first, into one scalar."""
        f, (result, *narrower) = self.f, totals
        while (half := result.type.lanes // 2) > 0:
            result = operations.apply(f, op, *(f.shuffle(result, result, range(at, at + half)) for at in (0, half)))
            if narrower and narrower[0].type.lanes == half:
                result = operations.apply(f, op, result, narrower.pop(0))
        return result
