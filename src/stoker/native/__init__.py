"""A small typed language, embedded in Python, that writes LLVM IR as text, and the compiler that makes objects of it.

    module = Module()
    f = module.function("sum_positive", [PTR, I64], returns=F32)
    data, count = f.parameters
    total = f.variable(f.constant(0, F32.vector(8)))
    with f.loop(0, count, 8) as i:
        inside = f.lane_numbers(I64.vector(8)) + i < count
        x = f.load(F32.vector(8), data.at(i, F32), mask=inside)
        total.value += f.select(x > 0, x, 0)
    f.return_(f.reduce("add", total.value))
    code = compile_object(module.text(), host_machine())

Types (`types`) carry signedness, which picks the instruction for `//`, `%`, `>>`, comparisons and `cast`. `//` and `%`
truncate as in C. Both sides of an operator have one element type; a Python number takes the other side's, and a
scalar is repeated across the other side's lanes. Where nothing gives a Python number a type, it is BOOL, I64 or F32.
`pointer + n` moves by bytes and `pointer.at(n, F32)` by elements. A `Global` (from `Module.data`, `Module.external`
or `Function.symbol`) is a pointer wherever an operand is taken.

A `Value` is usable only inside the `with` block that made it; a `Variable` carries one out. Control flow is
`loop`, `while_`, `when`, `otherwise`, `break_`, `continue_` and `return_` (`function`). Arithmetic beyond the
operators, memory, vectors and calls are in `instructions`.

Objects are linked against libc and libm only. Arithmetic or `cast` on F16 and BF16 makes LLVM call its own support
library on most processors, so use those types only with instructions that the `Machine` is known to have.
"""

from stoker.native.compile import compile_assembly, compile_object
from stoker.native.function import Function, Module
from stoker.native.instructions import Variable
from stoker.native.machine import MACHINES, Machine, host_machine
from stoker.native.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, PTR, U8, U16, U32, U64, VOID, Type
from stoker.native.values import Global, Operand, Value

__all__ = [
    "BF16",
    "BOOL",
    "F16",
    "F32",
    "F64",
    "I8",
    "I16",
    "I32",
    "I64",
    "MACHINES",
    "PTR",
    "U8",
    "U16",
    "U32",
    "U64",
    "VOID",
    "Function",
    "Global",
    "Machine",
    "Module",
    "Operand",
    "Type",
    "Value",
    "Variable",
    "compile_assembly",
    "compile_object",
    "host_machine",
]
