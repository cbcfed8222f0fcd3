"""What a region should write, computed in NumPy from made-up inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT64, FLOATS, INT64, INTEGERS, Array, DType, working_dtype
from stoker.ir.evaluate import attention_weights, evaluate, evaluate_primitive, evaluate_size
from stoker.ir.graph import Primitive
from stoker.ir.operations import OPERATIONS, compute, identity_of
from stoker.ir.sizes import Size, Symbol
from stoker.ir.storage import pack
from stoker.loops import scalars
from stoker.loops.attention import Scores
from stoker.loops.buffers import Buffer, Placement
from stoker.loops.hints import count_hint, size_hint
from stoker.loops.nests import Store, parts_of
from stoker.loops.recurrence import Recurrence
from stoker.loops.regions import Region
from stoker.loops.scalars import Accumulator, Apply, Checked, Literal, Load, Lookup, Position, Reduction, Scalar
from stoker.native.halves import converted

_PATTERN_LENGTH = 1_000_003  # A prime, so that no stride of a tensor lines up with its repeats.
_MOST_CHECKED_STEPS = 1 << 15
_CHECKED_LINES, _LARGE_PICTURE = 8, 1 << 12
_MOST_CHECKED_HEADS, _MOST_CHECKED_QUERIES = 6, 48
_MOST_CHECKED_ROUNDS = 3
_TOLERANCES = {FLOAT16: 1e-2, BFLOAT16: 4e-2}
_STEPPING = frozenset({"to_float8", "round", "floor", "ceil", "lt", "le", "eq", "ne"})


@functools.cache
def _normal_noise() -> Array:
    return np.tile(np.random.default_rng(0).standard_normal(_PATTERN_LENGTH, np.float32), 2)


class Contents:
    """The flat contents of buffers: a weight's own, and seeded noise for any other."""

    def __init__(self, hints: Mapping[Symbol, int]) -> None:
        self.hints = hints
        self.arrays: dict[Buffer, Array] = {}
        self._random = np.random.default_rng(0)

    def __getitem__(self, buffer: Buffer) -> Array:
        if buffer not in self.arrays:
            self.arrays[buffer] = weight_content(buffer) if buffer.recipe else self._noise(buffer)
        return self.arrays[buffer]

    def _noise(self, buffer: Buffer) -> Array:
        count = size_hint(buffer.count, self.hints)
        length = min(count, _PATTERN_LENGTH)
        pattern: Array
        if buffer.dtype in INTEGERS or buffer.dtype == BOOL:
            is_byte = buffer.dtype.itemsize == 1 and buffer.dtype != BOOL
            pattern = self._random.integers(0, 256 if is_byte else 2, length)
        else:
            start = self._random.integers(_PATTERN_LENGTH)
            pattern = _normal_noise()[start : start + length]
        return np.resize(converted(pattern, buffer.dtype), count)

    def tensor(self, placement: Placement) -> Array:
        flat = self[placement.buffer]
        shape = [size_hint(extent, self.hints) for extent in placement.shape]
        strides = [size_hint(stride, self.hints) * flat.itemsize for stride in placement.strides]
        return np.ndarray(
            shape,
            flat.dtype,
            flat.view(np.uint8).data,
            size_hint(placement.offset, self.hints) * flat.itemsize,
            strides,
        )


def weight_content(weight: Buffer) -> Array:
    assert weight.recipe is not None
    return pack(evaluate(weight.recipe, [])[0])


