"""LLVM IR to PTX, by llvmlite's NVPTX back end. An error of LLVM's ends the process, so this runs in a worker."""

from __future__ import annotations

import functools
from pathlib import Path

import llvmlite.binding as llvm

from stoker.targets.cuda.toolchain.ptx import without_comments

_TRIPLE = "nvptx64-nvidia-cuda"


@functools.cache
def _machine(sm: int, ptx_version: int) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(cpu=f"sm_{sm}", features=f"+ptx{ptx_version}", opt=3)


def ptx_of(source: str, entry: str, symbol: str, sm: int, ptx_version: int, libdevice: Path) -> str:
    """The function `entry` is named `symbol` in the result."""
    machine = _machine(sm, ptx_version)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
        module.verify()
        if '@"__nv_' in source:
            library = llvm.parse_bitcode(libdevice.read_bytes(), context)
            library.triple, library.data_layout = module.triple, module.data_layout
            module.link_in(library)
            for function in module.functions:
                if not function.is_declaration and function.name != entry:
                    function.linkage = "internal"
        module.get_function(entry).name = symbol
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return without_comments(str(machine.emit_assembly(module)))
