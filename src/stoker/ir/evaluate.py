"""The meaning of each primitive, in NumPy. It folds constants and checks kernels; it never runs an engine."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from stoker.ir import floats, sizes
from stoker.ir import primitives as p
from stoker.ir.dtypes import INT64, Array, working_dtype
from stoker.ir.graph import Graph, Primitive, TensorType, Value
from stoker.ir.operations import OPERATIONS, compute, identity_of
from stoker.ir.sizes import Size, Symbol
from stoker.runtime.abi import DLA_RUN, DLA_VERDICT

Bindings: TypeAlias = dict[Symbol, int]


class EvaluationError(Exception):
    """A check failed, an index was out of range, or a symbol had no value."""


def evaluate(graph: Graph, inputs: Sequence[Array], bindings: Mapping[Symbol, int] | None = None) -> list[Array]:
    """Run a graph. Symbols that are whole axes of its inputs take their values from the arrays."""
    return _run(graph, inputs, dict(bindings or {}), {})


def _run(graph: Graph, inputs: Sequence[Array], bindings: Bindings, arrays: dict[Value, Array]) -> list[Array]:
    def read(values: Sequence[Value]) -> list[Array]:
        return [arrays[value] if value.array is None else value.array for value in values]

    _bind([value.type for value in graph.inputs], inputs, bindings)
    arrays.update(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        primitive = node.primitive
        if isinstance(primitive, p.If):
            body = primitive.then if _number(primitive.condition, bindings) else primitive.otherwise
            results = _run(body, [], bindings, arrays)
            _bind(primitive.types, results, bindings)
        elif isinstance(primitive, p.Loop):
            results = _loop(primitive, read(node.inputs), bindings, arrays)
        else:
            results = evaluate_primitive(primitive, read(node.inputs), bindings)
        arrays.update(zip(node.outputs, results, strict=True))
    return read(graph.outputs)


def _bind(types: Sequence[TensorType], arrays: Sequence[Array], bindings: Bindings) -> None:
    for type_, array in zip(types, arrays, strict=True):
        for size, extent in zip(type_.shape, array.shape, strict=True):
            if symbol := sizes.as_symbol(size):
                bindings[symbol] = extent


def _loop(loop: p.Loop, carried: list[Array], bindings: Bindings, arrays: dict[Value, Array]) -> list[Array]:
    bindings.update(dict.fromkeys(loop.defines, 0))
    rounds: list[list[Array]] = []
    going = _number(loop.enter, bindings)
    while going and len(rounds) < _number(loop.limit, bindings):
        results = _run(loop.body, carried, bindings, arrays)
        carried = results[: len(carried)]
        rounds.append(results[len(carried) :])
        going = _number(loop.again, bindings)
        bindings[loop.iteration] = len(rounds)
    _bind([value.type for value in loop.body.inputs], carried, bindings)
    stacked = [
        np.array([row[column] for row in rounds], value.dtype).reshape(len(rounds), *_numbers(value.shape, bindings))
        for column, value in enumerate(loop.body.outputs[len(carried) :])
    ]
    return carried + stacked


def _number(size: Size, bindings: Bindings) -> int:
    result = sizes.substitute(size, bindings)
    if not isinstance(result, int):
        raise EvaluationError(f"{result} has no value")
    return result


def _numbers(shape: Sequence[Size], bindings: Bindings) -> tuple[int, ...]:
    return tuple(_number(size, bindings) for size in shape)


_ON_GRIDS: dict[str, Callable[..., Any]] = {
    "//": np.floor_divide,
    "%": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "<": np.less,
    "==": np.equal,
    "select": np.where,
    "group": np.asarray,
    **{op: np.vectorize(lambda *bits, op=op: floats.compute(op, *map(int, bits))) for op in floats.OPERATIONS},
}


def evaluate_size(formula: Size, value_of: Callable[[Symbol], Array | int]) -> Array:
    """A size whose symbols stand for arrays that broadcast."""
    known: dict[sizes.Atom, Any] = {}

    def of_size(size: Size) -> Any:
        terms = sizes.terms_of(size)
        return sum(functools.reduce(np.multiply, map(known.__getitem__, atoms), factor) for atoms, factor in terms)

    with np.errstate(all="ignore"):
        for atom in sizes.atoms_under([formula]):
            if isinstance(atom, sizes.Operation):
                known[atom] = np.asarray(_ON_GRIDS[atom.op](*map(of_size, atom.operands)), INT64)
            elif isinstance(atom, Symbol):
                known[atom] = value_of(atom)
        return np.asarray(of_size(formula), INT64)


def _over_grid(formula: Size, shape: Sequence[int], bindings: Bindings) -> Array:
    """A formula of `AXES` at every position of `shape`, as an array that broadcasts to it."""
    grid = dict(zip(p.AXES, np.indices(shape, INT64, sparse=True), strict=False))
    return evaluate_size(formula, lambda symbol: grid[symbol] if symbol in grid else _number(symbol.size, bindings))


def _view(view: p.View, x: Array, bindings: Bindings) -> Array:
    shape = _numbers(view.shape, bindings)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    index = [sizes.substitute(formula, bindings) for formula in view.index]
    lines = [line for formula in index if (line := sizes.as_affine(formula, p.AXES[: len(shape)])) is not None]
    if len(lines) < len(index) or x.dtype == object:
        positions = tuple(_over_grid(formula, shape, bindings) for formula in index)
        if any(at.min() < 0 or at.max() >= extent for at, extent in zip(positions, x.shape, strict=True)):
            raise EvaluationError("a view leaves its operand")
        return np.broadcast_to(np.asarray(x[positions], x.dtype), shape)
    starts = _numbers([start for start, _ in lines], bindings)
    steps = np.array([_numbers(row, bindings) for _, row in lines], INT64).reshape(len(lines), len(shape))
    reach = steps * (np.array(shape, INT64) - 1)
    if np.any(starts + reach.clip(max=0).sum(1) < 0) or np.any(starts + reach.clip(min=0).sum(1) >= x.shape):
        raise EvaluationError("a view leaves its operand")
    # Plain integers stand in for the element type, since not every type survives `as_strided`.
    onwards: tuple[Any, ...] = (*(slice(start, None) for start in starts), ...)
    corner = x[onwards].view(f"u{x.itemsize}")
    strides = tuple(np.array(x.strides, INT64) @ steps)
    return np.lib.stride_tricks.as_strided(corner, shape, strides, writeable=False).view(x.dtype)


def _pad(x: Array, fill: Array, before: Sequence[int], after: Sequence[int]) -> Array:
    shape = [max(sum(parts), 0) for parts in zip(x.shape, before, after, strict=True)]
    result = np.empty(shape, x.dtype)
    result[...] = fill
    spans = [(max(-at, 0), min(old, new - at), at) for old, new, at in zip(x.shape, shape, before, strict=True)]
    if all(start < stop for start, stop, _ in spans):
        result[tuple(slice(a + at, b + at) for a, b, at in spans)] = x[tuple(slice(a, b) for a, b, _ in spans)]
    return result


def _checked(shape: Sequence[int], indices: Sequence[Array]) -> tuple[Array, ...]:
    indices = np.broadcast_arrays(*indices)
    for extent, index in zip(shape, indices, strict=True):
        if np.any((index < -extent) | (index >= extent)):
            raise EvaluationError("an index is out of range")
    return tuple(indices)


def _scatter(op: str, x: Array, updates: Array, *indices: Array) -> Array:
    result = x.copy()
    updates, *spread = np.broadcast_arrays(updates, *indices)
    if op == "set":
        result[_checked(x.shape, spread)] = updates
    else:
        _ufunc(op).at(result, _checked(x.shape, spread), updates)
    return result


def _ufunc(op: str) -> np.ufunc:
    function = OPERATIONS[op].compute
    assert isinstance(function, np.ufunc)
    return function


def _sort(x: Array, count: int, descending: bool) -> Array:
    if descending:
        return np.asarray(x.shape[1] - 1 - np.argsort(x[:, ::-1], axis=1, kind="stable")[:, ::-1][:, :count])
    return np.argsort(x, axis=1, kind="stable")[:, :count]


def _nms(boxes: Array, scores: Array, overlap: Array, floor: Array, count: int) -> Array:
    taken = np.full((*scores.shape[:2], count), -1, INT64)
    for group, label in np.ndindex(scores.shape[:2]):
        low, high = boxes[group, :, :2], boxes[group, :, 2:]
        area = (high - low).prod(1)
        alive = scores[group, label] > floor
        for slot in range(count):
            if not alive.any():
                break
            best = np.flatnonzero(alive)[scores[group, label, alive].argmax()]
            shared = (np.minimum(high, high[best]) - np.maximum(low, low[best])).clip(min=0).prod(1)
            alive &= ~(shared / (area + area[best] - shared) > overlap)
            alive[best], taken[group, label, slot] = False, best
    return taken


def _for_products(x: Array) -> Array:
    """Bytes become doubles, which hold their sums exactly and reach NumPy's fast routines."""
    return x.astype(np.float64 if x.itemsize == 1 else working_dtype(x.dtype), copy=False)


