"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker.errors import ModelError, UnsupportedError
from stoker.ir import control, functions, shaping, sizes
from stoker.ir.dtypes import BOOL, FLOATS
from stoker.ir.folding import MAX_HOST_ELEMENTS
from stoker.ir.graph import Node, Value
from stoker.ir.primitives import HostCall, RandomState
from stoker.ir.sizes import Size
from stoker.ir.trace import Trace, current
from stoker.onnx import forks
from stoker.onnx.axes import integer
from stoker.onnx.registry import onnx_op
from stoker.onnx.structures import (
    Absent,
    Body,
    Item,
    Listed,
    Stacked,
    describe,
    item_ranks,
    map_tensors,
    padded_to,
    stacked,
    tensors_of,
)

MOST_PEELED_ROUNDS = 8
"""A loop whose state changes its rank or kind has this many first rounds traced one by one."""


@onnx_op("If")
def if_node(condition: Value, *, then_branch: Body, else_branch: Body) -> list[Item]:
    return forks.branch(integer(condition), lambda: then_branch.trace([]), lambda: else_branch.trace([]))


@dataclass(frozen=True)
class Round:
    state: Sequence[Item]
    rows: Sequence[Value]
    again: Size = 1


Step = Callable[[Size, Sequence[Item]], Round]


class _StateChanges(Exception):
    """A round gives state of another form than it got. `widen` gives a first state that may suit all rounds."""

    def __init__(self, widen: Callable[[Sequence[Item]], list[Item]] | None = None) -> None:
        self.widen = widen


def repeat(step: Step, limit: Size, enter: Size, done: int, state: Sequence[Item]) -> list[Item]:
    """The last state and the stacked rows of the rounds from `done` on."""
    while True:
        try:
            return _as_loop(step, limit, enter, done, state)
        except _StateChanges as change:
            if change.widen is None:
                return _peeled(step, limit, enter, done, state)
            state = change.widen(state)


def _as_loop(step: Step, limit: Size, enter: Size, done: int, state: Sequence[Item]) -> list[Item]:
    initial = [x for item in state for x in tensors_of(item)]
    outer = sizes.symbols_of(size for x in initial for size in x.shape)

    def body(iteration: Size, carried: Sequence[Value]) -> control.Round:
        result = step(iteration + done, _refilled(state, carried))
        local = sizes.symbols_of([iteration, *(size for x in carried for size in x.shape)]) - outer
        local = local.union(*(node.primitive.defines for node in current().nodes))
        after = [
            _conformed(position, before, forks.joined(item), local)
            for position, (before, item) in enumerate(zip(state, result.state, strict=True))
        ]
        return control.Round([x for item in after for x in tensors_of(item)], result.rows, result.again)

    results = control.loop(body, initial, limit=limit if limit == control.FOREVER else limit - done, enter=enter)
    return [*_refilled(state, results), *results[len(initial) :]]


def _refilled(forms: Sequence[Item], values: Sequence[Value]) -> list[Item]:
    supply = iter(values)
    return [map_tensors(form, lambda _: next(supply)) for form in forms]


def _conformed(position: int, before: Item, after: Item, local: frozenset[sizes.Symbol]) -> Item:
    """What leaves a round, in the form in which it entered."""
    if isinstance(before, Value) and isinstance(after, Value) and before.rank == after.rank:
        return after
    if isinstance(before, Absent) and isinstance(after, Absent):
        return after
    if not isinstance(before, Listed | Stacked) or not isinstance(after, Listed | Stacked):
        raise _StateChanges
    if isinstance(before, Listed) and isinstance(after, Listed) and item_ranks(before) == item_ranks(after):
        return after
    ranks = {*item_ranks(before), *item_ranks(after)}
    if len(ranks) > 1:
        raise _StateChanges
    general = stacked(after, (0,) * min(ranks))
    if isinstance(before, Stacked) and general.ragged <= before.ragged:
        return general.with_ragged(before.ragged)
    shape = [size if local.isdisjoint(sizes.symbols_of([size])) else 0 for size in general.data.shape[1:]]

    def widen(state: Sequence[Item]) -> list[Item]:
        wider = before.with_ragged(general.ragged) if isinstance(before, Stacked) else stacked(before, shape)
        return [*state[:position], wider, *state[position + 1 :]]

    raise _StateChanges(widen)


