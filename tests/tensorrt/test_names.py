"""Default names, as TensorRT's logs show them, and the calibration caches that are keyed by them."""

import numpy as np
import pytest

import stoker.tensorrt as trt
from stoker.tensorrt.names import respelled
from tests.support.networks import Bench, random


def test_layers_have_tensorrts_titles(bench, network):
    x, none = bench.input(random(1, 2, 3, 4)), trt.MatrixOperation.NONE
    layers = {
        "ElementWise": network.add_elementwise(x, x, trt.ElementWiseOperation.SUM),
        "Matrix Multiply": network.add_matrix_multiply(x, none, x, none),
        "Fully Connected": network.add_fully_connected(x, 1, random(24)),
        "Parametric ReLU": network.add_parametric_relu(x, x),
        "Ragged SoftMax": network.add_ragged_softmax(x, x),
        "Softmax": network.add_softmax(x),
        "LRN": network.add_lrn(x, 1, 1, 1, 1),
        "NMS": network.add_nms(x, x, x),
        "NonZero": network.add_non_zero(x),
        "GridSample": network.add_grid_sample(x, x),
        "ReverseSequence": network.add_reverse_sequence(x, x),
        "NormalizationV2": network.add_normalization_v2(x, x, x, 1),
        "LoopOutput": network.add_loop().add_loop_output(x, trt.LoopOutput.CONCATENATE),
        "Output": network.add_if_conditional().add_output(x, x),
    }
    for number, (title, layer) in enumerate(layers.items()):
        assert layer.get_output(0).name == f"{layer.name}_output" == f"(Unnamed Layer* {number}) [{title}]_output"


@pytest.mark.parametrize(("version", "suffixes"), [("10.13.0", ["", " (1)"]), ("8.6.1", ["_1", "_2"])])
def test_several_outputs_are_numbered_as_in_the_reported_release(bench, monkeypatch, version, suffixes):
    monkeypatch.setattr(trt, "__version__", version)
    layer = bench.network.add_topk(bench.input(random(3)), trt.TopKOperation.MAX, 1, 1)
    assert [layer.get_output(n).name for n in (0, 1)] == [f"(Unnamed Layer* 0) [TopK]_output{end}" for end in suffixes]


@pytest.mark.parametrize(
    ("cached", "name", "matches"),
    [
        ("3) [TopK]_output_1", "3) [TopK]_output", True),
        ("3) [TopK]_output", "3) [TopK]_output_1", True),
        ("3) [Topk]_output_1", "3) [TopK]_output", True),
        ("3) [Conditional Output]_output", "3) [Output]_output", True),
        ("3) [Plugin V3]_output", "3) [PluginV3_V3ONE]_output", True),
        ("3) [PluginV2Ext]_output_1", "3) [PluginV2Ext]_output (1)", True),
        ("3) [Lrn]_output", "4) [LRN]_output", False),
        ("3) [Scale]_output", "3) [LRN]_output", False),
    ],
)
def test_a_cache_may_spell_a_name_another_way(cached, name, matches):
    cached, name = (f"(Unnamed Layer* {each}" for each in (cached, name))
    assert respelled({cached: 2.0}, [name]) == ({name: 2.0} if matches else {})


@pytest.mark.parametrize("title", ["ElementWise", "Elementwise"])
def test_a_cached_range_reaches_the_layer_that_reads_the_tensor(title):
    class Cached(trt.IInt8EntropyCalibrator2):
        def read_calibration_cache(self):
            return f"TRT-8601-EntropyCalibration2\n(Unnamed Layer* 0) [{title}]_output: 3f800000\n".encode()

    bench, image = Bench(), random(1, 32, 4, 4)
    bench.config.set_flag(trt.BuilderFlag.INT8)
    bench.config.int8_calibrator = Cached()
    x = bench.input(image)
    twice = bench.network.add_elementwise(x, x, trt.ElementWiseOperation.SUM).get_output(0)
    layer = bench.network.add_convolution_nd(twice, 32, (1, 1), np.eye(32, dtype=np.float32))
    bench.network.mark_output(layer.get_output(0))
    np.testing.assert_allclose(bench.run()[0], np.round(2 * image), atol=1e-2)
