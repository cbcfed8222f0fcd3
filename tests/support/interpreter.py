"""Runs kernels in Triton's interpreter, on host memory, with no PyTorch.

Importing this turns the process's Triton into an interpreter for good; compiling happens in other processes. It also
supplies what the interpreter lacks: libdevice, our inline assembly, bfloat16 rounding, and quick general reductions.
"""

import builtins
import contextvars
import dataclasses
import functools
import math
import re
import threading

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra import cuda as cuda_extras
from triton.runtime import interpreter as triton_interpreter
from triton.runtime.interpreter import FunctionRewriter, InterpreterBuilder, TensorHandle, interpreter_builder
from triton.runtime.jit import JITFunction

from stoker.ir import operations
from stoker.targets.cuda.kernel import ENTRY
from stoker.targets.cuda.toolchain.worker import define
from tests.support import gluon

_lock = threading.Lock()
_unsigned = contextvars.ContextVar("unsigned")
_allowed = contextvars.ContextVar("allowed", default=None)
_element_type = functools.cache(triton_interpreter._get_np_dtype)
_NUMPY_NAMES = {"atan": "arctan", "pow": "power", "fabs": "abs"}
_COMBINERS = {"combine_add": np.add, "combine_min": np.minimum, "combine_max": np.maximum}
_ASSEMBLY = {
    "tanh.approx.f32": np.tanh,
    "mul.rn.f32": np.multiply,
    "lop3.b32": lambda x, mask, pattern: x & mask ^ pattern,
    "cvt.rna.tf32": lambda x: ((x.view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32),
    "cvt.pack.sat.u8": lambda x, *_: np.rint(np.nan_to_num(x)).clip(0, 255).astype(np.uint8),
    "cvt.pack.sat.s8": lambda x, *_: np.rint(np.nan_to_num(x)).clip(-128, 127).astype(np.int8),
    "ex2.approx": np.exp2,
    "rcp.approx": np.reciprocal,
    **dict.fromkeys(("griddepcontrol", "barrier.cluster"), lambda: np.zeros(1, np.int32)),
    "{ .reg .pred p; mov.u32 $0, %tid.x;": lambda start, count: np.zeros(1, np.int32),  # A prefetch.
    "prefetch.global.L2": lambda addresses, mask: np.zeros_like(mask),
}


@dataclasses.dataclass
class Descriptor:
    """An argument that is a tensor map. Axes are outermost first, and strides are in elements."""

    address: int
    shape: list
    strides: list
    box: list
    rounds: bool = False


def interpret(kernel, arguments, grid, allowed=None):
    """Run a `TritonKernel` on one integer or `Descriptor` for each parameter.

    `allowed` lists the (start, end) of all memory; touching any other raises an error instead of crashing.
    """
    entry = _entry(kernel)
    values = [_argument(parameter, value) for parameter, value in zip(kernel.parameters, arguments, strict=True)]
    grid = (*grid, 1, 1)[:3]
    with _lock, np.errstate(all="ignore"):
        _allowed.set(None if allowed is None else np.array(sorted(allowed), np.uint64).T)
        _unsigned.set(kernel.unsigned)
        interpreter_builder.set_grid_dim(*grid)
        if "tma_multicast" in kernel.source:
            for first in range(0, grid[0], 2):
                gluon.run_pair(functools.partial(entry, *values), first)
            return
        # Backwards, so that a kernel cannot rely on the order of its blocks without our noticing.
        # A cluster's blocks wait for each other once. Running all twice gives the same result.
        for index in list(np.ndindex(grid))[::-1] * min(kernel.cluster, 2):
            interpreter_builder.set_grid_idx(*index)
            entry(*values)


@functools.cache
def _entry(kernel):
    return define(kernel.source, ENTRY, f"<{kernel.symbol}>")


def _numpy_type(type_):
    return np.dtype(np.uint64) if type_.scalar.is_ptr() else _element_type(type_.scalar)


def _scalar(value, type_):
    return tl.tensor(TensorHandle(np.array([value], np.int64).astype(_numpy_type(type_)), type_), type_)


def _argument(parameter, value):
    if isinstance(value, Descriptor):
        element, block = re.fullmatch(r"tensordesc<(\w+)\[(.*)\]>", parameter.type).groups()
        declared = [int(extent) for extent in block.split(",")]
        described = tl.make_tensor_descriptor(
            _scalar(value.address, tl.str_to_ty(f"*{element}", None)),
            [_scalar(extent, tl.int32) for extent in value.shape],
            [*(_scalar(stride, tl.int64) for stride in value.strides[:-1]), tl.constexpr(1)],
            [*(tl.constexpr(1 << (n - 1).bit_length()) for n in value.box[:-1]), tl.constexpr(declared[-1])],
        )
        described.box, described.declared, described.rounds = value.box[:-1], declared, value.rounds
        return described
    assert value % parameter.multiple == 0, f"{value} was promised to be a multiple of {parameter.multiple}"
    return _scalar(value, tl.str_to_ty(parameter.type, None))


# Functions and loops


def _range(*limits, **_):
    """As in compiled code, the loop's variable is a tensor."""
    is_wide = any(limit.dtype == tl.int64 if isinstance(limit, tl.tensor) else limit >= 2**31 for limit in limits)
    return (_scalar(at, tl.int64 if is_wide else tl.int32) for at in builtins.range(*limits))


@functools.cache
def _rewritten(function):
    function.__globals__["range"] = _range
    return FunctionRewriter(function).rewrite_ast()


def _call(self, *arguments, **keywords):
    return _rewritten(self.fn)(*arguments, **keywords)


# Operations


def _program_id(self, axis, plain=InterpreterBuilder.create_get_program_id):
    block = gluon.block_of_pair.get()
    return _scalar(block.number, tl.int32).handle if block else plain(self, axis)


def _extern(self, library, path, symbol, arguments, type_, is_pure):
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    name = name if name == "erf" else name.removesuffix("f")
    function = np.vectorize(math.erf) if name == "erf" else getattr(np, _NUMPY_NAMES.get(name, name))
    return TensorHandle(function(*(x.data for x in arguments)).astype(_numpy_type(type_)), type_.scalar)


class _Results(list):
    get_result = list.__getitem__


def _assembly(self, text, constraints, arguments, types, is_pure, pack):
    (function,) = (function for part, function in _ASSEMBLY.items() if part in text)
    return _Results([TensorHandle(function(*(x.data for x in arguments)), types[0].scalar)])


def _numbers(handle):
    return (
        handle.data.view(ml_dtypes.bfloat16).astype(np.float32) if handle.dtype.scalar == tl.bfloat16 else handle.data
    )


def _cast(self, source, type_):
    if type_.scalar == tl.bfloat16:
        return TensorHandle(_numbers(source).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    return TensorHandle(_numbers(source).astype(_numpy_type(type_.scalar)), type_.scalar)


def _convert(self, source, type_, rounding, plain=InterpreterBuilder.create_fp_to_fp):
    if type_.scalar != tl.float8e4nv:
        return plain(self, source, type_, rounding)
    return TensorHandle(operations.compute("to_float8", np.dtype(np.uint8), source.data), tl.float8e4nv)


def _dot(self, a, b, total, *options, plain=InterpreterBuilder.create_dot):
    a, b = (TensorHandle(_numbers(x), tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
    pairs = zip((a, b), _unsigned.get(), strict=True)
    a, b = (TensorHandle(x.data.view(np.uint8), tl.uint8) if is_unsigned else x for x, is_unsigned in pairs)
    return plain(self, a, b, total, *options)


def _combine(operation, left, right, dtype):
    result = operation.combine_fn(operation.to_tensor(left, dtype), operation.to_tensor(right, dtype))
    return result.handle.data


def _reduce(self, inputs, plain=triton_interpreter.ReduceOps.generic_reduce):
    if len(inputs) > 1 or self.axis is None:
        return plain(self, inputs)
    data, dtype = inputs[0].handle.data, inputs[0].dtype
    if ufunc := _COMBINERS.get(self.combine_fn.__name__):
        data = ufunc.reduce(data, self.axis, data.dtype, keepdims=True)
    while data.shape[self.axis] > 1:
        data = _combine(self, *np.split(data, 2, self.axis), dtype)
    return [self.to_tensor(data if self.keep_dims else data.squeeze(self.axis), dtype)]


def _scan(self, inputs):
    (x,) = inputs
    if ufunc := _COMBINERS.get(self.combine_fn.__name__):
        return [self.to_tensor(ufunc.accumulate(x.handle.data, self.axis, x.handle.data.dtype), x.dtype)]
    data, distance = np.moveaxis(x.handle.data, self.axis, 0).copy(), 1
    while distance < len(data):
        data[distance:] = _combine(self, np.roll(data, distance, 0), data, x.dtype)[distance:]
        distance *= 2
    return [self.to_tensor(np.moveaxis(data, 0, self.axis), x.dtype)]


# Memory


def _check(pointers, mask):
    touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
    if touched.size and _allowed.get() is not None:
        starts, ends = _allowed.get()
        block = max(int(np.searchsorted(starts, touched.min(), "right")) - 1, 0)
        assert starts[block] <= touched.min() and touched.max() < ends[block], "a kernel left its memory"


def _load(self, pointers, mask, *rest, plain=InterpreterBuilder.create_masked_load, **options):
    _check(pointers, mask)
    return plain(self, pointers, mask, *rest, **options)


def _store(self, pointers, value, mask, *rest, plain=InterpreterBuilder.create_masked_store):
    _check(pointers, mask)
    return plain(self, pointers, value, mask, *rest)


# Speed. Triton spends nine tenths of its time on making and checking types, the same ones again and again.

_block_types, _blocks, _shapes = {}, {}, {}
_SHORT_CUTS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "and": np.bitwise_and, "lt": np.less}
_SHORT_CUTS |= {"floordiv": lambda a, b: (a - np.fmod(a, b)) // b, "mod": np.fmod, "ge": np.greater_equal}


def _init_block_type(self, element, shape, plain=tl.block_type.__init__):
    key = str(element), *map(int, map(tl.core._unwrap_if_constexpr, shape))
    if key not in _block_types:
        plain(self, element, shape)
        self.shape = _shapes.setdefault(key[1:], self.shape)
        _block_types[key] = self.__dict__
    self.__dict__ = _block_types[key]


def _init_tensor(self, handle, type_, plain=tl.tensor.__init__):
    if "_example" not in type_.__dict__:
        plain(self, handle, type_)
        type_._example = self.__dict__
    self.__dict__ = type_._example | {"handle": handle}


def _block_of(dtype, shape):
    key = dtype.name, shape
    if key not in _blocks:
        _blocks[key] = tl.block_type(dtype, list(shape))
    return _blocks[key]


def _same_tuple(self, other, plain=tl.tuple.__eq__):
    return self is other or plain(self, other)


def _short_cut(compute, plain, *, is_reflected):
    """Arithmetic in which nothing is promoted, and offsets from pointers."""
    types = ("int1",) if compute is np.bitwise_and else ("int32", "int64")
    types += ("fp32",) if compute in (np.add, np.subtract, np.multiply) else ()

    def operator(self, other, **options):
        is_tensor, dtype = isinstance(other, tl.tensor), self.dtype
        if is_tensor and compute is np.add and dtype.is_ptr():
            data = interpreter_builder.create_addptr(self.handle, other.handle).data
        elif dtype.name in types and (other.dtype is dtype if is_tensor else type(other) is int and 1 < other < 2**31):
            operands = self.handle.data, other.handle.data if is_tensor else other
            data = compute(*(operands[::-1] if is_reflected else operands))
            dtype = tl.int1 if data.dtype == bool else dtype
        else:
            return plain(self, other, **options)
        is_block = self.type.is_block() or (is_tensor and other.type.is_block())
        return tl.tensor(TensorHandle(data, dtype), _block_of(dtype, data.shape) if is_block else dtype)

    return operator


def _install():
    patches = triton_interpreter._patch_lang(_install)
    for module in (tl.core, cuda_extras, cuda_extras.libdevice):
        triton_interpreter._patch_builtin(module, interpreter_builder, patches)
    triton_interpreter._patch_lang_core(tl.core, patches)
    triton_interpreter._get_np_dtype = _numpy_type
    triton_interpreter.ReduceOps.generic_reduce = _reduce
    triton_interpreter.ScanOps.generic_scan = _scan
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    JITFunction.__call__ = _call
    tl.block_type.__init__, tl.tensor.__init__ = _init_block_type, _init_tensor
    tl.tuple.__eq__ = _same_tuple
    for name, compute in _SHORT_CUTS.items():
        for method in {f"__{name}__", f"__r{name}__"}.intersection(vars(tl.tensor)):
            is_reflected = method != f"__{name}__"
            setattr(tl.tensor, method, _short_cut(compute, getattr(tl.tensor, method), is_reflected=is_reflected))
    tl.range = _range
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    InterpreterBuilder.create_get_program_id = _program_id
    InterpreterBuilder.create_extern_elementwise = _extern
    InterpreterBuilder.create_inline_asm = _assembly
    InterpreterBuilder.cast_impl = _cast
    InterpreterBuilder.create_fp_to_fp = _convert
    InterpreterBuilder.get_all_ones_value = lambda self, type_: _scalar(-1, type_).handle
    InterpreterBuilder.create_dot = _dot
    # From Triton 3.9 on, these are no longer inline assembly.
    InterpreterBuilder.create_grid_dependency_wait = lambda self: None
    InterpreterBuilder.create_grid_dependency_launch_dependents = lambda self: None
    InterpreterBuilder.create_masked_load = _load
    InterpreterBuilder.create_masked_store = _store
    gluon.install()


_install()