class _Interpreter:
    """Evaluates scalars at many points at once. The last axis of every array is the points."""

    def __init__(self, contents: Contents, axes: Mapping[Symbol, Array], product: Array | None = None) -> None:
        self._contents, self._axes, self._product = contents, axes, product
        self._known: dict[Scalar, Array] = {}

    def size(self, size: Size) -> Array:
        def value_of(symbol: Symbol) -> Array | int:
            if isinstance(symbol, Lookup):
                return self.scalar(symbol.scalar)
            return self._axes[symbol] if symbol in self._axes else self._contents.hints[symbol]

        return evaluate_size(size, value_of)

    def give(self, scalar: Scalar, values: Array) -> None:
        self._known[scalar] = values.astype(scalar.dtype)

    def scalar(self, scalar: Scalar) -> Array:
        if scalar not in self._known:
            self._known[scalar] = np.asarray(self._compute(scalar))
        return self._known[scalar]

    def _compute(self, scalar: Scalar) -> Array:
        match scalar:
            case Literal():
                return np.asarray(scalar.value, scalar.dtype)
            case Position():
                return self.size(scalar.size).astype(scalar.dtype)
            case Load():
                mask, flat = self.size(scalar.mask) != 0, self._contents[scalar.buffer].view(scalar.dtype)
                return np.where(mask, flat[np.where(mask, self.size(scalar.offset), 0)], np.zeros((), scalar.dtype))
            case Apply():
                return compute(scalar.op, scalar.dtype, *map(self.scalar, scalar.arguments))
            case Checked():
                return self.scalar(scalar.value)
            case Accumulator() if self._product is not None:
                return np.asarray(self._product[tuple(map(self.size, scalar.axes))], scalar.dtype)
            case Reduction():
                return self._reduce(scalar)
        raise AssertionError(scalar)

    def _reduce(self, reduction: Reduction) -> Array:
        extents = [size_hint(scalars.extent_of(axis), self._contents.hints) for axis in reduction.axes]
        steps = np.indices(extents).reshape(len(extents), -1, 1)
        inner = _Interpreter(self._contents, {**self._axes, **dict(zip(reduction.axes, steps, strict=True))})
        inner._known = {part: value for part, value in self._known.items() if isinstance(part, Reduction)}
        terms = np.broadcast_arrays(inner.scalar(reduction.body), steps[0])[0]
        function = OPERATIONS[reduction.op].compute
        assert isinstance(function, np.ufunc)
        # Along this axis NumPy takes the terms in turn, so that float32 would err more than any kernel.
        wide = FLOAT64 if terms.dtype in FLOATS else terms.dtype
        return np.asarray(function.reduce(terms, 0, wide, initial=identity_of(reduction.op, wide)), terms.dtype)


