"""3xTF32: products of float32 on the tensor cores, at float32's accuracy.

Each operand is a high part, which TF32 holds exactly, plus a low one. Three products leave out only low times low.
Tensor cores truncate their sums, so each step's starts from zero, small terms first, and a plain addition takes it on.
"""

import triton
import triton.language as tl


@triton.jit
def _leading_bits(x, added: tl.constexpr):
    return ((x.to(tl.int32, bitcast=True) + added) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def split_tf32(x):
    """The high part, the same with zeros for infinities and NaN, and the low part.

    Those must count once, in high times high: times a low part of zero, or of the other sign, they would make NaN.
    """
    is_finite = tl.abs(x) < float("inf")
    high = _leading_bits(x, 0)
    low = _leading_bits(tl.where(is_finite, x - high, 0.0), 0x1000)
    return tl.where(is_finite, high, x), tl.where(is_finite, high, 0.0), low


@triton.jit
def dot_3xtf32(a, b, total):
    """`total + a @ b`, for operands as `split_tf32` gives them."""
    step = tl.dot(a[2], b[1], input_precision="tf32")
    step = tl.dot(a[1], b[2], step, input_precision="tf32")
    return total + tl.dot(a[0], b[0], step, input_precision="tf32")
