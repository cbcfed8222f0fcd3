"""Attributes that exporters write in another type than their operator's."""

import numpy as np
import pytest
from onnx import numpy_helper

import stoker
from stoker.onnx.registry import OPERATORS
from tests.support.onnx_models import floats, reference
from tests.support.single_nodes import fed, run, single_node

ROW = fed(floats(2, 3, 6))
CASES = [
    ("Softmax", [ROW], {"axis": 1}),
    ("LeakyRelu", [ROW], {"alpha": 2.0}),
    ("Gelu", [ROW], {"approximate": "tanh"}),
    ("ArgMax", [ROW], {"axis": 2, "keepdims": 0}),
    ("Conv", [ROW, floats(3, 1, 2)], {"group": 3, "strides": [2], "auto_pad": "SAME_UPPER"}),
    ("MaxPool", [ROW], {"kernel_shape": [3], "strides": [2], "ceil_mode": 0}),
    ("RNN", [ROW, floats(1, 2, 6), floats(1, 2, 2)], {"hidden_size": 2, "clip": 1.0, "activations": ["Relu"]}),
    ("HannWindow", [np.int64(8)], {"periodic": 0}),
]


def in_the_other_rank(value):
    return value[0] if isinstance(value, list) else [value]


def in_the_other_kind(value):
    if isinstance(value, list):
        return list(map(in_the_other_kind, value))
    return {int: float, float: int, str: str}[type(value)](value)


def as_tensor(value):
    return value if np.array(value).dtype.kind == "U" else numpy_helper.from_array(np.array(value))


@pytest.mark.parametrize("respell", [in_the_other_rank, in_the_other_kind, as_tensor])
@pytest.mark.parametrize(("op", "operands", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_spelling_does_not_change_the_meaning(op, operands, attributes, respell):
    model, feed = single_node(op, *operands, **attributes)
    (actual,) = run(op, *operands, **{name: respell(value) for name, value in attributes.items()})
    np.testing.assert_allclose(actual, reference(model)(feed)["y0"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("Softmax", {"axis": [0, 1]}, r"axis=\[0, 1\] must be a whole number"),
        ("Softmax", {"axis": 0.5}, "axis=0.5 must be a whole number"),
        ("ArgMax", {"keepdims": "0"}, "keepdims='0' must be 0 or 1"),
        ("LeakyRelu", {"alpha": "big"}, "alpha='big' must be a number"),
        ("Gelu", {"approximate": 1}, "approximate=1 must be text"),
        ("MaxPool", {"kernel_shape": [2], "strides": [1.5]}, r"strides=\[1.5\] must be a list of whole numbers"),
        ("MaxPool", {"kernel_shape": [2], "stride": [1]}, r"stride=\[1\] is not supported"),
        ("PRelu", {"slope": 0.5}, "slope=0.5 must be an input"),
    ],
)
def test_nonsense_is_refused_by_name(op, attributes, message):
    with pytest.raises(stoker.StokerError, match=rf"node 'subject' \({op}\): its attribute {message}"):
        run(op, ROW, **attributes)


def test_every_operators_annotations_can_be_read():
    assert all(operator.signature.parameters for versions in OPERATORS.values() for operator in versions)
