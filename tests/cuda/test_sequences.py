"""Sort, NMS and PrefixScan against the NumPy evaluator."""

import numpy as np
import pytest

from stoker.ir import dtypes, functions
from stoker.ir import primitives as p
from stoker.ir.trace import emit
from stoker.targets.cuda import sequences
from tests.support.gpu_kernels import assert_matches

pytestmark = pytest.mark.usefixtures("cuda")


def compiled(*values):
    return pytest.param(*values, marks=pytest.mark.compiles)


def sort(count, descending):
    return lambda x: emit(p.Sort(x.shape[1] if count is None else count, descending), x)


def with_ties(shape, dtype):
    x = np.random.default_rng(0).integers(-40, 40, shape).astype(dtypes.dtype_named(dtype))
    if x.dtype in dtypes.FLOATS:
        x[:, 5:35:5] = [np.nan, -0.0, np.inf, -np.inf, -np.nan, 0.0]
    return x


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "dtype",
    ["float32", compiled("float64"), compiled("bfloat16"), "int8", "int64", compiled("uint32"), "uint64", "bool"],
)
def test_sort_is_stable_with_nan_greatest(dtype, descending):
    assert_matches(sort(None, descending), with_ties((2, 70), dtype))


@pytest.mark.parametrize(("count", "free"), [(None, ()), (5, ()), compiled(None, (1,)), (70, (0, 1))])
def test_long_rows_are_merged_in_passes(count, free, monkeypatch):
    for name, value in {"_RUN": 32, "_LONGEST_SINGLE_RUN": 32, "_MERGED_AT_ONCE": 2}.items():
        monkeypatch.setattr(sequences, name, value)
    assert_matches(sort(count, True), with_ties((2, 300), "float32"), free=free)


@pytest.mark.compiles
def test_top_of_a_long_row():
    assert_matches(sort(20, True), with_ties((1, 2100), "float32"))


@pytest.mark.parametrize(
    ("boxes", "count", "floor", "free"),
    [
        (1, 2, 0, ()),
        (50, 10, 0.3, ()),
        (50, 60, 2, ()),
        (120, 3, 0.1, ()),
        compiled(300, 300, 0.1, (0, 1, 2)),
        compiled(400, 50, 0.1, ()),
    ],
)
@pytest.mark.parametrize("at_once", [32, 1024])
def test_suppress_takes_boxes_greedily(boxes, count, floor, free, at_once, monkeypatch):
    monkeypatch.setattr(sequences, "_MOST_SETTLED_AT_ONCE", at_once)
    random = np.random.default_rng(0)
    low = random.uniform(0, 20, (2, boxes, 2))
    corners = np.concatenate([low, low + random.integers(0, 9, low.shape)], axis=2).reshape(2, boxes, 4)
    scores = random.integers(0, 200, (2, 3, boxes)) / 200
    scores[0, 0, 0] = np.nan
    arrays = [np.array(each, np.float32) for each in (corners, scores, 0.2, floor)]
    assert_matches(lambda *operands: emit(p.NMS(count), *operands), *arrays, free=free)


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "free"),
    [
        ("add", "int64", (19, 36), ()),
        compiled("add", "int8", (1, 20000), ()),
        compiled("max", "float16", (3, 3000), (0, 1)),
        ("mul", "uint32", (3, 70), (1,)),
        compiled("min", "bool", (3, 70), ()),
    ],
)
def test_scans(op, dtype, shape, free):
    assert_matches(lambda x: functions.prefix_scan(op, x, 1), with_ties(shape, dtype), free=free)
