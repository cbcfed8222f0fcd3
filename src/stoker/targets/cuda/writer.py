"""Writing a kernel: its parameters, its body, and any functions of its own.

What is the same in every kernel is an ordinary Triton function in a module under a `device` folder; see `use`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

from stoker.ir.sizes import Shape
from stoker.loops.buffers import Buffer
from stoker.loops.kernels import Launch
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.kernel import ENTRY, TritonKernel
from stoker.targets.cuda.parameters import Parameters
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.source import Block

PARAMETERS = "parameters"
"""In a kernel's body, the tuple that each function made by `KernelWriter.function` takes as its last argument."""

_BLOCK = "tl.program_id(0)"
_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice
from stoker.targets.cuda.device.math import *
"""


class KernelWriter:
    """With `int32`, indices have 32 bits; see `guards.fast_guard` for that and for `aligned`.

    Where the GPU `has_pdl`, a kernel starts before the one ahead of it has ended. Until its `wait` it
    may only read weights. That comes first, unless a template places it itself. One that `yields` lets the next
    kernel start even before that.
    """

    def __init__(
        self,
        kind: str,
        gpu: GpuModel,
        *,
        int32: bool,
        aligned: Collection[Buffer] = (),
        waits_first: bool = True,
        yields: bool = False,
    ) -> None:
        self.parameters = Parameters(int32=int32, aligned=aligned, is_for_blackwell=100 <= gpu.sm < 130)
        self.body = Scope(Block(), self.parameters, gpu)
        self._kind, self._gpu = kind, gpu
        self._imports: dict[str, None] = {}
        self._functions: dict[str, tuple[Sequence[str], Block]] = {}
        if yields and gpu.has_pdl:
            self.body.block.line("tl.extra.cuda.gdc_launch_dependents()")
        if waits_first:
            self.wait()

    def wait(self, scope: Scope | None = None) -> None:
        """Wait for the kernel before, and then let the next one start, so that it is never more than one ahead."""
        if self._gpu.has_pdl:
            (scope or self.body).block.line("tl.extra.cuda.gdc_wait()")
            (scope or self.body).block.line("tl.extra.cuda.gdc_launch_dependents()")

    def use(self, module: str, *names: str) -> None:
        self._imports[f"from {module} import {', '.join(names)}\n"] = None

    def include(self, kernel: TritonKernel) -> str:
        """Makes another kernel a function that takes a block's number before its own parameters, and gives its name."""
        name, (helpers, entry) = f"inner_{ENTRY}", kernel.source.removeprefix(_HEADER).split(f"def {ENTRY}(")
        assert _BLOCK not in helpers
        self._imports[f"{helpers}def {name}(block, {entry.replace(_BLOCK, 'block')}"] = None
        return name

    def function(self, name: str, arguments: Sequence[str]) -> Scope:
        """The body of a new function `name(*arguments, parameters)`."""
        scope = Scope(Block(), self.parameters, self._gpu)
        self._functions[name] = arguments, scope.block
        return scope

    def launch(self, grid: Shape, *, warps: int, stages: int = 1, contracts: bool = True, **traits: Any) -> Launch:
        """`traits` are further fields of the `TritonKernel`."""
        bodies = {name: block.text() for name, (_, block) in self._functions.items()}
        mentioned = set(re.findall(r"\bp\d+\b", "".join(bodies.values())))
        shared = "".join(f"{name}, " for name in self.parameters.names if name in mentioned)
        unpack = f"    {shared}= {PARAMETERS}\n" if shared else ""
        functions = [
            _function(name, [*arguments, PARAMETERS], unpack + bodies[name])
            for name, (arguments, _) in self._functions.items()
        ]
        pack = f"    {PARAMETERS} = ({shared})\n" if functions else ""
        functions.append(_function(ENTRY, self.parameters.names, pack + self.body.block.text()))
        source = "".join([_HEADER, *self._imports, *functions])
        kernel = TritonKernel(self._kind, source, self.parameters.types, warps, stages, contracts, **traits)
        return Launch(kernel, tuple(self.parameters.arguments), grid)


def _function(name: str, arguments: Sequence[str], body: str) -> str:
    return f"\n\n@triton.jit\ndef {name}({', '.join(arguments)}):\n{body}"
