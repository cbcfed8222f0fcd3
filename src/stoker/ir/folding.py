"""What is known of a tensor while it is traced: its constant value, its elements as sizes, or a formula for them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker.ir import encoded, ratios, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, INTEGERS, Array, DType
from stoker.ir.evaluate import EvaluationError, evaluate_primitive
from stoker.ir.graph import Primitive, TensorType, Value
from stoker.ir.primitives import (
    AXES,
    Concat,
    Ensure,
    Gather,
    HostCall,
    Index,
    Map,
    Pad,
    PrefixScan,
    Reduce,
    Reshape,
    Scatter,
    Sizes,
    View,
)
from stoker.ir.sizes import Shape, Size, Symbol

MAX_HOST_ELEMENTS = 64
MAX_FOLDED_GROWTH = 1 << 18
"""A constant is folded if it has at most this many elements, or no more than its operands."""

_MAX_FORMULA_TERMS = 12
_MAX_FLOAT_STEPS = 64
_SIZE_DTYPES = (INT64, INT32, BOOL)
_EXACT_FLOATS = (FLOAT32, FLOAT64)


def _is_whole(*operands: Size) -> bool:
    return all(sizes.at_most(0, operand) for operand in operands)


_ON_SIZES: dict[str, Callable[..., Size | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda x: sizes.maximum(x, -x),
    "min": sizes.minimum,
    "max": sizes.maximum,
    "div": lambda a, b: a // b if _is_whole(a, b) else _sign(a) * _sign(b) * (a * _sign(a) // (b * _sign(b))),
    "rem": lambda a, b: a % b if _is_whole(a, b) else _sign(a) * (a * _sign(a) % (b * _sign(b))),
    "eq": sizes.equal,
    "ne": lambda a, b: 1 - sizes.equal(a, b),
    "lt": sizes.less,
    "le": sizes.less_equal,
    "where": sizes.select,
    "cast": lambda x: x,
}
_ON_CONDITIONS: dict[str, Callable[..., Size | None]] = {
    **_ON_SIZES,
    "not": lambda x: 1 - x,
    "and": sizes.minimum,
    "or": sizes.either,
    "xor": _ON_SIZES["ne"],
    "cast": lambda x: 1 - sizes.equal(x, 0),
}


def _sign(size: Size) -> Size:
    return sizes.select(sizes.less(size, 0), -1, 1)


def fresh_index(shape: Sequence[Size]) -> tuple[Shape, dict[Symbol, Size]]:
    """An index into `shape` whose bounds are known, and the substitution that spells it with `AXES`."""
    axes = [None if extent == 1 else sizes.new_axis(extent) for extent in shape]
    index = tuple(0 if axis is None else axis.size for axis in axes)
    return index, {axis: AXES[position].size for position, axis in enumerate(axes) if axis is not None}


def known_array(value: Value) -> Array | None:
    """The value's elements, if they are all known now."""
    if isinstance(value.primitive, Index):
        shape = sizes.static(value.shape)
        is_fixed = sizes.symbols_of([value.primitive.formula]).issubset(AXES)
        if shape is not None and is_fixed and math.prod(shape) <= MAX_FOLDED_GROWTH:
            return evaluate_primitive(value.primitive, [], {})[0]
    return value.array


def known_sizes(value: Value) -> Array | None:
    """The elements of a small integer or boolean tensor as an object array of sizes, if the host knows them."""
    shape, primitive = sizes.static(value.shape), value.primitive
    if shape is None or math.prod(shape) > MAX_HOST_ELEMENTS:
        return None
    elements: Sequence[Size]
    if value.array is not None and (value.dtype in INTEGERS or value.dtype == BOOL):
        elements = [int(element) for element in value.array.flat]
    elif isinstance(primitive, Sizes):
        elements = primitive.elements
    elif isinstance(primitive, Index):
        elements = [primitive.at(index) for index in np.ndindex(shape)]
    else:
        return None
    return np.array(elements, object).reshape(shape)


def known_formula(value: Value, index: Sequence[Size]) -> Size | None:
    """The element at `index` of a value that broadcasts, as a size."""
    if isinstance(value.primitive, Index):
        return value.primitive.at([0 if extent == 1 else at for extent, at in zip(value.shape, index, strict=False)])
    elements = known_sizes(value) if value.count == 1 else None
    return None if elements is None else elements.item()


