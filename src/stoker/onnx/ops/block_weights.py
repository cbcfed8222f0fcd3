"""onnxruntime's operators on weights that are quantised in blocks and packed into bytes.

The codes become a constant of their own narrow type, and from there on are spelt as a blocked DequantizeLinear is.
"""

from __future__ import annotations

import numpy as np

from stoker.errors import UnsupportedError
from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32, INT64, UINT8, Array, dtype_named
from stoker.ir.graph import Value
from stoker.ir.low_precision import convert
from stoker.ir.sizes import Size
from stoker.ir.trace import constant, current
from stoker.onnx.ops.quantization import dequantize, dequantize_linear
from stoker.onnx.registry import contrib_op
from stoker.runtime.host import address_of

_INT8_LEVEL = 4
_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
_BNB_TABLES = {0: [*_FP4, *(-level for level in _FP4)], 1: _NF4}
"""The value of each code in bitsandbytes' two formats."""


def _unpacked(packed: Value, bits: int, count: Size, *, centred: bool = False, high_first: bool = False) -> Value:
    """The first `count` codes along the last axis. `centred` takes half their range off, which makes them signed."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"its weights have {bits} bits, and not 2, 4 or 8")
    shifts = np.arange(0, 8, bits, dtype=UINT8)[:: -1 if high_first else 1]
    mask, sign = np.uint8(2**bits - 1), np.uint8(centred << (bits - 1))
    dtype, packed = dtype_named(f"{'int' if centred else 'uint'}{bits}"), functions.bitcast(packed, UINT8)
    if packed.array is None:
        spread = (shaping.unsqueeze(packed, -1) >> constant(shifts)) & int(mask) ^ int(sign)
        codes = functions.bitcast(spread, dtype)
    else:
        # Tracing folds nothing that grows this much. An embedding and the product that it is tied to share their codes.
        def spread_out(array: Array = packed.array) -> tuple[Value, ...]:
            return constant(np.stack([array >> shift & mask ^ sign for shift in shifts], -1).view(dtype)), packed

        place = address_of(packed.array), packed.shape, packed.array.strides
        codes = current().once((place, dtype, high_first), spread_out)[0]
    length = packed.shape[-1] * len(shifts)
    shaping.require(sizes.less_equal(count, length), "a row of its weights holds {} codes, and not {}", length, count)
    return shaping.narrow(shaping.reshape(codes, (*packed.shape[:-1], length)), -1, 0, count)


@contrib_op("MatMulNBits")
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: bool = False,
) -> Value:
    """`accuracy_level` allows rounding the activations, and does not ask for it."""
    if weight_prepacked:
        raise UnsupportedError("its weights are in the order of one of onnxruntime's CUDA kernels")

    def in_rows(x: Value) -> Value:
        return shaping.reshape(x, (N, x.count // N))

    codes, scales = _unpacked(in_rows(packed), bits, K, centred=zeros is None), in_rows(scales)
    if zeros is not None:
        zeros = _unpacked(in_rows(zeros), bits, scales.shape[1]) if zeros.dtype == UINT8 else in_rows(zeros)
    if groups is None:
        weights = dequantize_linear(codes, scales, zeros, axis=1, block_size=block_size)
    else:
        rows = shaping.narrow(functions.cast(groups, INT64), 0, 0, K)
        zeros = None if zeros is None else shaping.take(zeros, rows, 1)
        weights = dequantize(codes, shaping.take(scales, rows, 1), zeros)
    y = functions.matmul(
        a, shaping.swap_last_axes(functions.cast(weights, a.dtype)), rounds_a=accuracy_level == _INT8_LEVEL
    )
    return y if bias is None else y + bias


@contrib_op("MatMulBnb4")
def matmul_bnb4(
    a: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: bool = True,
    training_mode: bool = False,
) -> Value:
    if quant_type not in _BNB_TABLES:
        raise UnsupportedError(f"its quant_type is {quant_type}, and not 0 for FP4 or 1 for NF4")
    codes = _unpacked(shaping.reshape(packed, (packed.count,)), 4, N * K, high_first=True)
    levels = shaping.gather(constant(_BNB_TABLES[quant_type], FLOAT32), convert(shaping.reshape(codes, (N, K)), INT64))
    scales = shaping.reshape(functions.cast(scales, FLOAT32), (sizes.ceil_div(N * K, block_size),))
    weights = levels * shaping.view(scales, (N, K), lambda row, column: [(row * K + column) // block_size])
    weights = functions.cast(weights, a.dtype)
    return functions.matmul(a, shaping.swap_last_axes(weights) if transB else weights)


@contrib_op("GatherBlockQuantized")
def gather_block_quantized(
    codes: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    """The rows are picked first, so that only they are decoded."""
    gathered, blocked = codes.resolve_axis(gather_axis), codes.resolve_axis(quantize_axis)
    if codes.dtype == UINT8:
        codes = _unpacked(codes, bits, codes.shape[-1] * (8 // bits), centred=zeros is None)
        zeros = None if zeros is None else _unpacked(zeros, bits, scales.shape[-1])
    indices, extent = functions.cast(indices, INT64), codes.shape[blocked]
    blocks = sizes.ceil_div(extent, block_size) if block_size else 1

    def picked(parameter: Value) -> Value:
        parameter = shaping.expand(parameter, shaping.with_extent(codes.shape, blocked, blocks))
        if gathered == blocked:
            positions = functions.where(indices < 0, indices + extent, indices)
            return shaping.take(parameter, positions / (block_size or extent), gathered)
        axis = blocked + (indices.rank - 1) * (blocked > gathered)
        rows = shaping.take(parameter, indices, gathered)
        return shaping.remap_axis(rows, axis, extent, lambda at: at // (block_size or extent))

    y = dequantize(shaping.take(codes, indices, gathered), picked(scales), None if zeros is None else picked(zeros))
    return functions.cast(y, scales.dtype)