@dataclass(frozen=True)
class Expected:
    """Elements that a region writes to its result's buffer: all of them, or a sample."""

    buffer: Buffer
    offsets: Array
    values: Array
    tolerance: float
    has_steps: bool
    """The region rounds or compares, so a last-bit difference may change a few elements by much."""

    def mismatch(self, written: Array, allowance: float) -> str | None:
        wide = np.float64 if self.values.dtype in FLOATS else INT64
        with np.errstate(all="ignore"):
            actual, wanted = written.view(self.values.dtype)[self.offsets].astype(wide), self.values.astype(wide)
            span = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            is_close = np.abs(actual - wanted) <= (self.tolerance + allowance) * span
            if self.has_steps and self.values.dtype.itemsize == 1:
                # An approximate activation moves some bytes to the next code. Truncating would move half of them.
                is_next = np.abs(actual - wanted) == 1
                is_close |= is_next & (np.count_nonzero(is_next) <= wanted.size // 8)
        wrong = int(np.count_nonzero(~(is_close | (actual == wanted) | (np.isnan(actual) & np.isnan(wanted)))))
        if wrong <= (wanted.size // 100 if self.has_steps else 0):
            return None
        return f"{wrong} of {wanted.size} checked elements differ from the reference"


def expect(regions: Sequence[Region], contents: Contents) -> Expected:
    """Of consecutive regions, what the last one writes. What the others write is added to `contents`."""
    sample = _leading_sample(regions, contents.hints)
    for region in regions[:-1]:
        offsets, values, _ = _written(region, contents, None, sample)
        contents[region.result.buffer].view(values.dtype)[offsets] = values
    offsets, values, stores = _written(regions[-1], contents, _MOST_CHECKED_STEPS, sample)
    dtypes = [x.dtype for region in regions for x in region.operands]
    dtypes += [region.result.buffer.dtype for region in regions]
    has_steps = any(isinstance(part, Apply) and _is_stepping(part) for part in parts_of(stores))
    return Expected(regions[-1].result.buffer, offsets, values, max(map(_tolerance, dtypes)), has_steps)


def _leading_sample(regions: Sequence[Region], hints: Mapping[Symbol, int]) -> Array | None:
    """A few places along the first axis, where computing all of a large anchor in NumPy would slow the build."""
    kinds = (p.Conv, p.MatMul) if len(regions) == 1 else (p.Conv,)
    is_plain = all(region.result.shape == region.shape for region in regions[:-1])
    if not is_plain or not all(isinstance(region.anchor, kinds) for region in regions):
        return None
    length, *rest = (size_hint(extent, hints) for extent in regions[-1].shape)
    count = max(_MOST_CHECKED_STEPS // max(math.prod(rest), 1), 2)
    return _spread(length, count) if count < length else None


def _sampled_lines(region: Region, hints: Mapping[Symbol, int]) -> Array | None:
    """A few lines of a large picture, or planes of a volume."""
    if not isinstance(region.anchor, p.Conv) or len(region.shape) < 4:
        return None
    height, pixels = (size_hint(sizes.product(region.shape[2:stop]), hints) for stop in (3, None))
    return _spread(height, _CHECKED_LINES) if height >= 3 * _CHECKED_LINES and pixels >= _LARGE_PICTURE else None


def _product(region: Region, operands: Sequence[Array], lines: Array | None, hints: Mapping[Symbol, int]) -> Array:
    """The anchor's result, of which only these `lines` are filled in."""

    def computed(anchor: Primitive, *arrays: Array) -> Array:
        widened = [converted(x, working_dtype(x.dtype)) if x.dtype in FLOATS else x for x in arrays]
        return evaluate_primitive(anchor, widened, dict(hints))[0]

    assert region.anchor is not None
    if lines is None or not isinstance(conv := region.anchor, p.Conv):
        return computed(region.anchor, *operands)
    x, w = operands
    # Each line's window is stacked on the one before, so that the stride is the window's height.
    reach = (w.shape[2] - 1) * conv.dilations[0] + 1
    read = (lines[:, None] * conv.strides[0] - size_hint(conv.before[0], hints) + np.arange(reach)).reshape(-1)
    stacked = x[:, :, read.clip(0, x.shape[2] - 1)]
    stacked[:, :, (read < 0) | (read >= x.shape[2])] = 0
    apart = replace(conv, strides=(reach, *conv.strides[1:]), before=(0, *conv.before[1:]), after=(0, *conv.after[1:]))
    few = computed(apart, stacked, w)
    product = np.empty((*few.shape[:2], size_hint(region.shape[2], hints), *few.shape[3:]), few.dtype)
    product[:, :, lines] = few
    return product


def _spread(length: int, most: int) -> Array:
    return np.linspace(0, length - 1, min(most, length)).round().astype(INT64)


def _sampled(region: Region, operands: Sequence[Array], sample: Array) -> list[Array]:
    """The operands, cut down to what the results at these places along the first axis need."""
    is_shared = isinstance(region.anchor, p.Conv) or len(region.shape) == 2
    return [x if len(x) == 1 or (number and is_shared) else x[sample] for number, x in enumerate(operands)]


def _tolerance(dtype: DType) -> float:
    return _TOLERANCES.get(dtype, 2e-4 if dtype in FLOATS else 0.0)


def _is_stepping(part: Apply) -> bool:
    return part.op in _STEPPING or (part.op == "cast" and part.dtype in INTEGERS)


def _written(
    region: Region, contents: Contents, most: int | None, sample: Array | None
) -> tuple[Array, Array, Sequence[Store]]:
    if region.scores is not None:
        return _attended(region, region.scores, contents)
    if region.recurrence is not None:
        return _recurred(region, region.recurrence, contents)
    hints, product, lines = contents.hints, None, None
    if region.anchor is None:
        (nest,) = region.nests
        axes, stores = nest.rows + nest.columns, nest.stores
        longest = max((count_hint(reduction.axes, hints) for reduction in nest.reductions), default=1)
        most = most and max(most // max(longest, 1), 4)
    else:
        operands = [contents.tensor(operand.placement) for operand in region.operands]
        operands = operands if sample is None else _sampled(region, operands, sample)
        lines = None if most is None else _sampled_lines(region, hints)
        product = _product(region, operands, lines, hints)
        if sample is not None:
            few, product = product, np.empty((size_hint(region.shape[0], hints), *product.shape[1:]), product.dtype)
            product[sample] = few
        axes = tuple(map(sizes.new_axis, region.epilogue_shape))
        index = tuple(axis.size for axis in axes)
        own = Accumulator(scalars.memory_dtype(region.result.buffer), index)
        stores = region.epilogue(index) or (Store(region.result.buffer, region.result.at(index), own),)
    extents = [size_hint(scalars.extent_of(axis), hints) for axis in axes]
    extents = extents if sample is None else [len(sample), *extents[1:]]
    extents = extents if lines is None else [*extents[:2], len(lines), *extents[3:]]
    count = math.prod(extents)
    points = np.arange(count)
    if most is not None and count > most:
        points = np.append(np.random.default_rng(0).integers(0, count, most), [0, count - 1])
    if region.anchor is not None and (most is None or count <= most):
        # An epilogue has no reduction, so the axes can broadcast, and offsets take little arithmetic.
        points, coordinates = points.reshape(extents), np.indices(extents, sparse=True)
    else:
        coordinates = np.unravel_index(points, extents) if axes else ()
    coordinates = coordinates if sample is None else (sample[coordinates[0]], *coordinates[1:])
    coordinates = coordinates if lines is None else (*coordinates[:2], lines[coordinates[2]], *coordinates[3:])
    interpreter = _Interpreter(contents, dict(zip(axes, coordinates, strict=True)), product)
    store = stores[-1]
    offsets, values, _ = np.broadcast_arrays(interpreter.size(store.offset), interpreter.scalar(store.value), points)
    return offsets.reshape(-1), values.reshape(-1), stores


def _attended(region: Region, scores: Scores, contents: Contents) -> tuple[Array, Array, Sequence[Store]]:
    """What an attention writes for a few queries of a few heads, since all scores may not even fit in memory."""
    images, heads, queries, keys = (size_hint(scalars.extent_of(axis), contents.hints) for axis in scores.axes)
    for part in scalars.walk([scores.band.stop] if scores.band else []):
        if isinstance(part, Load) and part.dtype in INTEGERS and part.buffer.recipe is None:
            contents[part.buffer][:] = keys  # With noise for a length, nearly all keys would be skipped.
    image, head = np.divmod(_spread(images * heads, _MOST_CHECKED_HEADS), heads)
    query, shared = _spread(queries, _MOST_CHECKED_QUERIES), head // size_hint(scores.group, contents.hints)
    q, k, v = (contents.tensor(operand.placement) for operand in region.operands)
    q, k, v = (
        x.astype(np.float64) for x in (q[image[:, None], head[:, None], query], k[image, shared], v[image, shared])
    )
    rows = dict(zip(scores.axes, (image[:, None, None], head[:, None, None], query[:, None]), strict=False))
    products = q @ k.swapaxes(1, 2) * scores.attention.scale
    interpreter = _Interpreter(contents, {**rows, scores.axes[3]: np.arange(keys)})
    interpreter.give(scores.product, products)
    with np.errstate(all="ignore"):
        modified = np.broadcast_to(interpreter.scalar(scores.element), products.shape)
        results = attention_weights(scores.attention, modified) @ v
    column = sizes.new_axis(region.shape[3])
    index = tuple(axis.size for axis in (*scores.axes[:3], column))
    stores = region.epilogue(index)
    interpreter = _Interpreter(contents, {**rows, column: np.arange(v.shape[2])})
    interpreter.give(Accumulator(region.accumulator_dtype, index), results)
    offsets, values = np.broadcast_arrays(interpreter.size(stores[-1].offset), interpreter.scalar(stores[-1].value))
    return offsets.reshape(-1), values.reshape(-1), stores


def _recurred(region: Region, recurrence: Recurrence, contents: Contents) -> tuple[Array, Array, Sequence[Store]]:
    """What a recurrence writes in its first steps. Over many, it may magnify the last bit without limit."""
    shape = [size_hint(scalars.extent_of(axis), contents.hints) for axis in recurrence.axes]
    axes = dict(zip(recurrence.axes, np.indices(shape, sparse=True), strict=True))
    written: list[list[Array]] = []

    def run(interpreter: _Interpreter, stores: Sequence[Store], handed: Scalar) -> Array:
        results = [np.broadcast_arrays(interpreter.size(x.offset), interpreter.scalar(x.value)) for x in stores]
        left = np.broadcast_to(interpreter.scalar(handed), shape)
        for item, (offsets, values) in zip(stores, results, strict=True):
            contents[item.buffer].view(values.dtype)[offsets] = values
            if item.buffer is region.result.buffer:
                written.append([offsets.reshape(-1), values.reshape(-1)])
        return left

    weights = [contents.tensor(x.placement).astype(FLOAT64).reshape(shape[0], shape[2], -1) for x in region.operands]
    left = run(_Interpreter(contents, axes), recurrence.start, recurrence.first)
    for step in range(min(size_hint(scalars.extent_of(recurrence.step), contents.hints), _MOST_CHECKED_ROUNDS)):
        for phase, operand, right in zip(recurrence.phases, region.operands, weights, strict=True):
            interpreter = _Interpreter(contents, {**axes, recurrence.step: np.asarray(step)})
            for gate, sums in enumerate(np.split(left.astype(operand.dtype).astype(FLOAT64) @ right, phase.gates, 2)):
                interpreter.give(recurrence.sums(gate), sums)
            left = run(interpreter, phase.stores, phase.handed)
    offsets, values = map(np.concatenate, zip(*written, strict=True))
    return offsets, values, recurrence.phases[-1].stores