def _peeled(step: Step, limit: Size, enter: Size, done: int, state: Sequence[Item]) -> list[Item]:
    if done == MOST_PEELED_ROUNDS:
        raise UnsupportedError(f"its state still changes in rank or kind after {MOST_PEELED_ROUNDS} rounds")
    rows: list[Value] = []

    def one_round_and_the_rest() -> list[Item]:
        first = step(done, state)
        rows.extend(first.rows)

        def the_rest(items: list[Item]) -> list[Item]:
            if first.again == 0 or sizes.at_most(limit, done + 1):
                return [*items, *(shaping.unsqueeze(row, 0) for row in first.rows)]
            rest = repeat(step, limit, first.again, done + 1, items)
            return [*rest[: len(state)], *forks.on_each_side(prepend, rest[len(state) :])]

        def prepend(stacks: list[Item]) -> list[Value]:
            pairs = zip(first.rows, tensors(stacks), strict=True)
            return [shaping.concat([shaping.unsqueeze(row, 0), stack], 0) for row, stack in pairs]

        return forks.on_each_side(the_rest, first.state)

    def no_round() -> list[Item]:
        return [
            *state,
            *(shaping.full([0, *(n if isinstance(n, int) else 0 for n in x.shape)], 0, x.dtype) for x in rows),
        ]

    runs = enter * sizes.less(done, limit)
    if forks.decided(runs) == 0:
        rows.extend(step(done, state).rows)
    return forks.branch(runs, one_round_and_the_rest, no_round)


def tensors(items: Sequence[Item]) -> list[Value]:
    found = []
    for item in map(forks.joined, items):
        if not isinstance(item, Value):
            raise UnsupportedError(f"its body gives {describe(item)} where a tensor is needed")
        found.append(item)
    return found


@onnx_op("Loop", structures=True)
def loop(trips: Value | int = control.FOREVER, enter: Value | int = 1, *state: Item, body: Body) -> list[Item]:
    if body.input_count != len(state) + 2 or body.output_count <= len(state):
        raise ModelError(
            f"it carries {len(state)} values; its body has {body.input_count} inputs and {body.output_count} outputs"
        )

    def step(iteration: Size, carried: Sequence[Item]) -> Round:
        number = shaping.from_sizes([iteration], (1,) * body.input_ranks[0])
        again, *results = body.trace([number, shaping.from_sizes([1], (1,) * body.input_ranks[1], BOOL), *carried])
        return Round(results[: len(state)], tensors(results[len(state) :]), integer(*tensors([again])))

    limit, enters = integer(trips), integer(enter)
    lists = [item for item in state if isinstance(item, Listed) and not item.items]
    if body.only_appends and len(lists) == len(state) and (collected := _collected(step, limit, enters, lists)):
        return collected
    return repeat(step, limit, enters, 0, state)


