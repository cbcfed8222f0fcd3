"""Nests that are built by hand, against NumPy."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.ir import dtypes, operations, sizes
from stoker.ir.dtypes import BOOL, FLOAT32, INT64
from stoker.ir.sizes import Symbol, new_axis
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, whole
from stoker.loops.nests import Nest, store
from stoker.loops.scalars import Apply, Checked, Fault, Lookup, Reduction, apply, literal, load
from stoker.native import MACHINES
from stoker.targets.cpu.target import CpuTarget
from tests.support.native import HOST, RUNNABLE_MACHINES

quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)
machines = st.sampled_from(RUNNABLE_MACHINES)
extents = st.sampled_from([1, 2, 3, 7, 8, 13, 32, 37, 70])


class Case:
    """Buffers with contents, whose sizes may be known only at run time."""

    def __init__(self, dynamic=False, machine=HOST):
        self.dynamic, self.machine, self.values, self.contents = dynamic, machine, {}, {}

    def shape(self, *numbers):
        if not self.dynamic:
            return numbers
        symbols = [Symbol("n") for _ in numbers]
        self.values.update(zip(symbols, numbers, strict=True))
        return tuple(symbol.size for symbol in symbols)

    def buffer(self, array, shape=None):
        buffer = Buffer(array.dtype, array.shape if shape is None else tuple(shape))
        self.contents[buffer] = array
        return buffer

    def run(self, nest, threads=3):
        target = CpuTarget(self.machine, threads)
        bench = target.bench(self.values)
        for buffer, array in self.contents.items():
            bench.write(buffer, array)
        bench.run(target.nest(nest, self.values))
        self.faulted = bool(bench.status[0])
        result = nest.stores[0].buffer
        return bench.read(result).reshape([sizes.evaluate(extent, self.values) for extent in result.shape])

    def map(self, shape, element):
        axes = tuple(map(new_axis, shape))
        index = [axis.size for axis in axes]
        value = element(*index)
        result = whole(Buffer(value.dtype, tuple(shape)))
        return self.run(Nest(axes[:-1], axes[-1:], (store(result.buffer, result.at(index), value),)))


def at(buffer, *index, mask=1):
    return load(buffer, whole(buffer).at(index), mask)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def awkward(dtype):
    if dtype in dtypes.FLOATS:
        return np.array([0, -0.0, 0.5, -1.5, 2.5, 1, -1, 3, 100, -7.25, 1e-3, np.inf, -np.inf, np.nan]).astype(dtype)
    low, high = dtypes.extremes(dtype)
    numbers = [0, 1, 2, 3, 7, 8, 31, 63, 64, 100, -1, -2, -9, low, high]
    return np.array([number for number in numbers if low <= number <= high] * (7 if dtype == BOOL else 1), dtype)[:14]


COMPUTED = sorted(dtypes.ARITHMETIC - dtypes.HALVES, key=str)


@pytest.mark.parametrize("machine", [HOST, RUNNABLE_MACHINES[min(1, len(RUNNABLE_MACHINES) - 1)]], ids=["host", "base"])
@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_every_operation_matches_its_definition(machine, dtype):
    grids = [grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype))]
    count = grids[0].size
    axis = new_axis(count)
    buffers = [Buffer(dtype, (count,)) for _ in grids]
    stores = {}
    for op, operation in operations.OPERATIONS.items():
        if dtype in operation.accepts:
            value = apply(op, *(load(buffer, axis.size) for buffer in buffers[: operation.arity]))
            stores[op] = store(Buffer(value.dtype, (count,)), axis.size, value)
    target = CpuTarget(machine)
    bench = target.bench({})
    for buffer, grid in zip(buffers, grids, strict=True):
        bench.write(buffer, grid)
    bench.run(target.nest(Nest((), (axis,), tuple(stores.values())), {}))
    for op, item in stores.items():
        expected = operations.compute(op, item.buffer.dtype, *grids[: operations.OPERATIONS[op].arity])
        if expected.dtype in dtypes.FLOATS:
            np.testing.assert_allclose(bench.read(item.buffer), expected, rtol=1e-6, atol=1e-44, err_msg=op)
        else:
            np.testing.assert_array_equal(bench.read(item.buffer), expected, err_msg=op)


@quick
@given(
    st.sampled_from(sorted(dtypes.ARITHMETIC, key=str)), st.sampled_from(sorted(dtypes.ARITHMETIC, key=str)), machines
)
def test_casts_match_their_definition(source, target, machine):
    x = np.resize(awkward(source), 150)
    if source in dtypes.FLOATS and target in dtypes.INTEGERS:
        x = np.where(np.isfinite(x), np.abs(x) if target == dtypes.UINT64 else x, np.zeros_like(x))
    case = Case(machine=machine)
    buffer = case.buffer(x)
    actual = case.map(x.shape, lambda i: scalars.convert(at(buffer, i), target))
    np.testing.assert_array_equal(actual.astype(np.float64), operations.compute("cast", target, x).astype(np.float64))


def test_a_bitcast_keeps_every_bit_of_a_half():
    codes = np.arange(2**16, dtype=np.uint16)
    case = Case()
    buffer = case.buffer(codes)
    actual = case.map(codes.shape, lambda i: Apply(dtypes.FLOAT16, "bitcast", (at(buffer, i),)))
    np.testing.assert_array_equal(actual.view(np.uint16), codes)


@quick
@given(
    st.tuples(extents, extents, extents),
    st.permutations(range(3)),
    st.sampled_from([1, 2, 3, 5, -1]),
    st.booleans(),
    machines,
)
def test_transposes_and_strides(numbers, order, step, dynamic, machine):
    case, x = Case(dynamic, machine), noise(*numbers)
    shape = case.shape(*numbers)
    buffer = case.buffer(x, shape)
    stepped = (*shape[:2], sizes.ceil_div(shape[2], abs(step)))

    def element(*index):
        i, j, k = (index[order.index(axis)] for axis in range(3))
        return at(buffer, i, j, k * step if step > 0 else shape[2] - 1 - k)

    np.testing.assert_array_equal(case.map([stepped[axis] for axis in order], element), x[..., ::step].transpose(order))


@quick
@given(extents, extents, st.sampled_from([np.float32, np.int8, np.int64]), st.booleans(), machines)
def test_flattened_padding_and_broadcasts(rows, columns, dtype, dynamic, machine):
    case, x = Case(dynamic, machine), (noise(rows, columns) * 20).astype(dtype)
    height, width = case.shape(rows, columns)
    buffer, bias = case.buffer(x, (height, width)), case.buffer(x[:, 0], (height,))

    def element(flat):
        i, j = sizes.unravel(flat, (height + 2, width + 5))
        inside = sizes.in_range(i - 1, height) * sizes.in_range(j - 3, width)
        return apply("add", at(buffer, i - 1, j - 3, mask=inside), at(bias, i - 1, mask=inside))

    actual = case.map([(height + 2) * (width + 5)], element)
    np.testing.assert_array_equal(actual, np.pad(x + x[:, :1], [(1, 1), (3, 2)]).ravel())


@settings(quick, max_examples=80)
@given(
    st.tuples(extents, extents | st.just(0), extents | st.just(300)),
    st.sets(st.integers(0, 2), min_size=1),
    st.sampled_from(operations.REDUCTIONS),
    st.sampled_from([np.float32, np.int32]),
    st.booleans(),
    machines,
)
def test_reductions(numbers, reduced, op, dtype, dynamic, machine):
    case = Case(dynamic, machine)
    x = (1 + noise(*numbers) / 100 if dtype == np.float32 else noise(*numbers) * 50).astype(dtype)
    shape = case.shape(*numbers)
    buffer = case.buffer(x, shape)
    inner = {axis: new_axis(shape[axis]) for axis in sorted(reduced)}

    def element(*kept):
        outer = iter(kept)
        term = at(buffer, *(inner[axis].size if axis in inner else next(outer) for axis in range(3)))
        return Reduction(x.dtype, op, tuple(inner.values()), term)

    rows = tuple(new_axis(shape[axis]) for axis in range(3) if axis not in reduced)
    result = whole(Buffer(x.dtype, tuple(row.below for row in rows)))
    index = [row.size for row in rows]
    actual = case.run(Nest(rows, (), (store(result.buffer, result.at(index), element(*index)),)))
    exact = np.float64 if dtype == np.float32 else dtype
    start = operations.identity_of(op, x.dtype)
    expected = operations.OPERATIONS[op].compute.reduce(x, tuple(reduced), exact, initial=start)
    np.testing.assert_allclose(actual, expected, rtol=1e-4 if dtype == np.float32 else 0, atol=1e-30)


def softmax_nest(source, axis):
    axes = tuple(map(new_axis, source.shape))
    x = at(source, *(each.size for each in axes))
    columns = (axes[axis],)
    weight = apply("exp", apply("sub", x, Reduction(FLOAT32, "max", columns, x)))
    value = apply("div", weight, Reduction(FLOAT32, "add", columns, weight))
    offset = whole(source).at([each.size for each in axes])
    return Nest(axes[:axis] + axes[axis + 1 :], columns, (store(Buffer(FLOAT32, source.shape), offset, value),))


@quick
@given(st.tuples(extents, extents, extents | st.just(5000)), st.integers(0, 2), st.booleans(), machines)
def test_softmax_is_right_and_the_same_for_any_threads(numbers, axis, dynamic, machine):
    numbers = (min(numbers[0], 3), *numbers[1:])
    case, x = Case(dynamic, machine), noise(*numbers)
    nest = softmax_nest(case.buffer(x, case.shape(*numbers)), axis)
    actual = case.run(nest)
    np.testing.assert_allclose(actual, np.exp(x) / np.exp(x).sum(axis, keepdims=True), rtol=1e-5)
    np.testing.assert_array_equal(actual, case.run(nest, threads=1))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_padded_pooling(channels_last, dynamic):
    case, x = Case(dynamic), noise(37, 21, 21)
    channels, side = case.shape(37, 21)
    order = (1, 2, 0) if channels_last else (0, 1, 2)
    buffer = case.buffer(x.transpose(order), [(channels, side, side)[axis] for axis in order])
    taps = new_axis(3), new_axis(3)
    axes = [new_axis(extent) for extent in (channels, (side + 1) // 2, (side + 1) // 2)]
    source = [axes[0].size, *(2 * axis.size + tap.size - 1 for axis, tap in zip(axes[1:], taps, strict=True))]
    inside = sizes.in_range(source[1], side) * sizes.in_range(source[2], side)
    loaded = at(buffer, *(source[axis] for axis in order), mask=inside)
    term = apply("where", scalars.position(inside, BOOL), loaded, literal(-np.inf, FLOAT32))
    rows = tuple(axes[axis] for axis in order)
    result = whole(Buffer(FLOAT32, tuple(row.below for row in rows)))
    value = Reduction(FLOAT32, "max", taps, term)
    actual = case.run(Nest(rows, (), (store(result.buffer, result.at([row.size for row in rows]), value),)))
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    expected = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2].max((3, 4))
    np.testing.assert_array_equal(actual, expected.transpose(order))


def checked_index(index, extent):
    valid = apply("and", apply("le", literal(0, INT64), index), apply("lt", index, literal(extent, INT64)))
    checked = Checked(INT64, apply("where", valid, index, literal(0, INT64)), valid, Fault(("node",), "out of range"))
    return Lookup(checked, extent).size


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("last", [5, 10**12])
def test_gathers_report_a_bad_index(axis, last):
    case, x, indices = Case(), noise(20, 20), np.array([*range(19, 0, -1), last])
    table, picks = case.buffer(x), case.buffer(indices)

    def element(*index):
        return at(table, *(checked_index(at(picks, i), 20) if k == axis else i for k, i in enumerate(index)))

    np.testing.assert_array_equal(case.map(x.shape, element), x.take(np.where(indices < 20, indices, 0), axis))
    assert case.faulted == (last >= 20)


@pytest.mark.parametrize("width", [1, 19])
def test_an_ordered_scatter_sees_its_earlier_stores(width):
    case, updates, indices = Case(), noise(200, width), np.arange(200) ** 2 % 7
    result, source, picks = case.buffer(np.zeros((7, width), np.float32)), case.buffer(updates), case.buffer(indices)
    i, j = new_axis(200), new_axis(width)
    offset = checked_index(at(picks, i.size), 7) * width + j.size
    value = apply("add", load(result, offset), at(source, i.size, j.size))
    expected = np.zeros((7, width), np.float32)
    np.add.at(expected, indices, updates)
    np.testing.assert_array_equal(case.run(Nest((), (i, j), (store(result, offset, value),), ordered=True)), expected)


@pytest.mark.parametrize("shape", [(1, 500), (19, 30)])
def test_an_ordered_scan(shape):
    case, x = Case(), noise(*shape)
    source, result = case.buffer(x), Buffer(FLOAT32, shape)
    i, j = map(new_axis, shape)
    value = apply("add", at(result, i.size, j.size - 1, mask=sizes.less(0, j.size)), at(source, i.size, j.size))
    nest = Nest((i,), (j,), (store(result, whole(result).at([i.size, j.size]), value),), ordered=True)
    np.testing.assert_array_equal(case.run(nest), x.cumsum(1))


def test_equal_nests_share_a_kernel():
    nests = [softmax_nest(Buffer(FLOAT32, (Symbol("n").size, 64)), 1) for _ in range(2)]
    target = CpuTarget(HOST)
    assert len(target.compile([launch.kernel for nest in nests for launch in target.nest(nest, {})]).images) == 1


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("name", ["x86-64", "x86-64-v4", "cortex-a57"])
def test_other_processors_need_nothing_of_llvms_support_library(name, count):
    target, axis = CpuTarget(MACHINES[name]), new_axis(count)
    values = []
    for dtype in (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT64, dtypes.UINT64):
        x = load(Buffer(dtype, (count,)), axis.size, sizes.less(axis.size, Symbol("n").size))
        values += [scalars.convert(x, other) for other in (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.UINT64)]
        usable = [(op, each.arity) for op, each in operations.OPERATIONS.items() if dtype in each.accepts]
        values += [apply(op, *[x, apply("neg", x)][:arity]) for op, arity in usable if dtype != dtypes.BFLOAT16]
    # A nest for each value keeps the small ones tiny, and those are compiled in another way.
    stores = [store(Buffer(value.dtype, (count,)), axis.size, value) for value in values]
    groups = [(item,) for item in stores] if count == 1 else [tuple(stores)]
    kernels = [launch.kernel for group in groups for launch in target.nest(Nest((axis,), (), group), {})]
    for image in target.compile(kernels).images:
        assert image.binary.startswith(b"\x7fELF")
        assert not re.search(rb"\0__[a-z]{3}", image.binary)
