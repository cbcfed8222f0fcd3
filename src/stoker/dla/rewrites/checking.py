"""Running a rewritten layer and its original on the same random inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from stoker.dla.network import Network, PlanLayer, PlanTensor, live_layers
from stoker.dla.writing import to_model

# Relative to the output's largest magnitude, by the bytes in an element. Exact rewrites differ only by rounding.
_TOLERANCE = {1: 0.0, 2: 1e-2, 4: 1e-4, 8: 1e-4}
# Wide enough to reach both sides of the usual clips and gates.
_SPREAD = 4.0


def agrees(original: PlanLayer, replacement: Sequence[PlanLayer], network: Network) -> bool:
    outputs = tuple(tensor for tensor in original.outputs if tensor.name)
    made = {tensor for layer in replacement for tensor in layer.outputs}
    inputs = tuple(dict.fromkeys(tensor for layer in replacement for tensor in layer.variables if tensor not in made))
    # A replacement may have absorbed the layer before the original.
    absorbed = [layer for layer in network.before(original) if not set(layer.outputs) & set(inputs)]
    generator = np.random.default_rng(0)
    feeds = {tensor.name: _sample(tensor, generator) for tensor in inputs}
    opset = max(original.opset, 13)
    expected, actual = (
        _run(to_model(Network(live_layers(layers, outputs), inputs, outputs, opset)), feeds)
        for layers in ([*absorbed, original], replacement)
    )
    return all(_close(*pair) for pair in zip(expected, actual, strict=True))


def _sample(tensor: PlanTensor, generator: np.random.Generator) -> np.ndarray:
    values = generator.standard_normal(tensor.shape, np.float32) * _SPREAD
    return np.asarray(values > 0 if tensor.dtype == np.bool_ else values, tensor.dtype)


def _close(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.shape != actual.shape:
        return False
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    bound = _TOLERANCE[expected.itemsize] * float(scale)
    return np.allclose(actual, expected, rtol=0, atol=bound, equal_nan=True)


def _run(model: onnx.ModelProto, feeds: Mapping[str, np.ndarray]) -> list[Any]:
    try:
        import onnxruntime
    except ImportError:
        return list(ReferenceEvaluator(model).run(None, dict(feeds)))
    # ONNX's evaluator pools in Python loops, which takes minutes at real sizes; onnxruntime is used where installed.
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except (errors.NotImplemented, errors.Fail):
        # It lacks some types, and the newest opsets.
        return list(ReferenceEvaluator(model).run(None, dict(feeds)))
    return list(session.run(None, feeds))
