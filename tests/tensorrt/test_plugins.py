"""Python plugins. The emulated GPU's memory is the host's, so NumPy can stand in for their kernels there too."""

import numpy as np
import pytest

import stoker.tensorrt as trt
import stoker.tensorrt.plugin as trtp
from stoker.runtime.cuda import find_gpu
from stoker.runtime.tensors import RawTensor
from tests.support.networks import Bench, infer, random
from tests.support.onnx_models import parse


def at(address, shape, dtype=np.float32):
    return RawTensor(address, np.dtype(dtype), tuple(shape), find_gpu())


class Repeat(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    """Repeats each row."""

    def __init__(self, times):
        trt.IPluginV3.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace, self.num_outputs = "Repeat", "1", "", 1
        self.times = times

    def get_output_data_types(self, input_types):
        return [input_types[0]]

    def get_output_shapes(self, inputs, shape_inputs, expr_builder):
        shape = trt.DimsExprs(inputs[0])
        times = shape_inputs[0][0] if shape_inputs else expr_builder.constant(self.times)
        shape[0] = expr_builder.operation(trt.DimensionOperation.PROD, shape[0], times)
        return [shape]

    def supports_format_combination(self, pos, in_out, num_inputs):
        return in_out[pos].desc.type == trt.float32 and in_out[pos].desc.format == trt.TensorFormat.LINEAR

    def get_fields_to_serialize(self):
        return trt.PluginFieldCollection([trt.PluginField("times", np.array([self.times]), trt.PluginFieldType.INT64)])

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        x, shape = at(inputs[0], input_desc[0].dims).read(stream), output_desc[0].dims
        if np.isnan(x).any():
            raise ValueError("not a number")
        at(outputs[0], shape).write(np.repeat(x, shape[0] // len(x), axis=0), stream)


class RepeatCreator(trt.IPluginCreatorV3One):
    name = "Repeat"
    field_names = trt.PluginFieldCollection([trt.PluginField("times", np.array([]), trt.PluginFieldType.INT64)])

    def create_plugin(self, name, fc, phase):
        return Repeat(int(fc[0].data[0]))


@pytest.fixture
def creator():
    registry, made = trt.get_plugin_registry(), RepeatCreator()
    assert registry.register_creator(made, "")
    yield made
    registry.deregister_creator(made)


@pytest.mark.usefixtures("on_each_device")
def test_a_v3_plugin_named_by_an_onnx_node(creator):
    text = "(float[n, 2] x) => (float[?, 2] y) { a = Neg(x) b = Repeat <times = 3> (a) y = Relu(b) }"
    bench = Bench().parse(parse(text, opset=13))
    assert (bench.network[1].type, bench.network[1].get_output(0).shape) == (trt.LayerType.PLUGIN_V3, (-1, 2))
    engine = bench.engine()
    context = engine.create_execution_context()
    assert infer(context, {"x": random(2, 2) * np.nan}) is None
    assert "raised ValueError: not a number" in bench.logger.text
    for x in (random(2, 2), random(5, 2)):
        np.testing.assert_array_equal(infer(context, {"x": x})[0], np.repeat(np.maximum(-x, 0), 3, axis=0))
    trt.get_plugin_registry().deregister_creator(creator)
    assert trt.Runtime(bench.logger).deserialize_cuda_engine(engine.serialize()) is None
    assert "register_creator" in bench.logger.text


def test_a_registered_creator_wins_over_a_stock_plugin():
    creator, registry = RepeatCreator(), trt.get_plugin_registry()
    creator.name = "GroupNormalizationPlugin"
    model = parse("(float[n, 2] x) => (float[?, 2] y) { y = GroupNormalizationPlugin <times = 3> (x) }")
    registry.register_creator(creator)
    try:
        assert Bench().parse(model).network[0].type is trt.LayerType.PLUGIN_V3
    finally:
        registry.deregister_creator(creator)


def test_a_v3_plugin_added_by_hand_with_a_shape_input(bench, creator):
    layer = bench.network.add_plugin_v3([bench.input(random(2, 3))], [bench.input(np.int32([4]))], Repeat(0))
    bench.check(layer, np.repeat(random(2, 3), 4, axis=0))


def test_a_plugin_that_refuses_the_types_fails_the_build(bench, creator):
    layer = bench.network.add_plugin_v3([bench.input(np.int32([[1]]))], [], Repeat(2))
    bench.network.mark_output(layer.get_output(0))
    assert bench.plan() is None
    assert "linear INT32" in bench.logger.text


@trtp.register("tests::above")
def _describe_above(x: trtp.TensorDesc, limit: float) -> tuple[trtp.TensorDesc, trtp.TensorDesc]:
    count = trtp.size_tensor(x.shape_expr[0] // 2, x.shape_expr[0])
    return trtp.from_shape_expr((count.expr(), 2), x.dtype), count


@trtp.impl("tests::above")
def _above(x: trtp.Tensor, limit: float, outputs: tuple[trtp.Tensor], stream: int):
    rows = at(x.data_ptr, x.shape).read(stream)
    kept = rows[rows[:, 0] > limit]
    at(outputs[0].data_ptr, kept.shape).write(kept, stream)
    at(outputs[1].data_ptr, (), np.int32).write(len(kept), stream)


@trtp.register("tests::bump")
def _describe_bump(x: trtp.TensorDesc, by: np.ndarray, mode: str) -> trtp.TensorDesc:
    return x.aliased()


@trtp.impl("tests::bump")
def _bump(x: trtp.Tensor, by: np.ndarray, mode: str, outputs, stream):
    at(x.data_ptr, x.shape).write(getattr(np, mode)(at(x.data_ptr, x.shape).read(stream), by), stream)


@pytest.mark.usefixtures("on_each_device")
def test_decorated_plugins_in_place_and_with_a_size_of_their_own(bench):
    x, by = random(9, 2), np.float32([1, 2])
    bumped = bench.network.add_plugin(trtp.op.tests.bump(bench.input(x, (-1, 2)), by=by, mode="subtract"))
    layer = bench.network.add_plugin(trt.plugin.op.tests.above(bumped.get_output(0), limit=-1.0))
    kept = (x - by)[x[:, 0] > 0]
    bench.check(layer, kept, np.int32(len(kept)))


def test_efficient_nms_from_the_registry(bench):
    creator = trt.get_plugin_registry().get_plugin_creator("EfficientNMS_TRT", "1", "")
    settings = {"score_threshold": np.float32(0.3), "iou_threshold": np.float32(0.5), "max_output_boxes": np.int32(3)}
    fields = trt.PluginFieldCollection([trt.PluginField(name, value) for name, value in settings.items()])
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6], [8, 8, 9, 9]]])
    scores = np.float32([[[0.8], [0.9], [0.5], [0.1]]])
    layer = bench.network.add_plugin_v2([bench.input(boxes), bench.input(scores)], creator.create_plugin("nms", fields))
    kept = np.float32([[boxes[0, 1], boxes[0, 2], [0, 0, 0, 0]]])
    bench.check(layer, np.int32([[2]]), kept, np.float32([[0.9, 0.5, 0]]))


def test_a_compiled_plugin_library_is_refused(bench):
    assert trt.init_libnvinfer_plugins(bench.logger, "")
    assert trt.get_plugin_registry().load_library("libmine.so") is None
    assert "C++ ABI" in bench.logger.text and "Python plugin" in bench.logger.text
