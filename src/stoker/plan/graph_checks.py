"""Making a stranger's graph safe to compile.

Kernels take a graph at its word: that a view stays in range, say, or that a reshape keeps the number of elements. Here
each such promise is proved, or refuted, or left as a check for the run.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from stoker.ir import primitives as p
from stoker.ir import shaping, sizes
from stoker.ir.dtypes import INT64
from stoker.ir.graph import Model, Node, TensorType, Value
from stoker.ir.sizes import Shape, Size, equal, less_equal
from stoker.ir.trace import emit, retrace
from stoker.ir.verify import InvalidGraphError

_BROKEN = "the engine's graph contradicts itself"


def with_promises_checked(model: Model) -> Model:
    for value in model.graph.inputs:
        if not all(0 <= n <= sizes.LARGEST if isinstance(n, int) else _is_axis(n) for n in value.shape):
            raise InvalidGraphError("an input has an impossible shape")
    return dataclasses.replace(model, graph=retrace(model.graph, _visit, fold=False))


def _is_axis(extent: Size) -> bool:
    symbol = sizes.as_symbol(extent)
    return symbol is not None and symbol.low >= 0 and symbol.below is None and symbol not in p.AXES


def _visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
    primitive = node.primitive
    if any(symbol.below is not None for symbol in primitive.defines):
        raise InvalidGraphError("a size has a bound that cannot be checked")
    extents = [extent for value in node.outputs for extent in value.shape]
    known = [
        less_equal(0, n) * less_equal(n, sizes.LARGEST) for n in extents if isinstance(n, int) or not primitive.bodies
    ]
    for condition in (*known, *_promises(node)):
        if condition == 0:
            raise InvalidGraphError(f"{type(primitive).__name__} does not fit its operands")
        shaping.require(condition, _BROKEN)
    return [emit(_clamped(primitive, inputs[0].shape), *inputs)] if isinstance(primitive, p.View) else None


def _clamped(view: p.View, source: Shape) -> p.View:
    positions = view.at([sizes.new_axis(extent).size for extent in view.shape])
    index = (
        formula if sizes.within(position, extent) else sizes.clamp(formula, 0, extent - 1)
        for formula, position, extent in zip(view.index, positions, source, strict=True)
    )
    return p.View(view.shape, tuple(index))


def _same(first: Sequence[Size], second: Sequence[Size]) -> Size:
    return sizes.product(map(equal, first, second)) if len(first) == len(second) else 0


def _broadcasts(shape: Shape, to: Shape) -> Size:
    return 1 if not shape else _same([n if m == 1 else m for m, n in zip(shape, to, strict=True)], to)


def _fits(declared: TensorType, actual: Value, varying: Sequence[sizes.Symbol], holds: Size = 1) -> Size:
    """Whether a body's value has the declared type, but for axes that the If or Loop measures."""
    pairs = [pair for pair in zip(declared.shape, actual.shape, strict=True) if sizes.as_symbol(pair[0]) not in varying]
    agree = sizes.product(equal(*pair) for pair in pairs)
    return sizes.either(agree, 1 - holds) if declared.dtype == actual.dtype else 0


def _promises(node: Node) -> Iterator[Size]:
    shapes, dtypes = [value.shape for value in node.inputs], [value.dtype for value in node.inputs]
    result = node.outputs[0].shape if node.outputs else ()
    match node.primitive:
        case p.Sizes(elements):
            yield equal(len(elements), sizes.product(result))
        case p.View():
            yield sizes.either(less_equal(1, sizes.product(shapes[0])), equal(sizes.product(result), 0))
        case p.Reshape():
            yield equal(sizes.product(shapes[0]), sizes.product(result))
        case p.Pad():
            yield int(shapes[1] == () and dtypes[0] == dtypes[1])
        case p.Concat(axis):
            yield int(axis >= 0 and len(set(dtypes)) == 1)
            yield from (_same(shaping.with_extent(shape, axis, result[axis]), result) for shape in shapes)
        case p.Scatter():
            yield int(dtypes == [dtypes[0]] * 2 + [INT64] * len(result))
            p.Map("add", INT64).infer(*(value.type for value in node.inputs[1:]))
        case p.Reduce(_, axes):
            yield int(all(0 <= axis < len(result) for axis in axes))
        case p.PrefixScan():
            yield int(list(map(len, shapes)) == [2])
        case p.Sort(count):
            yield less_equal(count, shapes[0][1]) * (len(shapes[0]) == 2)
        case p.NMS():
            yield int([dtype.name for dtype in dtypes] == ["float32"] * 4 and list(map(len, shapes)) == [3, 3, 0, 0])
            yield _same(shapes[0], (shapes[1][0], shapes[1][2], 4))
        case p.Conv(strides, dilations, before, after, groups):
            yield int(min(*strides, *dilations, groups) >= 1)
            yield int({len(each) + 2 for each in (strides, dilations, before, after)} == set(map(len, shapes)))
            yield _same((shapes[0][1], shapes[1][0] % groups), (shapes[1][1] * groups, 0))
        case p.Attention():
            q, k, v, *terms = shapes
            yield _same((*k, *v[:3]), (q[0], k[1], k[2], q[3], *k[:3])) * (len(q) == len(v) == 4)
            yield sizes.either(equal(q[1], 0), less_equal(1, k[1]) * equal(q[1] % sizes.maximum(k[1], 1), 0))
            yield from (_broadcasts(shape, (*q[:3], k[2])) for shape in terms)
        case p.ReadSizes(symbols):
            yield equal(sizes.product(shapes[0]), len(symbols)) * (dtypes == [INT64])
        case p.If(condition, then, otherwise, types, symbols):
            for body, taken in ((then, condition), (otherwise, 1 - condition)):
                yield from (_fits(*pair, symbols, taken) for pair in zip(types, body.outputs, strict=True))
        case p.Loop(body=body, symbols=symbols):
            for declared, first, later in zip(body.inputs, node.inputs, body.outputs[: len(shapes)], strict=True):
                yield _fits(declared.type, first, symbols) * _fits(declared.type, later, symbols)
