"""Networks in the style of releases 7 and 8, whose shapes leave the batch out. Each row is checked on its own."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import stoker.tensorrt as trt
from tests.support.networks import Bench, Buffer, random

MOST = 4
X = random(MOST, 4, 5, 6)
SUM, NONE = trt.ElementWiseOperation.SUM, trt.MatrixOperation.NONE


class Rows(Bench):
    """Inputs are given for all rows, and each output with its formula for one."""

    def __init__(self):
        super().__init__()
        self.builder.max_batch_size = MOST
        self.formulas = []

    def rows(self, array):
        return self.input(array, array.shape[1:])

    def expect(self, layer, *formulas, **settings):
        for name, value in settings.items():
            setattr(layer, name, value)
        for index, formula in enumerate(formulas):
            self.network.mark_output(layer.get_output(index))
            self.formulas.append(formula)
        return layer.get_output(0)

    def execute(self, context, count):
        """Whether it ran, and outputs that have room for one row too many."""
        engine = context.engine
        shapes = {name: (MOST + 1, *engine.get_binding_shape(name)) for name in list(engine)[len(self.feeds) :]}
        outputs = [Buffer(np.full(shapes[name], 77, trt.nptype(engine.get_binding_dtype(name)))) for name in shapes]
        bindings = [*map(Buffer, self.feeds.values()), *outputs]
        succeeded = context.execute(count, bindings) if count % 2 else context.execute_async(count, bindings, 0)
        return succeeded, [each.read() for each in outputs]

    def check_rows(self):
        context = self.engine().create_execution_context()
        for count in (3, MOST, 1):
            succeeded, outputs = self.execute(context, count)
            assert succeeded, self.logger.text
            for number, (actual, formula) in enumerate(zip(outputs, self.formulas, strict=True)):
                expected = np.stack([formula(row) for row in range(count)])
                assert actual[:count].shape == expected.shape, number
                np.testing.assert_allclose(actual[:count], expected, rtol=1e-4, atol=1e-5, err_msg=f"output {number}")
                assert (actual[count:] == 77).all()
        return context


@pytest.fixture
def bench():
    return Rows()


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def convolved(x, kernel):
    return np.einsum("chwrs,kcrs->khw", sliding_window_view(x, kernel.shape[2:], axis=(1, 2)), kernel)


def test_windows_take_the_last_axes(bench, network, on_each_device):
    x, kernel, matrix, gains = bench.rows(X), random(3, 4, 2, 2), random(3, 120), random(4)
    bench.expect(network.add_convolution(x, 3, (2, 2), kernel), lambda n: convolved(X[n], kernel))
    bench.expect(
        network.add_deconvolution(x, 3, (2, 2), kernel),
        lambda n: np.einsum("chw,ckrs->khrws", X[n], kernel.reshape(4, 3, 2, 2)).reshape(3, 10, 12),
        stride=(2, 2),
    )
    bench.expect(network.add_pooling(x, trt.PoolingType.MAX, (5, 6)), lambda n: X[n].max((1, 2), keepdims=True))
    bench.expect(network.add_fully_connected(x, 3, matrix), lambda n: (matrix @ X[n].ravel()).reshape(3, 1, 1))
    bench.expect(network.add_scale(x, trt.ScaleMode.CHANNEL, None, gains), lambda n: X[n] * gains[:, None, None])
    bench.expect(network.add_padding(x, (1, 0), (0, 2)), lambda n: np.pad(X[n], [(0, 0), (1, 0), (0, 2)]))
    squares = sliding_window_view(np.pad(X**2, [(0, 0), (1, 1), (0, 0), (0, 0)]), 3, axis=1).mean(-1)
    bench.expect(network.add_lrn(x, 3, 0.5, 0.75, 2.0), lambda n: X[n] / (2 + 0.5 * squares[n]) ** 0.75)
    bench.expect(network.add_resize(x), lambda n: X[n].repeat(2, 1), scales=(1, 2, 1))
    bench.expect(network.add_resize(x), lambda n: X[n].repeat(2, 2), shape=(4, 5, 12))
    assert "Loop" not in [node.op_type for node in bench.model().graph.node]
    bench.check_rows()


def test_axes_do_not_count_the_batch(bench, network):
    x = bench.rows(X)
    bench.expect(network.add_softmax(x), lambda n: softmax(X[n], 0))
    bench.expect(network.add_softmax(x), lambda n: softmax(X[n], 2), axes=4)
    bench.expect(network.add_reduce(x, trt.ReduceOperation.SUM, 0b111, False), lambda n: X[n].sum())
    top = network.add_topk(x, trt.TopKOperation.MIN, 2, 1)
    bench.expect(top, lambda n: np.sort(X[n], 0)[:2], lambda n: np.argsort(X[n], 0)[:2])
    bench.expect(network.add_slice(x, (1, 0, 5), (2, 5, 3), (2, 1, -2)), lambda n: X[n, 1::2, :, ::-2])
    bench.expect(
        network.add_shuffle(x),
        lambda n: X[n].transpose(1, 2, 0).reshape(5, -1).T,
        first_transpose=(1, 2, 0),
        reshape_dims=(0, -1),
        second_transpose=(1, 0),
    )
    steps = np.float32([0.01, 0.02, 0.03, 0.04])
    quantized = network.add_quantize(x, bench.constant(steps, np.float32))
    bench.expect(quantized, lambda n: np.round(X[n] / steps[:, None, None]).clip(-128, 127), axis=0)
    bench.check_rows()


def test_constants_and_broadcast_inputs_serve_every_row(bench, network):
    plane, table, picks = random(1, 5, 6), random(1, 6, 3), np.int32([[1, 0], [2, 2], [0, 3], [3, 1]])
    x, indices, shared = bench.rows(X), bench.rows(picks), bench.input(plane)
    shared.broadcast_across_batch = True
    constant, weights = bench.constant(plane, np.float32), bench.constant(table, np.float32)
    bench.expect(network.add_elementwise(shared, x, SUM), lambda n: X[n] + plane)
    bench.expect(network.add_concatenation([constant, x]), lambda n: np.concatenate([plane, X[n]]))
    bench.expect(network.add_elementwise(constant, shared, SUM), lambda n: 2 * plane)
    bench.expect(network.add_matrix_multiply(x, NONE, weights, NONE), lambda n: X[n] @ table)
    bench.expect(network.add_gather(x, indices, 1), lambda n: X[n][:, picks[n]])
    bench.expect(network.add_gather(x, bench.constant([3, 0]), 0), lambda n: X[n, [3, 0]])
    bench.expect(network.add_gather(constant, indices, 2), lambda n: plane[:, :, picks[n]])
    bench.expect(network.add_gather(bench.constant(table[0], np.float32), indices, 0), lambda n: table[0, picks[n]])
    bench.check_rows()


def test_any_other_layer_runs_row_by_row(bench, network):
    x = bench.rows(X)
    bench.expect(network.add_einsum([x, x], "abc,abd->cd"), lambda n: np.einsum("abc,abd->cd", X[n], X[n]))
    flat = network.add_shuffle(x)
    flat.set_input(
        1, network.add_gather(network.add_shape(x).get_output(0), bench.constant([2, 0, 1]), 0).get_output(0)
    )
    bench.expect(flat, lambda n: X[n].reshape(6, 4, 5))
    loop = network.add_loop()
    loop.add_trip_limit(bench.constant(4), trt.TripLimit.COUNT)
    total = loop.add_recurrence(bench.constant(np.zeros((5, 6)), np.float32))
    item = loop.add_iterator(x).get_output(0)
    total.set_input(1, network.add_elementwise(total.get_output(0), item, SUM).get_output(0))
    bench.expect(loop.add_loop_output(total.get_output(0), trt.LoopOutput.LAST_VALUE), lambda n: X[n].sum(0))
    bench.check_rows()


def test_a_stock_plugin_takes_the_boxes_of_one_picture(bench, network):
    boxes = np.float32([[[[0, 0, 0.25, 0.25]], [[0.5, 0.5, 1, 1]]]] * MOST)
    scores = np.float32([[[0.9], [0.2]], [[0.3], [0.8]], [[0.1], [0.6]], [[0.7], [0.4]]])
    fields = {"shareLocation": 1, "backgroundLabelId": -1, "numClasses": 1, "topK": 2, "keepTopK": 1}
    given = [trt.PluginField(name, np.int32([value])) for name, value in fields.items()]
    given += [trt.PluginField(name, np.float32([0.05])) for name in ("scoreThreshold", "iouThreshold")]
    plugin = trt.get_plugin_registry().get_plugin_creator("BatchedNMS_TRT", "1").create_plugin("nms", given)
    layer = network.add_plugin_v2([bench.rows(boxes), bench.rows(scores)], plugin)
    bench.expect(layer, lambda n: [1], lambda n: boxes[n, scores[n].argmax()], lambda n: scores[n].max(0))
    bench.check_rows()


def test_too_many_rows_fail_and_poison_the_outputs(bench, network):
    bench.expect(network.add_unary(bench.rows(X), trt.UnaryOperation.NEG), lambda n: -X[n])
    context = bench.check_rows()
    engine = context.engine
    assert network.has_implicit_batch_dimension and engine.has_implicit_batch_dimension
    assert (engine.max_batch_size, engine.get_binding_shape(0), context.get_binding_shape(1)) == (
        MOST,
        X[0].shape,
        X[0].shape,
    )
    succeeded, (output,) = bench.execute(context, MOST + 1)
    assert not succeeded and np.isnan(output[:MOST]).all() and "max_batch_size" in bench.logger.text
    assert bench.execute(context, MOST)[0]


def test_release_10s_network_stays_explicit_and_has_no_rows_to_give():
    bench = Bench()
    bench.check(bench.network.add_softmax(bench.input(X)), softmax(X, 1))
    engine, buffers = bench.engine(), [Buffer(X), Buffer(X)]
    assert not bench.network.has_implicit_batch_dimension and not engine.has_implicit_batch_dimension
    assert engine.create_execution_context().execute(1, buffers)
    assert not engine.create_execution_context().execute(2, buffers)


def test_the_flag_makes_a_batch_explicit_whatever_the_builder_says():
    bench = Bench(1 << trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
    bench.builder.max_batch_size = MOST
    bench.check(bench.network.add_softmax(bench.input(X)), softmax(X, 1))
    assert bench.engine().max_batch_size == 1


@pytest.mark.parametrize("most", [1, MOST])
def test_calibration_reads_every_row(bench, network, most):
    class Calibrator(trt.IInt8MinMaxCalibrator):
        def __init__(self):
            self.buffer = Buffer(X * np.float32([1, 1, 1, 10]).reshape(-1, 1, 1, 1))
            self.batches = iter([[int(self.buffer)]])

        def get_batch_size(self):
            return MOST

        def get_batch(self, names):
            return next(self.batches, None)

        def write_calibration_cache(self, cache):
            self.scale = np.frombuffer(bytes.fromhex(bytes(cache).split(b"input0: ")[1][:8].decode()), ">f4")[0]

    bench.builder.max_batch_size, bench.builder.int8_mode = most, True
    bench.builder.int8_calibrator = Calibrator()
    network.mark_output(network.add_convolution(bench.rows(X), 3, (2, 2), random(3, 4, 2, 2)).get_output(0))
    assert bench.engine().max_batch_size == most
    assert bench.builder.int8_calibrator.scale * 127 == pytest.approx(10 * np.abs(X[3]).max())


def test_a_refit_keeps_the_batch(bench, network):
    bench.builder.refittable, kernels = True, [random(3, 4, 2, 2)]
    layer = network.add_convolution(bench.rows(X), 3, (2, 2), kernels[0])
    bench.expect(layer, lambda n: convolved(X[n], kernels[0]))
    context = bench.check_rows()
    refitter = trt.Refitter(context.engine, bench.logger)
    assert refitter.set_weights(layer.name, trt.WeightsRole.KERNEL, -kernels[0]) and refitter.refit_cuda_engine()
    np.testing.assert_allclose(bench.execute(context, 2)[1][0][1], -convolved(X[1], kernels[0]), atol=1e-5)
