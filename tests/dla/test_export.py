import ast
import json
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import onnx
import pytest

import stoker.dla
from stoker.errors import UnsupportedError
from tests.support.dla import JETPACK_4, XAVIER, assert_export_matches, model_of

TWO_ISLANDS = model_of((1, 4, 8, 8), "conv = Conv(x, w) erf = Erf(conv) y = Relu(erf)", w=(4, 4, 3, 3))


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=1>(e)",
        "y = HardSwish(e)",
        "y = Mish(e)",
        "y = Gelu(e)",
        'y = Gelu<approximate="tanh">(e)',
        "s = Add(e, x) y = LayerNormalization(s, w, w)",
        "y = ReduceMin<noop_with_empty_axes=0>(e, i)",
        "u = Unsqueeze(e, i) y = Squeeze(u, i)",
        "s, y = Split<axis=2, num_outputs=2>(e)",
        "s = Shape(e) r = Reshape<allowzero=1>(e, s) y = Erf(r)",
    ],
)
def test_newer_operators_are_written_in_opset_11(body, tmp_path):
    model = model_of((2, 3, 5, 4), f"e = Erf(x) {body}", opset=20, w=(4,), i=[1])
    exported = assert_export_matches(model, stoker.dla.plan(model, rewrite=False, **JETPACK_4), tmp_path)
    assert [entry.version for entry in exported.opset_import] == [11]


@pytest.mark.parametrize(
    ("opset", "body", "scale"),
    [(10, 'Resize<mode="linear">', 2.0), (9, 'Upsample<mode="nearest">', 2.5), (10, 'Resize<mode="nearest">', 0.4)],
)
def test_an_old_resize_keeps_its_meaning(opset, body, scale, tmp_path):
    model = model_of((1, 2, 5, 5), f"y = {body}(x, scales)", opset=opset, scales=[1, 1, scale, scale])
    assert_export_matches(model, stoker.dla.plan(model, **XAVIER), tmp_path)


def test_an_operator_that_the_opset_lacks_is_named_and_nothing_is_written(tmp_path):
    plan = stoker.dla.plan(model_of((4, 4), "y = Trilu(x)"), **JETPACK_4)
    with pytest.raises(UnsupportedError, match=r"'y' \(Trilu\) cannot be written in opset 11"):
        stoker.dla.export(plan, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_branches_keep_the_tensors_that_they_read_from_outside(tmp_path):
    branches = (
        "then_branch = t () => (float[2, 4] p) {p = Add(n, w)}, else_branch = e () => (float[2, 4] q) {q = Abs(n)}"
    )
    body = f"a = Tanh(x) n = Neg(a) s = ReduceSum<keepdims=0>(x) c = Less(s, z) y = If<{branches}>(c)"
    model = model_of((2, 4), body, w=(4,), z=1e9)
    assert_export_matches(model, stoker.dla.plan(model), tmp_path)


def test_metadata_survives(tmp_path):
    model = model_of((1, 2, 2, 2), "y = Relu(x)")
    onnx.helper.set_model_props(model, {"names": "cat, dog"})
    assert assert_export_matches(model, stoker.dla.plan(model), tmp_path).metadata_props == model.metadata_props


def test_only_a_trtexec_that_can_place_layers_is_asked_to(tmp_path):
    stoker.dla.export(stoker.dla.plan(TWO_ISLANDS), tmp_path)
    assert "--useDLACore=0 --allowGPUFallback --fp16 --layerDeviceTypes=y:GPU" in (tmp_path / "trtexec.sh").read_text()
    stoker.dla.export(stoker.dla.plan(TWO_ISLANDS, **XAVIER), tmp_path)
    assert "--layerDeviceTypes" not in (tmp_path / "trtexec.sh").read_text()


def test_the_build_script_places_each_layer(tmp_path, monkeypatch):
    stoker.dla.export(stoker.dla.plan(TWO_ISLANDS, **XAVIER), tmp_path)
    script = tmp_path / "build_engine.py"
    ast.parse(script.read_text(), feature_version=(3, 6))
    tensorrt = MagicMock(DeviceType=SimpleNamespace(DLA="DLA", GPU="GPU"))
    builder = tensorrt.Builder()
    layers = [SimpleNamespace(name=node.name) for node in onnx.load(tmp_path / "model.onnx").graph.node]
    builder.create_network.return_value = SimpleNamespace(num_layers=len(layers), get_layer=layers.__getitem__)
    builder.build_serialized_network.return_value = b"engine"
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    placed = {call.args[0].name: call.args[1] for call in builder.create_builder_config().set_device_type.mock_calls}
    assert placed == {"conv": "DLA", "erf": "GPU", "y": "GPU"}
    assert (tmp_path / "model.engine").read_bytes() == b"engine"
    assert json.loads((tmp_path / "plan.json").read_text())["subgraphs"] == 1