def fold(primitive: Primitive, inputs: Sequence[Value], types: Sequence[TensorType]) -> Array | Primitive | None:
    """A node's result as an array, or as a primitive that needs no operands."""
    if not inputs or len(types) != 1 or primitive.bodies or isinstance(primitive, HostCall):
        return None
    (result,) = types
    leaves_floats = isinstance(primitive, Map) and result.dtype in _SIZE_DTYPES and inputs[0].dtype in _EXACT_FLOATS
    if leaves_floats and any(value.array is None for value in inputs):
        numbers = _computed_numbers(primitive, inputs, result, _MAX_FLOAT_STEPS, {})
        if numbers is not None:
            return _as_sizes(tuple(numbers.flat), result)
    is_sized = result.dtype in _SIZE_DTYPES and all(value.dtype in _SIZE_DTYPES for value in inputs)
    if is_sized and not all(value.array is not None for value in inputs):
        symbolic = _fold_formula(primitive, inputs, result) or _fold_elements(primitive, inputs, result)
        if symbolic is not None:
            return _as_sizes(symbolic.elements, result) if isinstance(symbolic, Sizes) else symbolic
    return _fold_constant(primitive, inputs, result)


def _as_sizes(elements: Shape, result: TensorType) -> Array | Sizes:
    numbers = sizes.static(elements)
    if numbers is None:
        return Sizes(elements, result)
    wrapped = [(number + 2**63) % 2**64 - 2**63 for number in numbers]
    return np.array(wrapped, INT64).astype(result.dtype).reshape(sizes.static(result.shape) or ())


def _known_numbers(value: Value, steps: int, known: dict[Value, Array | None]) -> Array | None:
    """The elements of a small tensor that is computed from sizes, as an object array of `ratios.Number`."""
    if value.dtype not in _EXACT_FLOATS:
        return known_sizes(value)
    if value.array is not None and value.array.size <= MAX_HOST_ELEMENTS:
        return np.array([ratios.Real.of(float(number)) for number in value.array.flat]).reshape(value.array.shape)
    if value not in known and value.node is not None and steps > 0:
        known[value] = _computed_numbers(value.node.primitive, value.node.inputs, value.type, steps - 1, known)
    return known.get(value)


def _computed_numbers(
    primitive: Primitive, inputs: Sequence[Value], result: TensorType, steps: int, known: dict[Value, Array | None]
) -> Array | None:
    shape, operands = sizes.static(result.shape), []
    if shape is None or not 0 < math.prod(shape) <= MAX_HOST_ELEMENTS:
        return None
    for value in inputs:
        if (numbers := _known_numbers(value, steps, known)) is None:
            return None
        operands.append(numbers)
    if isinstance(primitive, Reduce) and primitive.op not in ("min", "max") and operands[0].size > 2 * math.prod(shape):
        return None  # The order of its terms is the kernel's to choose.
    elements = _elements(primitive, operands, shape, lambda op, *row: ratios.apply(op, result.dtype, *row))
    return None if elements is None else np.array(elements, object).reshape(shape)


def _fold_constant(primitive: Primitive, inputs: Sequence[Value], result: TensorType) -> Array | None:
    shape = sizes.static(result.shape)
    unfolded = [value for value in inputs if value.array is None and not isinstance(value.primitive, Index)]
    # Whatever is no further step of a decoding takes the decoded numbers: a sum, a product, or encoding them anew.
    is_step = isinstance(primitive, encoded.STEPS) and (result.dtype.itemsize > 1 or not isinstance(primitive, Map))
    if shape is None or (unfolded and (is_step or not all(map(encoded.derivation, unfolded)))):
        return None
    if encoded.starts_decoding(primitive, inputs) or encoded.repeats_in_blocks(primitive, inputs):
        return None
    try:
        found = (encoded.derived_array(value) if value in unfolded else known_array(value) for value in inputs)
        arrays = [array for array in found if array is not None]
        if len(arrays) < len(inputs) or math.prod(shape) > max(MAX_FOLDED_GROWTH, sum(array.size for array in arrays)):
            return None
        if isinstance(primitive, View) and _spreads_a_table(primitive, arrays[0]):
            return None
        return evaluate_primitive(primitive, arrays, {})[0]
    except EvaluationError:
        return None  # It needs a run-time size, or it fails, which it should do only if it is reached.


def _spreads_a_table(view: View, table: Array) -> bool:
    """Whether a view looks integers up in a much smaller table. That stays in the cache, in the order it was given."""
    is_larger = table.dtype == INT32 and sizes.at_most(table.size + MAX_HOST_ELEMENTS, sizes.product(view.shape))
    return is_larger and any(sizes.as_affine(formula, AXES[: len(view.shape)]) is None for formula in view.index)


def _may_wrap(product: Size, dtype: DType) -> bool:
    """Sizes never wrap. A factor this large belongs to a hash, which counts on wrapping, and not to a shape."""
    return any(atoms and abs(factor) >> (5 * dtype.itemsize) for atoms, factor in sizes.terms_of(product))


