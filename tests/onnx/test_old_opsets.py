"""Opsets before 7, against NumPy and the models that old PyTorch exported."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import stoker
from tests.support.onnx_models import build, floats, parse
from tests.support.single_nodes import fed, run

X = floats(2, 3, 3, 3)
DATA = Path(onnx.__file__).parent / "backend/test/data"
EXPORTED = sorted(DATA.glob("pytorch-*/*"))
CHANGED = [path for path in EXPORTED if any(word in path.name.lower() for word in ("prelu", "broadcast", "addmm"))]


@pytest.mark.parametrize(("op", "function"), [("Sub", np.subtract), ("Mul", np.multiply), ("Less", np.less)])
@pytest.mark.parametrize(("shape", "axis"), [((3,), 1), ((2, 3), 0), ((3, 3), 1), ((3,), None), ((), 1)])
def test_broadcasting_starts_at_the_axis(op, function, shape, axis):
    other = np.array(floats(*shape, seed=1))
    placed = other if axis is None else other.reshape(shape + (1,) * (4 - axis - len(shape)))
    (actual,) = run(op, fed(X, 0), other, broadcast=1, axis=axis, opset=6)
    np.testing.assert_array_equal(actual, function(X, placed))


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1), (1, 3, 1, 1)])
def test_the_slope_of_prelu_is_for_each_channel(shape):
    slope = np.float32([0.1, 0.5, 0.9])
    (actual,) = run("PRelu", fed(X, 0, 3), slope.reshape(shape), opset=6)
    np.testing.assert_allclose(actual, np.where(X < 0, X * slope[:, None, None], X))


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("r = Relu<consumed_inputs=[0]>(x) y = Reshape<shape=[0, -1]>(r)", np.maximum(X, 0).reshape(2, -1)),
        ('i = Cast<to="INT32">(x) y = Cast<to="FLOAT">(i)', np.trunc(X)),
        ("y = Pad<paddings=[0, 0, 1, 0, 0, 0, 0, 2]>(x)", np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 2)])),
        ("y = Upsample<height_scale=2.0, width_scale=3.0>(x)", X.repeat(2, 2).repeat(3, 3)),
        ("y = Tile(x, two, one)", np.tile(X, (1, 2, 1, 1))),
        ("y = Concat(x, x)", np.tile(X, (1, 2, 1, 1))),
        ("y = GlobalLpPool<p=1.0>(x)", np.abs(X).sum((2, 3), keepdims=True)),
        ("y = Dropout<is_test=1, ratio=0.5>(x)", X),
        ("f = Flatten(x) y = Gemm<broadcast=1, transB=1>(f, f, two)", X.reshape(2, -1) @ X.reshape(2, -1).T + 2),
    ],
)
def test_opset_1(nodes, expected):
    model = parse(f"(float[n,3,3,3] x) => (y) {{ {nodes} }}", 1, one=np.float32(1), two=np.float32(2))
    before = model.SerializeToString()
    np.testing.assert_allclose(build(model).run({"x": X})["y"], expected, rtol=1e-5, atol=1e-5)
    assert model.SerializeToString() == before


def test_what_cannot_be_converted_is_named():
    with pytest.raises(stoker.StokerError, match=r"(?s)node 'subject' \(Dropout\).*opset 6.*Export the model"):
        run("Dropout", fed(X), is_test=0, opset=6)


@pytest.mark.parametrize("folder", CHANGED, ids=lambda path: path.name)
def test_exported(folder):
    """onnx 1.24 no longer ships these."""
    engine = build(folder / "model.onnx")
    inputs, outputs = (
        [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in sorted(folder.glob(f"*_0/{side}_*.pb"))]
        for side in ("input", "output")
    )
    actual = engine.run({info.name: x for info, x in zip(engine.inputs, inputs, strict=True)})
    for got, want in zip(actual.values(), outputs, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-6)
