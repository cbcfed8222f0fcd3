"""Parsing a model, looking at its layers and editing them."""

import numpy as np
import onnx
import pytest

import stoker.tensorrt as trt
from tests.support.networks import random, run_model

X = random(2, 3, 6, 6)


def classifier():
    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["": 11]>
        classifier (float[batch, 3, 6, 6] x) => (float[batch, 4] y) {
            [conv] features = Conv <pads = [1, 1, 1, 1]> (x, w)
            [gate] gated = Sigmoid(features)
            [mean] pooled = ReduceMean <axes = [2, 3], keepdims = 0> (gated)
            y = Softmax(pooled)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(4, 3, 3, 3), "w"))
    return model


@pytest.fixture
def parser(bench):
    return trt.OnnxParser(bench.network, bench.logger)


@pytest.fixture
def parsed(bench, parser):
    assert parser.parse(classifier().SerializeToString())
    bench.feeds["x"] = X
    return bench.network


def expected(model=None, x=X):
    return run_model(model or classifier(), {"x": x})[0]


def test_layers_have_tensorrt_types_and_onnx_names(bench, parsed):
    assert [layer.type.name for layer in parsed] == ["CONVOLUTION", "ACTIVATION", "REDUCE", "SOFTMAX"]
    assert [layer.name for layer in parsed][:3] == ["conv", "gate", "mean"]
    assert (parsed.num_inputs, parsed.get_input(0).shape, parsed[1].get_output(0).shape) == (
        1,
        (-1, 3, 6, 6),
        (-1, 4, 6, 6),
    )
    np.testing.assert_allclose(bench.run()[0], expected(), rtol=1e-5)


def test_downcasting_shows_the_settings(parsed):
    conv, gate, mean, _ = parsed
    conv.__class__, gate.__class__, mean.__class__ = trt.IConvolutionLayer, trt.IActivationLayer, trt.IReduceLayer
    shown = {name: getattr(conv, name) for name in dir(conv) if not hasattr(trt.ILayer, name)}
    assert (shown["padding_nd"], shown["num_output_maps"], shown["kernel"].size) == ((1, 1), 4, 108)
    assert (gate.type, mean.axes) == (trt.ActivationType.SIGMOID, 0b1100)
    assert parsed[1].type == trt.LayerType.ACTIVATION


def test_a_parsed_layer_can_be_changed(bench, parsed):
    conv = parsed[0]
    conv.__class__ = trt.IConvolutionLayer
    assert conv.get_output(0).shape == (-1, 4, 6, 6)
    conv.stride_nd = (2, 2)
    assert parsed[1].get_output(0).shape == (-1, 4, 3, 3)
    model = classifier()
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("strides", [2, 2]))
    np.testing.assert_allclose(bench.run()[0], expected(model), rtol=1e-5)


def test_renaming_reshaping_and_retyping(bench, parsed):
    x, y = parsed.get_input(0), parsed.get_output(0)
    x.name, x.shape, x.dtype, y.name, y.dtype = "gated", (2, 3, 6, 6), trt.float16, "scores", trt.float16
    bench.feeds = {"gated": X.astype(np.float16)}
    assert y.shape == (2, 4)
    assert [output.name for output in bench.model().graph.output] == ["scores"]
    actual, wanted = bench.run()[0], expected().astype(np.float16)
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_allclose(actual, wanted, atol=2e-3)


def test_marking_an_inner_tensor_leaves_the_rest(bench, parsed):
    parsed.mark_output(parsed[1].get_output(0))
    y, gated = bench.run()
    np.testing.assert_allclose(y, expected(), rtol=1e-6)
    assert gated.shape == (2, 4, 6, 6)


def test_layers_are_added_before_and_after_an_old_opset(bench, parsed):
    parsed[0].set_input(0, parsed.add_activation(parsed.get_input(0), trt.ActivationType.RELU).get_output(0))
    y = parsed.get_output(0)
    parsed.unmark_output(y)
    bench.check(parsed.add_reduce(y, trt.ReduceOperation.MAX, 0b10, False), expected(x=X.clip(0)).max(1))


def test_a_constant_built_by_hand_feeds_a_parsed_node(bench, network, parser):
    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["": 11]>
        fold (float[2, 3, 6, 6] x) => (float[2, 108] y) <int64[2] sizes = {2, -1}> {
            flat = Reshape(x, sizes)
            y = Relu(flat)
        }""")
    assert parser.parse(model.SerializeToString())
    network[0].set_input(1, bench.constant([6, -1], np.int64))
    bench.feeds["x"] = X
    assert network.get_output(0).shape == (6, 36)
    np.testing.assert_array_equal(bench.run()[0], X.reshape(6, 36).clip(0))


def test_subgraphs_follow_a_renamed_tensor(bench, network, parser):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 16]>
        choose (bool c, float[2] x) => (float[2] y) {
            y = If(c) <then_branch = a () => (float[2] p) { p = Neg(x) },
                       else_branch = b () => (float[2] q) { q = Abs(x) }>
        }""")
    assert parser.parse(model.SerializeToString())
    network.get_input(1).name = "values"
    bench.feeds = {"c": np.array(True), "values": np.float32([1, -2])}
    bench.check(network.add_unary(network.get_output(0), trt.UnaryOperation.SIGN), np.float32([-1, 1]))


def test_pins_travel_as_metadata(bench, parsed):
    parsed[1].precision = trt.float16
    assert [{each.key: each.value for each in node.metadata_props} for node in bench.model().graph.node] == [
        {},
        {"stoker.precision": "fp16"},
        {},
        {},
    ]


def test_external_weights_are_found_beside_the_file(bench, parser, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(classifier(), path, save_as_external_data=True, size_threshold=0)
    assert parser.parse(path.read_bytes(), str(path))
    bench.feeds["x"] = X
    np.testing.assert_allclose(bench.run()[0], expected(), rtol=1e-5)


def test_unreadable_models_are_errors(bench, parser, tmp_path):
    assert not parser.parse(b"not a model")
    assert not parser.parse(b"")
    assert not parser.parse_from_file(str(tmp_path / "absent.onnx"))
    assert [parser.get_error(i).code() for i in range(parser.num_errors)] == [
        trt.ErrorCode.MODEL_DESERIALIZE_FAILED
    ] * 3
    assert "absent.onnx" in bench.logger.text


def test_an_unknown_operator_is_named(network, parser):
    model = classifier()
    model.graph.node[1].op_type = "Mystery"
    assert parser.supports_model(model.SerializeToString()) == (False, [([0], True), ([1], False), ([2, 3], True)])
    assert str(parser.get_error(0)).startswith(
        "In node 1 with name: gate and operator: Mystery (parse): UNSUPPORTED_NODE"
    )
    assert network.num_layers == 0
