"""Which tiles of keys a tile of queries visits in warp-specialized attention.

The producer runs ahead of the scores, so it cannot wait to learn whether a finite mask has left a row with no better
key. It goes by `Band.is_enough` instead, and where that fails for any row, all keys are visited.
"""

from __future__ import annotations

from dataclasses import dataclass

from stoker.ir import sizes
from stoker.loops import scalars
from stoker.loops.attention import Scores
from stoker.loops.bands import Band
from stoker.loops.scalars import Load, extent_of
from stoker.targets.cuda.gemm.scheduler import along
from stoker.targets.cuda.scope import Scope

_WARP = 32


@dataclass(frozen=True)
class Visit:
    """`count` tiles from `start` on, taken in a circle from `begin`. Only the first `edges` of them need masks."""

    start: str
    count: str
    begin: str
    edges: str

    def tile_at(self, step: str) -> str:
        ahead = f"{self.begin} + {step}"
        return f"({ahead} - tl.where({ahead} < {self.start} + {self.count}, 0, {self.count}))"


def can_visit(band: Band) -> bool:
    """TMA brings whole tiles, so it cannot leave out what lies beyond a run-time length, which may be NaN."""
    has_length = band.always_hides and any(isinstance(part, Load) for part in scalars.walk([band.stop]))
    return band.is_enough is not None and not has_length


def visit_of(scope: Scope, scores: Scores, first_query: str, rows: int, width: int, warps: int) -> Visit:
    """Every warp works it out for itself."""
    _, _, query, key = scores.axes
    band, value, tiles = scores.band, scope.block.value, scope.size(sizes.ceil_div(extent_of(key), width))
    if band is None:
        return Visit("0", tiles.text, f"({tiles} - 1)", "1")
    assert band.is_enough is not None
    positions = value(f"lanes({_WARP}, 0, warp_layout({warps}))")
    keys = scope.size(extent_of(key))
    folds = [("min", band.first), ("max", band.first), ("min", band.stop), ("max", band.stop), ("min", band.is_enough)]
    totals = [scope.block.variable(f"{positions} * 0 + {keys if op == 'min' else 0}") for op, _ in folds]
    loop = scope.nested(f"for part in range({rows // _WARP}):")
    last = scope.size(extent_of(query) - 1)
    loop = along(loop, query, f"tl.minimum({first_query} + part * {_WARP} + {positions}, {last})", 1)
    for total, (op, part) in zip(totals, folds, strict=True):
        loop.block.line(f"{total} = tl.{op}imum({total}, {loop.scalar(part)}.to(tl.int32))")
    first, latest_first, earliest_stop, stop, is_enough = (
        value(f"tl.{op}(tl.{op}({total}, 0), 0)") for total, (op, _) in zip(totals, folds, strict=True)
    )
    start = value(f"tl.minimum({first} // {width}, {tiles} - 1) * {is_enough}")
    stop = value(f"tl.maximum(tl.where({is_enough} > 0, ({stop} + {width - 1}) // {width}, {tiles}), {start} + 1)")
    inner_stop = value(f"tl.maximum(tl.minimum({earliest_stop} // {width}, {stop} - 1) * {is_enough}, {start})")
    inner = value(f"tl.maximum({inner_stop} - ({latest_first} + {width - 1}) // {width}, 0)")
    count = value(f"{stop} - {start}")
    return Visit(start, count, inner_stop, value(f"{count} - {inner}"))