def _size_operation(op: str, dtype: DType, *operands: Size) -> Size | None:
    operation = (_ON_CONDITIONS if dtype == BOOL else _ON_SIZES).get(op)
    result = None if operation is None else operation(*operands)
    return None if result is None or (op == "mul" and _may_wrap(result, dtype)) else result


def _fold_formula(primitive: Primitive, inputs: Sequence[Value], result: TensorType) -> Index | None:
    if not any(isinstance(value.primitive, Index) for value in inputs) and result.shape == inputs[0].shape:
        return None
    if sizes.product(result.shape) == 1 or not isinstance(primitive, View | Reshape | Map | Concat):
        return None
    index, canonical = fresh_index(result.shape)
    if isinstance(primitive, View):
        formula = known_formula(inputs[0], primitive.at(index))
    elif isinstance(primitive, Reshape):
        offset = sizes.dot(index, sizes.strides_of(result.shape))
        formula = known_formula(inputs[0], sizes.unravel(offset, inputs[0].shape))
    elif isinstance(primitive, Concat):
        formula = _stacked_formula(inputs, primitive.axis, index)
    else:
        operands = [known for value in inputs if (known := known_formula(value, index)) is not None]
        formula = _size_operation(primitive.op, primitive.dtype, *operands) if len(operands) == len(inputs) else None
        if formula is not None and len(sizes.terms_of(formula)) > _MAX_FORMULA_TERMS:
            return None
    if formula is None or sizes.is_intricate([formula]):
        return None
    return Index(sizes.substitute(formula, canonical), result)


def _stacked_formula(parts: Sequence[Value], axis: int, index: Shape) -> Size | None:
    """Coordinates that are stacked for a GatherND stay formulas, so that it can become a view."""
    if len(parts) > _MAX_FORMULA_TERMS or not all(isinstance(x.primitive, Index) and x.shape[axis] == 1 for x in parts):
        return None
    formulas = [formula for part in parts if (formula := known_formula(part, index)) is not None]
    chosen = formulas[0]
    for number, formula in enumerate(formulas[1:], 1):
        chosen = sizes.select(sizes.equal(index[axis], number), formula, chosen)
    return chosen


def _fold_elements(primitive: Primitive, inputs: Sequence[Value], result: TensorType) -> Sizes | None:
    shape = sizes.static(result.shape)
    if shape is None or math.prod(shape) > MAX_HOST_ELEMENTS:
        return None
    operands = [known for value in inputs if (known := known_sizes(value)) is not None]
    if len(operands) < len(inputs):
        return None

    def operation(op: str, *row: Size) -> Size | None:
        element = _size_operation(op, result.dtype, *row)
        return None if element is None else sizes.grouped(element)

    elements = _elements(primitive, operands, shape, operation)
    return None if elements is None else Sizes(tuple(elements), result)


def _elements(
    primitive: Primitive, operands: list[Array], shape: Sequence[int], operation: Callable[..., Any]
) -> list[Any] | None:
    """The result's elements, from operands that are arrays of objects. `operation(op, *objects)` may give None."""

    def combine(op: str, left: Any, right: Any) -> Any:
        return None if left is None else operation(op, left, right)

    elements: list[Any]
    if isinstance(primitive, Map):
        elements = [operation(primitive.op, *row) for row in np.broadcast(*operands)]
    elif isinstance(primitive, Reduce) and operands[0].size:
        kept = [axis for axis in range(len(shape)) if axis not in primitive.axes]
        rows = operands[0].transpose(*kept, *primitive.axes).reshape(math.prod(shape), -1)
        elements = [functools.reduce(functools.partial(combine, primitive.op), row) for row in rows]
    elif isinstance(primitive, PrefixScan):
        step = functools.partial(combine, primitive.op)
        elements = [element for row in operands[0] for element in itertools.accumulate(row, step)]
    elif isinstance(primitive, Ensure):
        elements = list(np.broadcast_to(operands[0], shape).flat) if all(x == 1 for x in operands[1].flat) else [None]
    elif isinstance(primitive, View | Reshape | Pad | Concat | Gather) or (
        isinstance(primitive, Scatter) and primitive.op == "set"
    ):
        first_index = {Gather: 1, Scatter: 2}.get(type(primitive), len(operands))
        if any(sizes.static(index.flat) is None for index in operands[first_index:]):
            return None
        operands[first_index:] = [index.astype(INT64) for index in operands[first_index:]]
        try:
            elements = list(evaluate_primitive(primitive, operands, {})[0].flat)
        except EvaluationError:
            return None
    else:
        return None
    return None if any(element is None for element in elements) else elements
