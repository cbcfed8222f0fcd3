"""Compiling LLVM IR text to a position-independent ELF object."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm

from stoker.native.machine import Machine


def compile_object(text: str, machine: Machine, *, quick: bool = False) -> bytes:
    """Compiles the text of a `Module`.

    `quick` skips optimisation, so that the time taken grows in step with the length of a function. It suits long
    straight-line code that runs once a call. An intrinsic that `machine` lacks ends the process: check first.
    """
    with _optimized(text, machine, quick) as module:
        return bytes(_target_machine(machine, quick).emit_object(module))


def compile_assembly(text: str, machine: Machine, *, quick: bool = False) -> str:
    with _optimized(text, machine, quick) as module:
        return str(_target_machine(machine, quick).emit_assembly(module))


@contextmanager
def _optimized(text: str, machine: Machine, quick: bool) -> Iterator[llvm.ModuleRef]:
    target = _target_machine(machine, quick)
    attributes = f'attributes #0 = {{ nounwind "tune-cpu"="{machine.cpu}" }}'
    # A context of its own frees the module's types and constants along with it.
    with llvm.create_context() as context, llvm.parse_assembly(text + attributes, context) as module:
        module.triple = machine.triple
        module.data_layout = str(target.target_data)
        module.verify()
        if not quick:
            _optimize(module, target)
        yield module


def _optimize(module: llvm.ModuleRef, target: llvm.TargetMachine) -> None:
    # Code arrives vectorised and unrolled, with equal parts shared and invariants out of loops. So these few passes
    # give what LLVM's usual pipeline does, in a seventh of its time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    builder = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.run(module, builder)
    # Closing the pipeline frees nothing, since llvmlite's base classes hide this method.
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()


@cache
def _target_machine(machine: Machine, quick: bool) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu="x86-64" if machine.architecture == "x86_64" else "generic",
        features=",".join(f"+{feature}" for feature in sorted(machine.features)),
        opt=0 if quick else 2,
        reloc="pic",
        codemodel="small",
    )
