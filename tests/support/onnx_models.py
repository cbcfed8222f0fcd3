"""Small models in ONNX's text syntax, and comparing their engines with onnxruntime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import stoker

ONNX = tuple(map(int, onnx.__version__.split(".")[:2]))
ONNXRUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def parse(text, opset=18, **arrays):
    """A model from `(inputs) => (outputs) { nodes }` and any functions after it. `arrays` become initializers."""
    local = ', "local": 1' * ("local." in text)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{local}]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items())
    return model


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def build(model, **options):
    return stoker.build(model, **{"device": "cpu", "optimization_level": 0, "timing_cache": False, **options})


def reference(model):
    """A function from inputs to onnxruntime's outputs by name, with its optimiser off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def assert_same(actual, expected, tolerance=1e-4):
    """The same names, types and shapes; integers exactly; floats within `tolerance` of the largest magnitude."""
    assert list(actual) == list(expected)
    for name, want in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        if want.dtype.kind == "f":
            scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale + 1e-7, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)


def assert_matches(model, *feeds, tolerance=1e-4, **options):
    """One engine gives onnxruntime's outputs for each feed. Returns the engine."""
    engine, expected = build(model, **options), reference(model)
    for feed in feeds:
        arrays = {name: np.asarray(value) for name, value in feed.items()}
        assert_same(engine.run(arrays), expected(arrays), tolerance)
    return engine
