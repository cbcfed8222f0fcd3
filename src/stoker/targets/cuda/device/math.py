"""Scalar operations that take more than one of Triton's."""

import triton
import triton.language as tl


@triton.jit
def floor_divide(dividend, divisor):
    rest = dividend % divisor
    return dividend // divisor - ((rest != 0) & ((rest < 0) != (divisor < 0))).to(rest.dtype)


@triton.jit
def floor_remainder(dividend, divisor):
    rest = dividend % divisor
    return tl.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


@triton.jit
def integer_divide(dividend, divisor):
    quotient = dividend // tl.where(divisor == 0, 1, divisor).to(divisor.dtype)
    return tl.where(divisor == 0, 0, quotient).to(dividend.dtype)


@triton.jit
def integer_remainder(dividend, divisor):
    return (dividend % tl.where(divisor == 0, 1, divisor).to(divisor.dtype)).to(dividend.dtype)


@triton.jit
def shift_left(x, count):
    fits = (count >= 0) & (count < x.dtype.primitive_bitwidth)
    return tl.where(fits, x << tl.where(fits, count, 0).to(x.dtype), 0).to(x.dtype)


@triton.jit
def shift_right(x, count):
    last: tl.constexpr = x.dtype.primitive_bitwidth - 1
    fits = (count >= 0) & (count <= last)
    shifted = x >> tl.where(fits, count, last).to(x.dtype)
    return tl.where(fits, shifted, shifted >> 1).to(x.dtype)


@triton.jit
def multiply_add(x, y, z):
    """Rounded once. Unlike `tl.fma`, it broadcasts."""
    x, y = tl.broadcast(x, y)
    x, z = tl.broadcast(x, z)
    return tl.fma(x, tl.broadcast(y, z)[0], z)


@triton.jit
def rounded_product(x, y):
    """Never contracted with an addition into an FMA."""
    return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [x, y], tl.float32, is_pure=True, pack=1)


@triton.jit
def fast_exp2(x):
    """A result below 2**-126 is zero. Triton's own takes three more instructions to keep it."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def fast_tanh(x):
    """One instruction from sm_75 on, with a relative error of 2**-11."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def fast_erf(x):
    """Within 4e-4 of erf, plus the error of `fast_tanh`."""
    return fast_tanh(x * multiply_add(x * x, tl.full((), 0.100911, x.dtype), tl.full((), 1.128379, x.dtype)))


@triton.jit
def fast_silu(x):
    """`x * sigmoid(x)`, with one special function in place of an exponential and a division."""
    half = 0.5 * x
    return multiply_add(half, fast_tanh(half), half)


@triton.jit
def fast_gelu(x):
    """With `fast_erf`, whose constants take in the root of two."""
    half = 0.5 * x
    inner = x * multiply_add(x * x, tl.full((), 0.0356774, x.dtype), tl.full((), 0.7978845, x.dtype))
    return multiply_add(half, fast_tanh(inner), half)


@triton.jit
def nearest_tf32(x):
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def close_erf(x):
    """Within 1e-6 of erf, in a third of libdevice's instructions."""
    size = tl.abs(x)
    power = multiply_add(size, tl.full((), -0.0029442269, x.dtype), tl.full((), 0.029590276, x.dtype))
    power = multiply_add(power, size, tl.full((), -0.14866588, x.dtype))
    power = multiply_add(power, size, tl.full((), -0.91850927, x.dtype))
    power = multiply_add(power, size, tl.full((), -1.627889, x.dtype))
    sign = x.to(tl.int32, bitcast=True) & -0x80000000
    return ((1.0 - fast_exp2(power * size)).to(tl.int32, bitcast=True) | sign).to(x.dtype, bitcast=True)


_ROUNDED_PAIR = "{ .reg .b32 a, b; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; "
_TO_UINT8 = tl.constexpr(_ROUNDED_PAIR + "cvt.pack.sat.u8.s32.b32 a, b, a, 0; cvt.u16.u32 $0, a; }")
_TO_INT8 = tl.constexpr(_ROUNDED_PAIR + "cvt.pack.sat.s8.s32.b32 a, b, a, 0; cvt.u16.u32 $0, a; }")


@triton.jit
def saturated_uint8(x):
    if x.numel == 1:
        return tl.inline_asm_elementwise(_TO_UINT8, "=h,f,f", [x, x], tl.uint8, is_pure=True, pack=1)
    else:
        return tl.inline_asm_elementwise(_TO_UINT8, "=h,f,f", [x], tl.uint8, is_pure=True, pack=2)


@triton.jit
def saturated_int8(x):
    if x.numel == 1:
        return tl.inline_asm_elementwise(_TO_INT8, "=h,f,f", [x, x], tl.int8, is_pure=True, pack=1)
    else:
        return tl.inline_asm_elementwise(_TO_INT8, "=h,f,f", [x], tl.int8, is_pure=True, pack=2)


# From 2**23 on, a float32's last bit counts ones. So an addition converts, faster than the instruction for it.


@triton.jit
def nearest_small_integer(x):
    """For a float32 below 2**22 in size. Ties go to the even one."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def shifted_integer(x, shift: tl.constexpr):
    """`round(x) + shift` below 2**22 in size. A larger one stays large."""
    return (x + 12582912.0) - (12582912.0 - shift)


@triton.jit
def byte_as_float(x):
    return (x.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def has_nan(matrix):
    total = tl.reduce(tl.reduce(matrix, 1, combine_max), 0, combine_max)
    return total != total


@triton.jit
def combine_add(left, right):
    return left + right


@triton.jit
def combine_mul(left, right):
    return left * right


@triton.jit
def combine_min(left, right):
    return tl.minimum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def combine_max(left, right):
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def and_xor(x, mask, pattern):
    """`x & mask ^ pattern` of int32. With two constants, ptxas would not make one instruction of it by itself."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", [x, mask, pattern], tl.int32, is_pure=True, pack=1
    )
