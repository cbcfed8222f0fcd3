import numpy as np
import pytest

from stoker.ir import dtypes
from stoker.ir.evaluate import evaluate_primitive
from stoker.ir.primitives import NMS, Sort
from stoker.loops.buffers import Buffer, whole
from stoker.targets.cpu.nms import nms_launch
from stoker.targets.cpu.sorting import sort_launch
from stoker.targets.cpu.target import CpuTarget
from tests.support.native import HOST


def assert_matches(primitive, launch, arrays):
    (expected,) = evaluate_primitive(primitive, arrays, {})
    bench = CpuTarget(HOST, 2).bench({})
    buffers = [Buffer(array.dtype, array.shape) for array in (*arrays, expected)]
    for buffer, array in zip(buffers, arrays, strict=False):
        bench.write(buffer, array)
    bench.run([launch(*map(whole, buffers))])
    np.testing.assert_array_equal(bench.read(buffers[-1]).reshape(expected.shape), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "int64", "uint64", "bool"])
@pytest.mark.parametrize(("count", "descending"), [(0, False), (1, True), (20, True), (300, False)])
def test_sort_is_stable_with_nan_greatest(dtype, count, descending):
    x = np.random.default_rng(0).integers(-40, 40, (17, 300)).astype(dtype)
    if x.dtype in dtypes.FLOATS:
        x[:, 5:65:10] = [np.nan, -0.0, np.inf, -np.inf, -np.nan, 0.0]
    assert_matches(Sort(count, descending), lambda *at: sort_launch(HOST, *at, descending=descending), [x])


@pytest.mark.parametrize(
    ("boxes", "count", "floor"), [(0, 2, 0), (50, 10, 0.3), (50, 60, 2), (50, 50, -np.inf), (2500, 2500, 0.1)]
)
def test_suppress_takes_boxes_greedily(boxes, count, floor):
    random = np.random.default_rng(0)
    low = random.uniform(0, 20, (2, boxes, 2))
    corners = np.concatenate([low, low + random.integers(0, 9, low.shape)], axis=2)
    scores = random.integers(0, 200, (2, 3, boxes)) / 200
    scores[:, :, 3:48:9] = [np.nan, -0.0, np.inf, -np.inf, -1][: boxes and 5]
    arrays = [np.array(each, np.float32) for each in (corners, scores, 0.2, floor)]
    assert_matches(NMS(count), lambda *at: nms_launch(HOST, *at), arrays)
