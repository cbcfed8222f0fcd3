"""The frame that every CPU kernel is written in: its signature, its arguments and its launch."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from stoker.ir.sizes import Size
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Argument, Kernel, Launch, Status
from stoker.native import I64, PTR, Global, Machine, Module, Operand, Type, Value

PLACEHOLDER = Global("kernel")


@dataclass(frozen=True)
class CpuKernel(Kernel):
    """The LLVM IR of a module that exports only `symbol`. It names no buffer or size, so that layers can share it.

    Its `callees` are functions that many kernels share, which are compiled and stored once.
    """

    symbol: str
    text: str = field(compare=False, repr=False)
    quick: bool = False
    callees: tuple[CpuKernel, ...] = field(default=(), compare=False, repr=False)


def exported(module: Module, name: str, *, quick: bool = False, callees: Iterable[CpuKernel] = ()) -> CpuKernel:
    """A module whose function is called `PLACEHOLDER`, under a symbol that ends in a digest of its text."""
    text = module.text()
    symbol = f"{name}_{hashlib.sha256(text.encode() + bytes([quick])).hexdigest()[:16]}"
    return CpuKernel(symbol, text.replace(PLACEHOLDER.text, Global(symbol).text), quick, tuple(callees))


class KernelWriter:
    """Starts `void kernel(ptr arguments, i64 begin, i64 end, i64 thread)`, which must do the tasks [begin, end).

    Write its body with `f`, and any internal functions with `module`. Then call `launch`.
    """

    def __init__(self, machine: Machine, name: str) -> None:
        self.machine = machine
        self.module = Module()
        self.f = self.module.function(PLACEHOLDER.name, [PTR, I64, I64, I64])
        self._slots, self.begin, self.end, self.thread = self.f.parameters
        self._name = name
        self._arguments: dict[Argument, Value] = {}
        self._callees: dict[CpuKernel, None] = {}

    def argument(self, argument: Argument) -> Value:
        """A buffer's address, a size that the host computes, or a fault's code. It is usable anywhere in `f`."""
        if isinstance(argument, int):
            return self.f.constant(argument, I64)
        if argument not in self._arguments:
            of = PTR if isinstance(argument, Buffer | Status) else I64
            with self.f.at_entry():
                self._arguments[argument] = self.f.load(of, self._slots.at(len(self._arguments), I64))
        return self._arguments[argument]

    def call(self, callee: CpuKernel, *arguments: Operand, returns: Type) -> Value:
        self._callees[callee] = None
        return self.f.call(callee.symbol, *arguments, returns=returns)

    def launch(self, tasks: Size, *, quick: bool = False) -> Launch:
        """A `quick` kernel is compiled without optimisation."""
        kernel = exported(self.module, self._name, quick=quick, callees=self._callees)
        return Launch(kernel, tuple(self._arguments), (tasks,))
