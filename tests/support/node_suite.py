"""ONNX's own node tests: which are in scope, which fail and why, and how one is run."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from tests.support.onnx_models import ONNX

_NOISY_ZERO = "it expects 1.9e-7, a rounding error of NumPy's, where the answer is 0; the tolerance is 1e-7"
KNOWN_FAILURES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts the overhang of ceil_mode as padding; onnxruntime and Stoker count only the declared pads"
    ),
    "test_dft_inverse": _NOISY_ZERO,
    "test_dft_inverse_opset19": _NOISY_ZERO,
}
"""The reason for each test that fails, on either target."""
if ONNX < (1, 24):
    _UNROUNDED = "it divides by the output's length before that is rounded; onnx 1.24 corrects the case"
    KNOWN_FAILURES |= {
        "test_maxunpool_export_with_output_shape": "its indices count in another shape; onnx 1.24 corrects the case",
        "test_resize_downsample_scales_cubic_align_corners": _UNROUNDED,
        "test_resize_downsample_scales_linear_align_corners": _UNROUNDED,
    }

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _is_in_scope(case):
    """The default domain, numeric tensors in and out, and nothing that is random, trains or decodes images."""
    graph = case.model.graph
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    return (
        not any(node.domain or node.op_type in (*_RANDOM, "ImageDecoder") for node in _nodes(graph))
        and {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING}.isdisjoint(types)
        and "training" not in case.name
    )


@functools.cache
def cases():
    """The tests in scope by name, in a fixed order."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of them divide by zero or overflow on purpose.
        found = collect_testcases()
    return {case.name: case for case in sorted(found, key=lambda case: case.name) if _is_in_scope(case)}


def _array(item):
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)


def _comparable(want, got):
    """NumPy 1 cannot compare the 8-bit and smaller floats within a tolerance."""
    if want.dtype == got.dtype and want.dtype.itemsize == 1 and want.dtype.name.startswith("float"):
        return want.astype(np.float32), got.astype(np.float32)
    return want, got


def check(case, run):
    """Compare `run(inputs by name)` with each data set, by the suite's own comparison and tolerances."""
    names = [value.name for value in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        actual = run(dict(zip(names, map(_array, inputs), strict=True)))
        pairs = [_comparable(_array(want), got) for want, got in zip(outputs, actual.values(), strict=True)]
        Runner.assert_similar_outputs(*map(list, zip(*pairs, strict=True)), rtol=case.rtol, atol=case.atol)
