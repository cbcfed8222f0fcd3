"""Launches for the primitives that work along whole rows: Sort, NMS and PrefixScan."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stoker.ir import primitives as p
from stoker.ir import sizes
from stoker.ir.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, DType, working_dtype
from stoker.ir.operations import identity_of
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Buffer, Placement
from stoker.loops.hints import size_hint
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.regions import Region
from stoker.targets.cuda.blocks import program_index
from stoker.targets.cuda.gpus import GpuModel
from stoker.targets.cuda.guards import fast_guard
from stoker.targets.cuda.tiling import power_of_two, room_for
from stoker.targets.cuda.writer import KernelWriter

_RUN = 512
"""Ranking by counting costs this many comparisons an element."""
_LONGEST_SINGLE_RUN = 2048
_MERGED_AT_ONCE = 32
_COUNTING_BLOCK = 32, 128
"""How many elements a block ranks, and how many others it compares them with at a time."""
_COMPARING_BLOCK = 4, 256
_GATHERED_AT_ONCE = 2048
_MOST_SETTLED_AT_ONCE = 1024
"""A block holds a bit for each pair of so many boxes in its registers."""
_SETTLED_TILE = 64
_BYTES_OF_BITS = 8 << 20


@dataclass(frozen=True)
class _Setting:
    region: Region
    hints: Mapping[Symbol, int]
    gpu: GpuModel
    int32: bool

    @property
    def index_dtype(self) -> DType:
        return INT32 if self.int32 else INT64

    def room_for(self, count: Size, most: int) -> int:
        return power_of_two(room_for(count, self.hints), most)


class _Call:
    """A kernel that is one call of a device function. `index` is the block's place in the grid."""

    def __init__(self, setting: _Setting, module: str, function: str, grid: Shape) -> None:
        self.writer = KernelWriter(function, setting.gpu, int32=setting.int32)
        self.writer.use(f"stoker.targets.cuda.device.{module}", function)
        self.index = program_index(self.writer.body, grid)
        self._function, self._grid = function, grid

    def row_of(self, memory: Buffer | Placement, row: str, length: Size) -> str:
        return f"{self._spell(memory)} + {row} * {self._spell(length)}"

    def _spell(self, argument: Buffer | Placement | Size | str | None) -> str:
        parameters = self.writer.parameters
        if isinstance(argument, Placement):
            return f"{parameters.pointer(argument.buffer)} + {parameters.size(argument.offset)}"
        if isinstance(argument, Buffer):
            return parameters.pointer(argument)
        return str(argument) if argument is None or isinstance(argument, str) else parameters.size(argument)

    def launch(self, *arguments: Buffer | Placement | Size | str | None, warps: int = 4, **constants: object) -> Launch:
        spelled = [*map(self._spell, arguments), *(f"{name}={value}" for name, value in constants.items())]
        self.writer.body.block.line(f"{self._function}({', '.join(spelled)})")
        return self.writer.launch((sizes.product(self._grid),), warps=warps, contracts=False)


