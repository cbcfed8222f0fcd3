"""Spares Triton work that has no effect on a kernel's PTX. It patches Triton, so it is for the workers alone.

A name that another Triton lacks is passed over, which only costs time.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
import linecache
import types
from collections.abc import Callable, Iterator
from typing import Any

from triton._C.libtriton import nvidia, passes
from triton.compiler import code_generator
from triton.runtime import jit

_DOTS, _LOOPS, _TMA = ("tt.dot",), ("scf.for", "scf.while"), ("tensordesc",)
_TENSOR_MEMORY = ("sm_1",)
_ASYNCHRONOUS = ("sm_9", "sm_1")
_NEEDS: dict[Any, dict[str, tuple[str, ...]]] = {
    passes.ttir: {
        "add_rewrite_tensor_pointer": ("make_tensor_ptr",),
        "add_rewrite_tensor_descriptor_to_pointer": _TMA,
        "add_loop_unroll": ("loop_unroll_factor",),
        "add_triton_licm": _LOOPS,
    },
    passes.ttgpuir: {
        "add_f32_dot_tc": ("x3", "x6"),
        "add_optimize_thread_locality": ("tt.reduce", "tt.reshape", "tt.gather"),
        "add_accelerate_matmul": _DOTS,
        "add_optimize_dot_operands": (*_DOTS, "tt.trans"),
        "add_prefetch": _DOTS,
        "add_reduce_data_duplication": _DOTS,
        "add_fuse_nested_loops": ("flatten",),
        "add_combine_tensor_select_and_if": ("scf.if", *_LOOPS),
        "add_assign_latencies": _LOOPS,
        "add_schedule_loops": _LOOPS,
        "add_pipeline": (*_LOOPS, *_DOTS),
        "add_coalesce_async_copy": _LOOPS,
    },
    nvidia.passes.hopper: {"add_hopper_warpspec": ("warp_specialize",)},
    nvidia.passes.ttnvgpuir: {
        "add_plan_cta": (),
        "add_optimize_descriptor_encoding": _TMA,
        "add_tma_lowering": _TMA,
        "add_optimize_tmem_layouts": _TENSOR_MEMORY,
        "add_interleave_tmem": _TENSOR_MEMORY,
        "add_lower_mma": _TENSOR_MEMORY,
        "add_check_matmul_two_cta": _TENSOR_MEMORY,
        "add_fence_insertion": _ASYNCHRONOUS,
        "add_proxy_fence_insertion": _ASYNCHRONOUS,
        "add_warp_specialize_to_llvm": ("warp_specialize", *_TENSOR_MEMORY),
    },
}
"""For each pass, words of which one must be in a kernel's IR or architecture for the pass to find anything."""


@contextlib.contextmanager
def without_idle_passes(module: Any, sm: int) -> Iterator[None]:
    """The whole module is verified after each pass, which takes longer than most passes do."""
    text = f"sm_{sm} {module.str_nodebug()}"
    idle = [
        (group, name, getattr(group, name))
        for group, needs in _NEEDS.items()
        for name, words in needs.items()
        if hasattr(group, name) and not any(word in text for word in words)
    ]
    for group, name, _ in idle:
        setattr(group, name, _nothing)
    try:
        yield
    finally:
        for group, name, add in idle:
            setattr(group, name, add)


def _nothing(*_: Any) -> None:
    pass


@contextlib.contextmanager
def without_locations() -> Iterator[None]:
    """Half of the front end's time goes into noting each operation's line, column and variable."""
    generator = code_generator.CodeGenerator
    plain = {"visit": ast.NodeVisitor.visit, "_maybe_set_loc_to_name": _nothing}
    own = {name: getattr(generator, name) for name in plain if hasattr(generator, name)}
    for name in own:
        setattr(generator, name, plain[name])
    try:
        yield
    finally:
        for name, method in own.items():
            setattr(generator, name, method)


def inspect_less() -> None:
    """Triton asks `inspect` for a signature at each call in a kernel, and has it tokenize each function."""
    signatures: dict[tuple[Any, bool], inspect.Signature] = {}

    def signature(function: Callable[..., Any]) -> inspect.Signature:
        plain = getattr(function, "__func__", function)
        if not isinstance(plain, types.FunctionType):
            return inspect.signature(function)
        if (key := (plain, plain is function)) not in signatures:
            signatures[key] = inspect.signature(function)
        return signatures[key]

    def closure(function: types.FunctionType) -> inspect.ClosureVars:
        return inspect.getclosurevars(function) if function.__closure__ else inspect.ClosureVars({}, {}, {}, set())

    quick = {"signature": signature, "getclosurevars": closure, "getsourcelines": _source_lines}
    code_generator.inspect = jit.inspect = types.SimpleNamespace(**vars(inspect) | quick)


def _source_lines(function: types.FunctionType) -> tuple[list[str], int]:
    """A generated function ends where the indentation does."""
    if function.__module__ != "generated":
        return inspect.getsourcelines(function)
    lines, first = linecache.getlines(function.__code__.co_filename), function.__code__.co_firstlineno
    body = itertools.takewhile(lambda line: line.startswith(" "), lines[first + 1 :])
    return [*lines[first - 1 : first + 1], *body], first
