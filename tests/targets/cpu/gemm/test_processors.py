"""Instructions that this processor may lack: they are compiled for, and their use is checked with stand-ins."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest

from stoker.ir import functions
from stoker.ir.trace import constant
from stoker.native import F32, I8, I32, MACHINES, U8, U16, U32, Machine, host_machine
from stoker.targets.cpu.gemm import arithmetic
from tests.support.templates import Problem, random

BF16 = ml_dtypes.bfloat16


def with_features(name, *features):
    return replace(MACHINES[name], features=MACHINES[name].features | set(features))


def convolution(left, right, machine):
    weights = constant(random((20, 7, 3, 3), right))

    def convolve(x):
        return functions.conv(x, weights, strides=(1, 1), dilations=(1, 1), before=(1, 1), after=(1, 1))

    return Problem(convolve, [((2, 7, 5, 6), left)], machine=machine)


@pytest.mark.parametrize(
    ("machine", "left", "right", "name"),
    [
        (MACHINES["x86-64"], np.float32, np.float32, "f32"),
        (MACHINES["x86-64"], np.uint8, np.int8, "i16"),
        (MACHINES["x86-64-v4"], np.uint8, np.int8, "i16"),
        (with_features("x86-64-v3", "avxvnni"), np.uint8, np.int8, "vnni"),
        (with_features("x86-64-v4", "avx512vnni"), np.int8, np.int8, "vnni"),
        (with_features("x86-64-v4", "avx512bf16"), BF16, BF16, "bf16"),
        (MACHINES["cortex-a57"], np.float32, np.float32, "f32"),
        (MACHINES["cortex-a57"], np.uint8, np.int8, "i16"),
        (MACHINES["cortex-a78ae"], np.uint8, np.int8, "sdot"),
    ],
)
def test_each_processor_compiles_its_own_arithmetic(machine, left, right, name):
    problem = convolution(left, right, machine)
    ((tactic, launches),) = problem.tactics().items()
    kernels = [launch.kernel for launch in launches]
    assert name in tactic.split()
    assert problem.target.compile(kernels).kernels.keys() == set(kernels)
    if problem.target.bench({}) is not None:
        problem.check(tolerance=8e-3 if left is BF16 else 1e-5)


def emulated(left_type, right_type, widen):
    def step(f, total, left, right):
        lanes, group = total.type.lanes, 32 // left_type.bits
        products = widen(left.bitcast(left_type.vector(lanes * group))) * widen(
            right.bitcast(right_type.vector(lanes * group))
        )
        return sum((f.shuffle(products, products, range(at, lanes * group, group)) for at in range(group)), total)

    return step


def as_integer(x):
    return x.cast(I32)


@pytest.mark.parametrize(
    ("feature", "function", "step", "types"),
    [
        ("avx512vnni", "_multiply_bytes_vnni", emulated(U8, I8, as_integer), (np.uint8, np.int8)),
        ("avx512vnni", "_multiply_bytes_vnni", emulated(U8, I8, as_integer), (np.int8, np.int8)),
        ("dotprod", "_multiply_bytes_neon", emulated(I8, I8, as_integer), (np.uint8, np.int8)),
        (
            "avx512bf16",
            "_multiply_bfloat16",
            emulated(U16, U16, lambda x: (x.cast(U32) << 16).bitcast(F32)),
            (BF16, BF16),
        ),
    ],
)
def test_packing_and_shifts_suit_the_instruction(monkeypatch, feature, function, step, types):
    @dataclass(frozen=True)
    class Pretending(Machine):
        def has(self, *features):
            return (
                features == (feature,)
                if features[0] in ("avx512vnni", "avxvnni", "dotprod", "avx512bf16")
                else super().has(*features)
            )

    host = host_machine()
    monkeypatch.setattr(arithmetic, function, step)
    problem = convolution(*types, Pretending(host.name, host.architecture, host.cpu, host.features))
    assert not {"i16", "f32"} & {word for name in problem.tactics() for word in name.split()}
    problem.check(tolerance=8e-3)
