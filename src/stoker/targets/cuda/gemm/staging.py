"""The kernel that prepares what a GEMM's main loop reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from stoker.ir import sizes
from stoker.loops.kernels import Candidate, Guard
from stoker.targets.cuda.gemm.operands import Gemm
from stoker.targets.cuda.nests import nest_candidates
from stoker.targets.cuda.setting import Setting


def after_staging(gemm: Gemm, setting: Setting, main_loops: Iterable[Candidate]) -> Iterator[Candidate]:
    staged = next(nest_candidates(gemm.staging, setting.hints, setting.gpu), None)
    if staged is None:
        return iter(main_loops)
    workspace = sizes.total(item.buffer.nbytes for nest in gemm.staging for item in nest.stores)
    seconds = setting.gpu.seconds_to_move(2 * setting.hint(workspace))

    def joined(main: Candidate) -> Candidate:
        cost_with = main.cost_with
        return replace(
            main,
            launches=lambda: [*staged.launches(), *main.launches()],
            cost=main.cost + seconds,
            guard=Guard(main.guard.condition * staged.guard.condition, (*main.guard.aligned, *staged.guard.aligned)),
            workspace=main.workspace + workspace,
            cost_with=(lambda registers: cost_with(registers) + seconds) if cost_with else None,
        )

    return map(joined, main_loops)
