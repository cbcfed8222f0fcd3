"""What ONNX's node tests leave out of arithmetic, types, normalisation, algebra and signals."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import stoker
from stoker.ir.low_precision import NARROW, NARROW_FLOATS
from stoker.onnx.ops.packed import FORMATS
from tests.support.onnx_models import ONNX, build, floats, parse
from tests.support.single_nodes import check, fed, run, single_node

CUBE = floats(2, 4, 5)
EXTREMES = np.float32([0, 1e-20, 1e-5, 0.3, 0.999, 1, 1.001, 7, 89, 1e10, 1e30, np.inf, np.nan])


def by_name(dtypes):
    return sorted(dtypes, key=str)


def code_of(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_by_zero_names_the_node(op, build):
    model, feed = single_node(op, fed(np.int32([7, -7])), fed(np.int32([2, 0])))
    engine = build(model)
    with pytest.raises(stoker.StokerError, match=r"(?s)subject.*by zero"):
        engine.run(feed)
    expected = {"Div": [3, -2], "Mod": [1, 2]}[op]
    assert engine.run({**feed, "x1": np.int32([2, 3])})["y0"].tolist() == expected


def test_the_one_integer_quotient_that_overflows_wraps():
    assert run("Div", fed(np.int32([-(2**31)])), fed(np.int32([-1])))[0].tolist() == [-(2**31)]


def test_integer_powers_are_exact():
    bases, exponents = np.int64([3, -7, 2, -1, 1, 0, 0]), np.int64([39, 21, -1, -3, 1000, 0, 100])
    assert run("Pow", fed(bases), fed(exponents))[0].tolist() == [3**39, -(7**21), 0, -1, 1, 1, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", ["Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Expm1", "Log1p"])
def test_functions_keep_their_accuracy_at_the_extremes(op, dtype):
    x = np.concatenate([EXTREMES, -EXTREMES]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, op.replace("A", "arc").lower())(x)
    np.testing.assert_allclose(run(op, fed(x), opset=29)[0], expected, rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("op", ["Softplus", "Mish", "Softsign", "HardSwish", "Elu"])
def test_activations_do_not_overflow(op):
    check(op, fed(np.float32([-200, -20, -1, 0, 1, 20, 200])), tolerance=1e-6)


@pytest.mark.parametrize("dtype", by_name(NARROW))
def test_every_code_of_a_narrow_type_is_decoded(dtype):
    limits = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
    codes = np.arange(2 ** limits(dtype).bits, dtype=np.uint8).view(dtype)
    np.testing.assert_array_equal(run("Cast", fed(codes), to=1, opset=28)[0], codes.astype(np.float32))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", by_name(NARROW_FLOATS))
def test_every_half_is_encoded_in_a_narrow_float(dtype, saturate):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)].astype(np.float32)
    expected = onnx.numpy_helper.saturate_cast(x, dtype) if saturate else x.astype(dtype)
    (actual,) = run("Cast", fed(x), to=code_of(dtype), saturate=saturate, opset=28)
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("rounding", ["up", "down", "nearest"])
def test_rounding_to_powers_of_two(rounding, saturate):
    x = np.concatenate([EXTREMES, np.float32([1.5, 1.49, 2.0**-127, 2.0**-130, 3e38])])
    if ONNX < (1, 24):  # Its function rounds a subnormal up to 2**-126, past the 2**-127 that the type has.
        x = x[~((x > 0) & (x <= 2.0**-127))]
    (actual,) = run("Cast", fed(x), to=24, saturate=saturate, round_mode=rounding, opset=25)
    expected = onnx.numpy_helper.to_float8e8m0(x, saturate, rounding)
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))


@pytest.mark.skipif(ONNX < (1, 24), reason="onnx has no reference for it yet")
@pytest.mark.parametrize("name", FORMATS)
def test_packed_formats(name):
    elements, size, _ = FORMATS[name]
    data = np.random.default_rng(0).integers(0, 256, 6 * size, np.uint8)
    node = ("DequantizePacked", fed(data))
    attributes = {"format": f"gguf:{name}", "shape": [3, 2 * elements], "opset": 29}
    model, feed = single_node(*node, **attributes)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_allclose(run(*node, **attributes)[0], expected, rtol=1e-6)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_took_trailing_axes_before_opset_13(op, opset):
    check(op, fed(CUBE, 0, 2), axis=1, opset=opset)


def test_attributes_that_later_became_inputs():
    check("Clip", fed(CUBE), min=-0.5, opset=7)
    check("Clip", fed(CUBE.astype(np.float16)), max=0.5, opset=7)
    check("ReduceL2", fed(CUBE, 1), axes=[-1, 1], keepdims=0, opset=11)
    check("ReduceSum", fed(CUBE, 1), axes=[1], opset=11)
    check("Dropout", fed(CUBE, 0), ratio=0.3, opset=7)


def test_batch_normalization_of_each_position():
    check("BatchNormalization", fed(CUBE, 0), *(floats(4, 5, seed=n) ** 2 for n in range(4)), spatial=0, opset=7)


def test_normalisations_of_any_size():
    check("InstanceNormalization", fed(CUBE + 100, 0, 2), floats(4), floats(4, seed=1), tolerance=1e-3)
    check("GroupNormalization", fed(CUBE, 0, 2), floats(4), floats(4, seed=1), num_groups=2)
    check("LRN", fed(floats(2, 6, 3, 3), 0, 1), size=3, alpha=0.5)


def test_group_normalization_had_a_scale_for_each_group():
    groups = CUBE.reshape(2, 2, -1)
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expected = standard * [[2], [3]] + [[1], [-1]]
    (y,) = run("GroupNormalization", fed(CUBE), np.float32([2, 3]), np.float32([1, -1]), num_groups=2, opset=18)
    np.testing.assert_allclose(y, expected.reshape(CUBE.shape), atol=1e-4)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqc,bchw->bqhw", [(2, 3, 4), (2, 4, 5, 6)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ab,cd,bc->da", [(2, 3), (4, 5), (3, 4)]),
        ("iij,kJ->Jj", [(3, 3, 2), (4, 5)]),
        ("ij,ij->i", [(3, 1), (3, 4)]),
        ("ba", [(2, 3)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [floats(*shape) for shape in shapes]
    (y,) = run("Einsum", *(fed(x, 0) for x in operands), equation=equation)
    np.testing.assert_allclose(y, np.einsum(equation, *operands), atol=1e-5)


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ijk->i", "ij->ii", "ij->k", "i1->i"])
def test_a_wrong_equation_is_refused(equation):
    with pytest.raises(stoker.StokerError, match="equation"):
        run("Einsum", fed(floats(2, 2)), equation=equation)


def test_determinants_that_need_pivoting_or_vanish():
    matrices = floats(3, 5, 5)
    matrices[1, 0, 0], matrices[2, :, 1] = 0, 0
    check("Det", fed(matrices, 0, 1, 2))


@pytest.mark.parametrize("length", [7, 100, 1200, 1021])
@pytest.mark.parametrize("inverse", [0, 1])
def test_fourier_transforms(inverse, length):
    x = floats(2, length, 2)
    (y,) = run("DFT", fed(x, 0), inverse=inverse)
    expected = (np.fft.ifft if inverse else np.fft.fft)(x[..., 0] + 1j * x[..., 1])
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], expected, atol=1e-5 * np.abs(expected).max())


def test_spectrogram_of_any_length():
    check("STFT", fed(floats(2, 900, 1), 0, 1), np.int64(160), np.hanning(400).astype(np.float32))


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def test_integer_products_with_zero_points():
    a, b = integers(np.uint8, 2, 5, 20), integers(np.uint8, 20, 9)
    check("MatMulInteger", fed(a, 0, 1), b, fed(np.uint8(131)), integers(np.uint8, 9))
    x, w = integers(np.uint8, 1, 4, 6, 6), integers(np.uint8, 6, 2, 3, 3)
    check("ConvInteger", fed(x, 2, 3), w, np.uint8(7), np.uint8(120), group=2, pads=[1, 1, 0, 2])


def test_quantized_conv_with_a_scale_for_each_channel():
    x = fed(integers(np.uint8, 1, 4, 6, 6), 0), np.float32(0.02), np.uint8(100)
    w = integers(np.int8, 3, 4, 3, 3) // 2, np.float32([0.01, 0.02, 0.005]), np.int8([0, 0, 0])
    check("QLinearConv", *x, *w, np.float32(0.1), np.uint8(128), np.int32([100, -2000, 0]), pads=[1] * 4)


def test_quantizing_in_blocks_that_do_not_divide_the_axis():
    scale, zero = np.abs(floats(2, 4, 3)) / 50, integers(np.int8, 2, 4, 3) // 8
    check("QuantizeLinear", fed(CUBE), scale, zero, axis=2, block_size=2)
    check("DequantizeLinear", fed(integers(np.int8, 2, 4, 5)), scale, zero, axis=2, block_size=2)


@pytest.mark.parametrize(("length", "precision"), [(20, "fp32"), (20, "fp16"), (1024, "fp32")])
def test_the_real_bins_have_numpys_phase_through_an_exported_atan2(length, precision):
    model = parse(
        """(float[1,n] x) => (phase) {
            spectrum = STFT(x, hop, , length)
            real = Gather<axis=3>(spectrum, first)  imaginary = Gather<axis=3>(spectrum, second)
            slope = Div(imaginary, real)  angle = Atan(slope)  up = Add(angle, pi)  down = Sub(angle, pi)
            is_above = Greater(imaginary, zero)  is_left = Less(real, zero)
            turned = Where(is_above, up, down)  phase = Where(is_left, turned, angle)
        }""",
        hop=np.int64(length),
        length=np.int64(length),
        first=np.int64(0),
        second=np.int64(1),
        pi=np.float32(np.pi),
        zero=np.float32(0),
    )
    x = floats(1, 12 * length)
    actual = build(model, precision=precision).run({"x": x})["phase"][0, :, [0, -1]].T
    is_negative = np.fft.rfft(x.reshape(12, length))[:, [0, -1]].real < 0
    np.testing.assert_allclose(actual, np.pi * is_negative, atol=1e-2)