def _conv(conv: p.Conv, x: Array, w: Array, bindings: Bindings) -> Array:
    (type_,) = conv.infer(TensorType(x.dtype, x.shape), TensorType(w.dtype, w.shape))
    batch, outputs, *space = shape = _numbers(type_.shape, bindings)
    x, w = _for_products(x), _for_products(w)
    x = _pad(x, np.zeros(()), (0, 0, *_numbers(conv.before, bindings)), (0, 0, *_numbers(conv.after, bindings)))
    filters = w.reshape(conv.groups, outputs // conv.groups, *w.shape[1:])
    result = np.zeros((batch, *filters.shape[:2], int(np.prod(space))), x.dtype)
    taps = np.moveaxis(filters, (0, 1, 2), (-3, -2, -1))
    for tap in itertools.product(*map(range, w.shape[2:])):
        steps = zip(tap, conv.dilations, conv.strides, space, strict=True)
        patch = (slice(at * gap, at * gap + count * stride, stride) for at, gap, stride, count in steps)
        columns = x[(slice(None), slice(None), *patch)].reshape(batch, conv.groups, w.shape[1], result.shape[-1])
        result += np.ascontiguousarray(taps[tap]) @ columns
    return result.reshape(shape).astype(conv.dtype, copy=False)


def _softmax(x: Array, axes: tuple[int, ...]) -> Array:
    weights = np.exp(x - x.max(axes, keepdims=True, initial=-np.inf))
    return np.asarray(weights / weights.sum(axes, keepdims=True))


def attention_weights(attention: p.Attention, scores: Array) -> Array:
    """The softmax of an attention's modified scores."""
    weights = _softmax(scores, (scores.ndim - 1,))
    if attention.zero_masked_rows:
        weights = np.where((scores == -np.inf).all(-1, keepdims=True), 0, weights)
    return np.where(np.isnan(weights), 0, weights) if attention.zero_nan_rows else weights


def _attention(attention: p.Attention, q: Array, k: Array, v: Array, *terms: Array) -> Array:
    k, v = (x.repeat(q.shape[1] // max(x.shape[1], 1), 1) for x in (k, v))
    products = q @ k.swapaxes(2, 3) * attention.scale
    scores = attention.modify(products, terms, lambda op, *operands: compute(op, q.dtype, *operands))
    return np.asarray(attention_weights(attention, scores) @ v)


def evaluate_primitive(primitive: Primitive, inputs: Sequence[Array], bindings: Bindings) -> list[Array]:
    """Run a primitive that has no body. `ReadSizes` adds to the bindings."""
    if isinstance(primitive, p.ReadSizes):
        bindings.update(zip(primitive.symbols, map(int, inputs[0].flat), strict=True))
        return []
    if isinstance(primitive, p.HostCall) and primitive.name in (DLA_RUN, DLA_VERDICT):
        return [np.zeros(_numbers(each.shape, bindings), each.dtype) for each in primitive.types]  # There is no DLA.
    if isinstance(primitive, p.Require):
        if not _number(primitive.condition, bindings):
            raise EvaluationError(primitive.message.format(*_numbers(primitive.values, bindings)))
        return []
    with np.errstate(all="ignore"):
        return [np.asarray(_result(primitive, inputs, bindings))]


def _result(primitive: Primitive, inputs: Sequence[Array], bindings: Bindings) -> Array:
    def widened(x: Array) -> Array:
        return x.astype(working_dtype(x.dtype), copy=False)

    match primitive:
        case p.Sizes(elements, TensorType(dtype, shape)):
            return np.array(_numbers(elements, bindings), INT64).astype(dtype).reshape(_numbers(shape, bindings))
        case p.Index(formula, TensorType(dtype, shape)):
            extents = _numbers(shape, bindings)
            return np.broadcast_to(_over_grid(formula, extents, bindings).astype(dtype), extents)
        case p.RandomState():
            return np.zeros(2, np.uint64)  # As in the first run after `engine.seed(0)`.
        case p.Map(op, dtype):
            return compute(op, dtype, *inputs)
        case p.Ensure(message):
            x, condition = np.broadcast_arrays(*inputs)
            if not condition.all():
                raise EvaluationError(message)
            return x
        case p.View():
            return _view(primitive, inputs[0], bindings)
        case p.Reshape(shape):
            if np.prod(_numbers(shape, bindings)) != inputs[0].size:
                raise EvaluationError("a reshape changes the number of elements")
            return inputs[0].reshape(_numbers(shape, bindings))
        case p.Pad(before, after):
            return _pad(inputs[0], inputs[1], _numbers(before, bindings), _numbers(after, bindings))
        case p.Concat(axis):
            return np.concatenate(inputs, axis)
        case p.Gather():
            return np.asarray(inputs[0][_checked(inputs[0].shape, inputs[1:])], inputs[0].dtype)
        case p.Scatter(op):
            return _scatter(op, *inputs)
        case p.Reduce(op, axes):
            x = widened(inputs[0])
            reduced: Array = _ufunc(op).reduce(x, axes, x.dtype, keepdims=True, initial=identity_of(op, x.dtype))
            return reduced.astype(inputs[0].dtype)
        case p.PrefixScan(op):
            x = widened(inputs[0])
            return _ufunc(op).accumulate(x, 1, x.dtype).astype(inputs[0].dtype)
        case p.Sort(count, descending):
            return _sort(widened(inputs[0]), _number(count, bindings), descending)
        case p.NMS(count):
            boxes, scores, overlap, floor = inputs
            return _nms(boxes, scores, overlap, floor, _number(count, bindings))
        case p.MatMul(dtype):
            return np.asarray(_for_products(inputs[0]) @ _for_products(inputs[1])).astype(dtype, copy=False)
        case p.Conv():
            return _conv(primitive, inputs[0], inputs[1], bindings)
        case p.Softmax(axes):
            return _softmax(widened(inputs[0]), axes).astype(inputs[0].dtype)
        case p.Attention():
            return _attention(primitive, *map(widened, inputs)).astype(inputs[0].dtype)
    raise EvaluationError(f"{type(primitive).__name__} has no NumPy meaning")