def _collected(step: Step, limit: Size, enter: Size, empty: Sequence[Listed]) -> list[Item] | None:
    """The sequences that a loop fills, as its stacked rows. Carrying them would copy them whole in every round.

    Rows need one shape. Where the items differ, a first loop finds their shapes, provided that this is little work.
    """
    ragged: list[frozenset[int]] = []

    def items_at(iteration: Size) -> tuple[list[Value], Size]:
        result = step(iteration, empty)
        return [x for item in result.state for x in tensors_of(item)], result.again

    def measure(iteration: Size, _: Sequence[Value]) -> control.Round:
        items, again = items_at(iteration)
        local = sizes.symbols_of([iteration]).union(*(node.primitive.defines for node in current().nodes))
        ragged[:] = [frozenset(at for at, n in enumerate(x.shape) if sizes.symbols_of([n]) & local) for x in items]
        return control.Round([], [shaping.from_sizes(x.shape) for x in items], again)

    with Trace(nested=True) as trial:
        shapes = control.loop(measure, [], limit=limit, enter=enter)
    is_light = all(_is_light(node) for x in shapes[:1] if x.primitive for node in x.primitive.bodies[0].nodes)
    if len(shapes) != len(empty) or (any(ragged) and not is_light):
        return None
    if any(ragged):
        current().adopt(trial)
    largest = [
        control.read_sizes(functions.maximum(functions.reduce("max", table, [0]), 0), low=0, high=sizes.LARGEST)
        if axes
        else ()
        for table, axes in zip(shapes, ragged, strict=True)
    ]

    def collect(iteration: Size, _: Sequence[Value]) -> control.Round:
        items, again = items_at(iteration)
        rows = [
            padded_to(x, [most[at] if at in axes else n for at, n in enumerate(x.shape)])
            for x, most, axes in zip(items, largest, ragged, strict=True)
        ]
        return control.Round([], rows, again)

    stacks = control.loop(collect, [], limit=limit, enter=enter)
    return [
        Stacked(data, shaping.with_shape(table, (data.shape[0], table.shape[1])) if axes else None, axes)
        for data, table, axes in zip(stacks, shapes, ragged, strict=True)
    ]


def _is_light(node: Node) -> bool:
    """Whether it only computes on sizes, and so gives the same again at next to no cost."""
    is_small = all(x.dtype not in FLOATS and sizes.at_most(x.count, MAX_HOST_ELEMENTS) for x in node.outputs)
    return is_small and not node.primitive.bodies and not isinstance(node.primitive, HostCall | RandomState)


def slice_at(x: Value, position: Size) -> Value:
    """`x[position]`, which must exist."""
    return shaping.view(x, x.shape[1:], lambda *at: (position, *at))


def _scan(body: Body, state: Sequence[Value], inputs: Sequence[Value], backward: Sequence[int]) -> list[Value]:
    length = inputs[0].shape[0]
    if body.input_count != len(state) + len(inputs):
        raise ModelError(f"it has {len(state) + len(inputs)} inputs, and its body has {body.input_count}")
    inputs = [shaping.with_shape(x, (length, *x.shape[1:])) for x in inputs]
    inputs = [shaping.flip(x, 0) if flag else x for x, flag in zip(inputs, backward or [0] * len(inputs), strict=True)]

    def step(iteration: Size, carried: Sequence[Item]) -> Round:
        results = body.trace([*carried, *(slice_at(x, iteration) for x in inputs)])
        return Round(results[: len(state)], tensors(results[len(state) :]))

    return tensors(repeat(step, length, 1, 0, state))


@onnx_op("Scan", since=9)
def scan(
    *operands: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    state, inputs = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    moved = [
        shaping.move_axis(x, axis, 0) for x, axis in zip(inputs, scan_input_axes or [0] * len(inputs), strict=True)
    ]
    results = _scan(body, state, moved, scan_input_directions)
    for at, backward in enumerate(scan_output_directions, len(state)):
        results[at] = shaping.flip(results[at], 0) if backward else results[at]
    for at, axis in enumerate(scan_output_axes, len(state)):
        results[at] = shaping.move_axis(results[at], 0, axis)
    return results


@onnx_op("Scan", since=8, before=9)
def scan_each_of_batch(
    lengths: Value | None = None, *operands: Value, body: Body, num_scan_inputs: int, directions: Sequence[int] = ()
) -> tuple[Value, ...]:
    batch, longest = operands[-1].shape[:2]
    operands = tuple(shaping.with_shape(x, (batch, *x.shape[1:])) for x in operands)
    carried = len(operands) - num_scan_inputs

    def one(row: Size, _: Sequence[Value]) -> control.Round:
        own = [slice_at(x, row) for x in operands]
        length = longest if lengths is None else integer(slice_at(shaping.with_shape(lengths, (batch,)), row))
        inputs = [shaping.narrow(x, 0, 0, sizes.clamp(length, 0, x.shape[0])) for x in own[carried:]]
        results = _scan(body, own[:carried], inputs, directions)
        return control.Round(
            [], [*results[:carried], *(padded_to(x, (longest, *x.shape[1:])) for x in results[carried:])]
        )

    return control.loop(one, [], limit=batch)
