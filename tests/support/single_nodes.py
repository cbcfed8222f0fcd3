"""Models of one node, for comparing an operator with an independent implementation."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.onnx_models import assert_matches, build, reference


@dataclass(frozen=True)
class Fed:
    """An input of the model, as opposed to a constant. Its `free` axes have no size until it runs."""

    array: np.ndarray
    free: tuple[int, ...] = ()


def fed(array, *free):
    return Fed(np.asarray(array), free)


def single_node(op, *operands, opset=21, domain="", outputs=1, attributes=(), **named):
    """The model and its feed. An operand is `fed`, a constant, or None if omitted. `outputs` is a count or names.

    `attributes` holds those whose names this function takes for itself.
    """
    names = ["" if operand is None else f"x{at}" for at, operand in enumerate(operands)]
    results = [f"y{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
    inputs, constants, feed = [], [], {}
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, Fed):
            array = feed[name] = operand.array
            shape = [f"{name}_{axis}" if axis in operand.free else size for axis, size in enumerate(array.shape)]
            inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
        elif operand is not None:
            constants.append(numpy_helper.from_array(np.asarray(operand), name))
    node = helper.make_node(op, names, results, "subject", domain=domain, **dict(attributes), **named)
    graph = helper.make_graph([node], op, inputs, [onnx.ValueInfoProto(name=x) for x in results if x], constants)
    opsets = [helper.make_opsetid(name, version) for name, version in {domain: 1, "": opset}.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def check(op, *operands, tolerance=1e-4, **options):
    """The node gives what onnxruntime gives."""
    model, feed = single_node(op, *operands, **options)
    return assert_matches(model, feed, tolerance=tolerance)


def run(op, *operands, **options):
    """The node's outputs, in order."""
    model, feed = single_node(op, *operands, **options)
    return list(build(model).run(feed).values())


def standard(op, *arrays, **options):
    """The first output of one of ONNX's operators, from onnxruntime."""
    model, feed = single_node(op, *(None if array is None else fed(array) for array in arrays), **options)
    return reference(model)(feed)["y0"]


def assert_close(actual, expected, tolerance=1e-5):
    """Two lists of outputs have the same shapes, and values within `tolerance` of the largest magnitude."""
    for got, want in zip(actual, expected, strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())
