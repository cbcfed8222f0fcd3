"""Matrix products."""

from __future__ import annotations

from collections.abc import Iterator

from stoker.ir import sizes
from stoker.ir.sizes import Shape, Size
from stoker.loops.kernels import Candidate
from stoker.loops.regions import Region
from stoker.targets.cpu.gemm.arithmetic import Arithmetic
from stoker.targets.cpu.gemm.packing import Panels, Terms
from stoker.targets.cpu.gemm.search import gemm_candidates
from stoker.targets.cpu.setting import Setting
from stoker.targets.cpu.staging import Stage


def matmul_candidates(region: Region, setting: Setting) -> Iterator[Candidate]:
    a, b = region.operands
    *_, depth, columns = b.shape
    # The axes along which `b` does not change join the rows, so that they share each pass over it.
    lead = max((axis + 1 for axis, extent in enumerate(b.shape[:-2]) if extent != 1), default=0)
    row_shape = region.shape[lead:-1]
    rows, repeated = sizes.product(row_shape), (0,) * (len(row_shape) - 1)
    right = Panels(b, b.shape[:lead], (), depth, columns, lambda at, _, k, n: (*at, *repeated, k, n), -2)

    def describe(stage: Stage, kind: Arithmetic, _is_flat: bool) -> Terms:
        batch = [sizes.new_axis(extent, "batch") for extent in region.shape[:lead]]
        at = [axis.size for axis in batch]
        words = sizes.ceil_div(depth, kind.group)
        if a.dtype == kind.left and words * kind.group == depth:
            left = a.placement
        else:
            shape = (*a.shape[:-1], words * kind.group)
            left = stage.arrange(a, shape, lambda *i: (i, sizes.less(i[-1], depth)), kind.left, kind.left_shift)

        def index(row: Size, last: Size) -> Shape:
            return (*at, *sizes.unravel(row, row_shape), last)

        return Terms(
            batch,
            rows,
            words,
            left.buffer,
            lambda row: left.at(index(row, 0)),
            lambda row, column: region.epilogue(index(row, column)),
        )

    yield from gemm_candidates("gemm", a, right, rows, describe, setting)
