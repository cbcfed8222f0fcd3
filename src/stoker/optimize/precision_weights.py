"""Rounds the weights that an engine only ever uses in 16 bits, once, so that its file can store them in 16 bits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stoker.ir import primitives as p
from stoker.ir.dtypes import FLOAT16, FLOAT32, HALVES, Array, DType
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.storage import LEAST_COMPRESSED, rounded_constant
from stoker.ir.trace import emit, retrace
from stoker.native.halves import converted
from stoker.optimize.flow import graphs_in, is_anchor
from stoker.optimize.precision import choose_widths
from stoker.optimize.schedule import expand_composites
from stoker.optimize.widths import Widths


def round_weights(graph: Graph, precision: str, device: str, peaks: Mapping[str, float] | None) -> Graph:
    if precision in ("fp32", "tf32") or (device != "cuda" and precision not in ("fp16", "bf16")):
        return graph
    # A CPU that has no 16-bit arithmetic rounds where a GPU would.
    uses = _uses(*choose_widths(expand_composites(graph), precision, "cuda", peaks))
    halves = {x: dtype for x, dtypes in uses.items() for dtype in dtypes if dtypes <= HALVES and len(dtypes) == 1}
    with ThreadPoolExecutor() as pool:
        rounded = dict(zip(halves, pool.map(_rounded, halves, halves.values()), strict=True))

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if rounded.keys().isdisjoint(inputs):
            return None
        return [emit(node.primitive, *(rounded.get(x, x) for x in inputs))]

    return retrace(graph, visit, fold=False) if rounded else graph


def _rounded(constant: Value, half: DType) -> Value:
    assert constant.array is not None
    with np.errstate(over="ignore"):
        return rounded_constant(constant, converted(converted(constant.array, half), FLOAT32), half)


def _uses(graph: Graph, widths: Widths) -> dict[Value, set[DType]]:
    """The types in which each large float32 constant is needed."""
    uses: defaultdict[Value, set[DType]] = defaultdict(set)
    for node in graph.walk():
        for number, x in enumerate(node.inputs):
            if x.array is None or x.dtype != FLOAT32 or x.array.size < LEAST_COMPRESSED:
                continue
            if is_anchor(node) and number < 3:
                uses[x].add(widths.multiplied(node, x))
            elif isinstance(node.primitive, p.Gather) and x.rank > 1 and widths.is_coarse(node.output):
                uses[x].add(FLOAT16 if _rows_fit_fp16(x.array) else FLOAT32)
            else:
                uses[x].add(FLOAT32)
    leaving = {x for inner in graphs_in(graph) for x in inner.outputs}
    return {x: dtypes for x, dtypes in uses.items() if x not in leaving}


def _rows_fit_fp16(table: Array) -> bool:
    """A row of an embedding may be normalised by itself, so each must keep its digits."""
    peaks, limits = np.maximum(table.max(-1), -table.min(-1)), np.finfo(FLOAT16)
    return bool(((peaks == 0) | ((peaks >= limits.smallest_normal) & (peaks <= limits.max))).all())