def _sort(setting: _Setting) -> list[Launch]:
    region = setting.region
    assert isinstance(region.anchor, p.Sort)
    values, count = region.operands[0].placement, region.anchor.count
    rows, length = values.shape
    is_single = sizes.at_most(length, _LONGEST_SINGLE_RUN)
    run = power_of_two(sizes.bounds(length)[1], _LONGEST_SINGLE_RUN) if is_single else _RUN

    def sorted_runs(run: int) -> tuple[Buffer, Buffer]:
        shape = (rows, sizes.ceil_div(length, run), sizes.minimum(count, run))
        return Buffer(INT64 if values.buffer.dtype.itemsize == 8 else INT32, shape), Buffer(setting.index_dtype, shape)

    keys, positions = sorted_runs(run)
    _, runs, kept = keys.shape
    tile, width = (min(run, extent) for extent in _COUNTING_BLOCK)
    call = _Call(setting, "sorting", "sort_runs", (rows, runs, sizes.ceil_div(sizes.minimum(length, run), tile)))
    targets = (None, region.result) if is_single else (keys, positions)
    arguments = (values, *targets, *call.index, length, runs, kept)
    warps = 1 if setting.gpu.sm >= 90 else 4  # Before Hopper, ptxas spills where one warp holds the whole block.
    launches = [
        call.launch(*arguments, warps=warps, RUN=run, DESCENDING=region.anchor.descending, TILE=tile, WIDTH=width)
    ]
    is_sorted = is_single
    while not is_sorted:
        _, runs, kept = keys.shape
        # The last pass merges however many runs are left, so any length is sorted.
        is_sorted = size_hint(runs, setting.hints) <= 2 * _MERGED_AT_ONCE
        merged = sorted_runs(run * _MERGED_AT_ONCE)
        outcome = (runs, 1, count) if is_sorted else (_MERGED_AT_ONCE, *merged[0].shape[1:])
        width = setting.room_for(runs, _MERGED_AT_ONCE)
        tile = setting.room_for(kept, 512 // width)
        call = _Call(setting, "sorting", "merge_runs", (rows, runs, sizes.ceil_div(kept, tile)))
        targets = (None, region.result) if is_sorted else merged
        arguments = (keys, positions, *targets, *call.index, length, runs, kept, *outcome)
        steps = int(min(sizes.bounds(kept)[1], run)).bit_length()
        launches.append(call.launch(*arguments, RUN=run, STEPS=steps, TILE=tile, WIDTH=width))
        (keys, positions), run = merged, run * _MERGED_AT_ONCE
    return launches


def _nms(setting: _Setting) -> list[Launch]:
    region = setting.region
    boxes, scores, overlap, floor = (operand.placement for operand in region.operands)
    groups, classes, length = scores.shape
    rows, most = groups * classes, region.shape[2]
    hinted_rows = max(size_hint(rows, setting.hints), 1)
    affordable = 1 << math.isqrt(8 * _BYTES_OF_BITS // hinted_rows + 1).bit_length() - 1
    longest = int(min(sizes.bounds(length)[1], _MOST_SETTLED_AT_ONCE))
    few = max(power_of_two(longest, min(affordable, _MOST_SETTLED_AT_ONCE)), 32)
    found_scores, beaten = Buffer(FLOAT32, (rows, length)), Buffer(INT32, (rows, few // 32, few))
    positions, order = (Buffer(setting.index_dtype, (rows, length)) for _ in range(2))
    counts = Buffer(setting.index_dtype, (rows,))

    call = _Call(setting, "nms", "gather_candidates", (rows,))
    (row,), width = call.index, setting.room_for(length, _GATHERED_AT_ONCE)
    found = call.row_of(found_scores, row, length), call.row_of(positions, row, length), call.row_of(counts, row, 1)
    arguments = (call.row_of(scores, row, length), floor, *found, length)
    gather = call.launch(*arguments, warps=max(width // 256, 1), WIDTH=width)

    (tile, width), together = _COMPARING_BLOCK, setting.room_for(rows, 128)
    spare_blocks = 4 * setting.gpu.multiprocessors // -(-hinted_rows // together)
    shares = max(min(together * -(-max(size_hint(length, setting.hints), longest) // tile), spare_blocks), 1)
    call = _Call(setting, "nms", "compare_candidates", (sizes.ceil_div(rows, together), shares))
    group, share = call.index
    memory = boxes, overlap, found_scores, positions, counts, order, beaten
    constants = {"SHARES": shares, "ROWS": together, "FEW": few, "TILE": tile, "WIDTH": min(width, few)}
    compare = call.launch(*memory, f"{group} * {together}", share, rows, classes, length, warps=4, **constants)

    def in_rows(
        function: str, shares: Shape, more: Sequence[tuple[Buffer | Placement | None, Size]]
    ) -> tuple[_Call, list[Placement | str | None]]:
        """A call with blocks for each row, and its first arguments: that row's part of each buffer."""
        call = _Call(setting, "nms", function, (rows, *shares))
        row = call.index[0]
        own_boxes = call.row_of(boxes, f"{row} // {call.writer.parameters.size(classes)}", 4 * length)
        parts = (positions, length), (counts, 1), (order, length), (beaten, few * few // 32), *more
        return call, [
            own_boxes,
            overlap,
            *(None if each is None else call.row_of(each, row, count) for each, count in parts),
        ]

    # Sieving costs two more launches, and many rows keep the GPU busy without it.
    shares = setting.gpu.multiprocessors // hinted_rows
    sieves = shares > 1 and not sizes.at_most(length, few)
    left, taken_counts = (Buffer(setting.index_dtype, shape) if sieves else None for shape in ((rows, length), (rows,)))
    launches, results = [gather, compare], ((region.result, most), (left, length), (taken_counts, 1))
    if sieves:
        blocks = min(2 * shares, few // tile)
        call, own = in_rows("compare_leaders", (blocks,), ())
        launches.append(call.launch(*own, call.index[1], warps=8, SHARES=blocks, FEW=few, TILE=tile))
        call, own = in_rows("sieve", (shares,), results)
        launches.append(call.launch(*own, most, call.index[1], warps=8, SHARES=shares, FEW=few, TILE=_SETTLED_TILE))
    call, own = in_rows("suppress", (), results)
    return [*launches, call.launch(*own, most, warps=8, FEWEST=min(few, 256), FEW=few, TILE=_SETTLED_TILE)]


def _scan(setting: _Setting) -> list[Launch]:
    region = setting.region
    assert isinstance(region.anchor, p.PrefixScan)
    values, op = region.operands[0].placement, region.anchor.op
    rows, length = values.shape
    dtype = working_dtype(values.buffer.dtype)
    identity = scalars.literal(identity_of(op, dtype), UINT8 if dtype == BOOL else dtype)
    width = setting.room_for(length, 2048)
    height = setting.room_for(rows, max(512 // width, 1))
    spare_blocks = 2 * setting.gpu.multiprocessors // max(size_hint(rows, setting.hints), 1)
    shares = power_of_two(min(size_hint(length, setting.hints) // (4 * width), spare_blocks), 256)
    totals = Buffer(identity.dtype, (rows, shares)) if shares > 1 else None
    launches = []
    for results in (None, region.result) if totals else (region.result,):
        call = _Call(setting, "scans", "scan_share", (sizes.ceil_div(rows, height), shares))
        group, share = call.index
        share_length = sizes.ceil_div(length, width * shares) * width
        arguments = (values, results, totals, f"{group} * {height}", share, rows, length, share_length)
        call.writer.function("running", ["x"]).block.line(f"return tl.associative_scan(x, 1, combine_{op})")
        call.writer.function("total", ["x"]).block.line(f"return tl.reduce(x, 1, combine_{op}, keep_dims=True)")
        functions = {"COMBINE": f"combine_{op}", "RUNNING": "running", "TOTAL": "total"}
        constants = functions | {"SHARES": shares, "ROWS": height, "WIDTH": width}
        start = call.writer.body.scalar(identity).text
        launches.append(call.launch(*arguments, start, warps=max(height * width // 256, 1), **constants))
    return launches


_WRITERS: dict[type, Callable[[_Setting], Sequence[Launch]]] = {
    p.Sort: _sort,
    p.NMS: _nms,
    p.PrefixScan: _scan,
}


def sequence_candidates(region: Region, hints: Mapping[Symbol, int], gpu: GpuModel) -> Iterator[Candidate]:
    write = _WRITERS.get(type(region.anchor))
    if write is None:
        return
    buffers = [region.result.buffer, *(operand.placement.buffer for operand in region.operands)]
    fits = fast_guard(
        (), (), [*buffers, *_scratch(write(_Setting(region, hints, gpu, int32=False)), buffers)]
    ).condition
    cost = gpu.seconds_to_move(sum(size_hint(buffer.nbytes, hints) for buffer in buffers))
    for int32 in (True, False):
        if fits != int(not int32):
            launches = functools.cache(functools.partial(write, _Setting(region, hints, gpu, int32)))
            workspace = sizes.total(buffer.nbytes for buffer in _scratch(launches(), buffers))
            name = f"{type(region.anchor).__name__.lower()} {32 if int32 else 64}-bit"
            yield Candidate(name, launches, cost * (1 if int32 else 1.5), Guard(fits if int32 else 1), workspace)


def _scratch(launches: Sequence[Launch], own: Sequence[Buffer]) -> list[Buffer]:
    mentioned = dict.fromkeys(argument for launch in launches for argument in launch.arguments)
    return [each for each in mentioned if isinstance(each, Buffer) and each not in own]
