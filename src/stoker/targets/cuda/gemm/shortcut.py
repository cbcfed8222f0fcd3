"""Two GEMMs over the same results in one kernel, such as a residual block's projection shortcut and its last layer.

Each has its own sums, so their scales, strides and windows may differ. The first one's results never reach memory.
"""

from __future__ import annotations

from dataclasses import replace

from stoker.ir.dtypes import FLOAT32, HALVES
from stoker.loops import scalars
from stoker.loops.contraction import extents_of
from stoker.loops.nests import count_of, parts_of
from stoker.loops.scalars import Accumulator, Apply, Load, Scalar, Substitution
from stoker.targets.cuda.gemm.operands import Gemm, Shortcut, ShortcutSum


def with_shortcut(first: Gemm, second: Gemm) -> Gemm | None:
    """The second GEMM, if its epilogue reads the first one's result at its own place and nowhere else."""
    own, theirs = ((*gemm.batch, *gemm.m, gemm.gate, gemm.n) for gemm in (second, first))
    is_plain = count_of((*second.batch, second.gate)) == 1 and len(first.stores) == 1
    is_plain = is_plain and not any(gemm.gathers or gemm.b.encoding for gemm in (first, second))
    if not is_plain or first.arithmetic != second.arithmetic or extents_of(own) != extents_of(theirs):
        return None
    (stored,), axes = first.stores, {old: new.size for old, new in zip(theirs, own, strict=True)}
    loads = [part for part in parts_of(second.stores) if isinstance(part, Load) and part.buffer is stored.buffer]
    sums = [part for part in parts_of(first.stores) if isinstance(part, Accumulator)]
    if len(loads) != 1 or len(sums) != 1 or stored.buffer in second.operands:
        return None
    total = ShortcutSum(sums[0].dtype, tuple(axis.size for axis in own))
    moved, (load,) = Substitution(axes, {sums[0]: total}), loads
    value = moved.scalar(stored.value)
    if (load.offset, load.mask, stored.mask, load.dtype) != (moved.size(stored.offset), 1, 1, value.dtype):
        return None
    replaced: dict[Scalar, Scalar] = {load: value}
    if isinstance(value, Apply) and value.op == "cast" and value.dtype in HALVES:
        # It was rounded only to be stored.
        replaced[scalars.convert(load, FLOAT32)] = scalars.convert(value.arguments[0], FLOAT32)
    stores = tuple(each.substituted(Substitution({}, replaced)) for each in second.stores)
    return replace(second, kind=f"{second.kind}_with_shortcut", stores=stores, shortcut=Shortcut(first, total))
