"""Attention as one kernel. A block takes some queries through all the keys, and keeps a running softmax."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32, HALVES
from stoker.ir.primitives import Attention
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.buffers import Storage
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.regions import Operand, Region
from stoker.targets.cuda.blocks import lanes, program_index
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.gemm.operands import GemmOperand, axes_over
from stoker.targets.cuda.gemm.scheduler import along, block_of
from stoker.targets.cuda.guards import fast_guard
from stoker.targets.cuda.operations import approximable_parts, type_name
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.setting import SUPPORT, Setting, element_of, last_resort
from stoker.targets.cuda.source import Term
from stoker.targets.cuda.tiling import power_of_two

_WIDEST_HEAD = 256
_LEAST = 16
_WORTH_TUNING = 1 << 20


@dataclass(frozen=True)
class _Tile:
    queries: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"attention {self.queries}x{self.keys} w{self.warps} s{self.stages}"


def _width(extent: Size) -> int:
    return max(power_of_two(sizes.bounds(extent)[1], _WIDEST_HEAD), _LEAST)


def suits_template(region: Region) -> bool:
    q, k, v = region.operands[:3]
    is_narrow = all(sizes.at_most(x.shape[3], _WIDEST_HEAD) for x in (q, v))
    return is_narrow and q.dtype == k.dtype == v.dtype


class _Kernel:
    def __init__(
        self, region: Region, arithmetic: Arithmetic, tile: _Tile, setting: Setting, guard: Guard | None
    ) -> None:
        assert isinstance(region.anchor, Attention)
        self._region, self._attention, self._arithmetic, self._tile = region, region.anchor, arithmetic, tile
        self._writer = setting.writer("attention", guard)
        self._writer.use(SUPPORT, "soften")
        self._q, self._k, self._v, *self._bias = region.operands
        (self._batch, self._head, self._query, self._column), self._index = axes_over(region.shape)
        self._term, self._key = sizes.new_axis(self._q.shape[3]), sizes.new_axis(self._k.shape[2])

    def launch(self) -> Launch:
        tile, scope, (images, heads, queries, columns) = self._tile, self._writer.body, self._region.shape
        counts = images, heads, sizes.ceil_div(queries, tile.queries)
        batch, head, group = program_index(scope, counts)
        scope = along(along(scope, self._batch, batch, 1), self._head, head, 1)
        scope = along(
            scope, self._query, f"{group} * {tile.queries} + {lanes(scope, tile.queries, 0, 2)}", tile.queries
        )
        self._writer.wait()
        q = self._block(scope, self._q, self._query, tile.queries, self._term)
        scope.block.line(f"largest = tl.full(({tile.queries},), -float('inf'), tl.float32)")
        scope.block.line(f"total = tl.zeros(({tile.queries},), tl.float32)")
        scope.block.line(f"result = {self._arithmetic.zeros(tile.queries, _width(columns))}")

        keys = self._k.shape[2]
        # Where the number of keys is known, only a last, narrower step needs a mask.
        looped = keys - keys % tile.keys if isinstance(keys, int) else keys
        if looped != 0:
            loop = scope.nested(f"for first in range(0, {scope.size(looped)}, {tile.keys}):")
            self._step(loop, q, "first", tile.keys, 1 if isinstance(keys, int) else tile.keys)
        if isinstance(rest := keys - looped, int) and rest:
            width = max(power_of_two(rest, tile.keys), _LEAST)
            self._step(scope, q, str(looped), width, 1 if width == rest else None)

        if self._attention.zero_masked_rows:
            scope.block.line("result = tl.where(total[:, None] > 0, result, 0.0)")
            scope.block.line("total = tl.where(total > 0, total, 1.0)")
        elif not sizes.at_most(1, keys):
            scope.block.line(f"total += {scope.size(sizes.equal(keys, 0))}")
        scope = along(scope, self._column, lanes(scope, _width(columns), 1, 2), self._step_of(columns))
        stores = self._region.epilogue(self._index)
        result = scope.block.value("result * (1.0 / total)[:, None]")
        scope.approximable, scope.accumulator = (
            approximable_parts(stores),
            Term(result, frozenset({self._query, self._column})),
        )
        scope.store_all(stores)
        return self._writer.launch((sizes.product(counts),), warps=tile.warps, stages=tile.stages)

    @staticmethod
    def _step_of(extent: Size) -> int | None:
        return 1 if extent == _width(extent) else None

    def _block(self, scope: Scope, x: Operand, row: Symbol, rows: int, column: Symbol) -> str:
        width = _width(x.shape[3])
        scope = along(scope, column, lanes(scope, width, 1, 2), self._step_of(x.shape[3]))
        element = element_of(x, (*self._index[:2], row.size, column.size))
        return scope.block.value(self._arithmetic.rounded(block_of(scope, GemmOperand(element, column), rows, width)))

    def _step(self, scope: Scope, q: str, first: str, width: int, step: int | None) -> None:
        arithmetic, block, scale = self._arithmetic, scope.block, self._attention.scale
        down = along(scope, self._key, f"{first} + {lanes(scope, width, 0, 2)}", step)
        across = along(scope, self._key, f"{first} + {lanes(scope, width, 1, 2)}", step)
        k = self._block(down, self._k, self._key, width, self._term)
        v = self._block(down, self._v, self._key, width, self._column)
        scores = block.value(arithmetic.multiply_add(q, f"tl.trans({k})", arithmetic.zeros(self._tile.queries, width)))
        # A bias near float32's least value would overflow if it were scaled before the largest score is taken off.
        is_plain = not self._bias and scale > 0
        if not is_plain:
            scores = block.value(f"{scores} * {scale!r}")
        for bias in self._bias:
            element = scalars.convert(element_of(bias, (*self._index[:3], self._key.size)), FLOAT32)
            scores = block.value(f"{scores} + {across.scalar(element)}")
        if inside := across.mask([self._key]):
            scores = block.value(f"tl.where({inside}, {scores}, -float('inf'))")
        factor = math.log2(math.e) * (scale if is_plain else 1)
        block.line(f"weights, fade, largest, total = soften({scores}, largest, total, {factor!r}, {not is_plain})")
        weights = f"weights.to({type_name(self._v.dtype)})" if arithmetic.on_tensor_cores else "weights"
        block.line(f"result = {arithmetic.multiply_add(arithmetic.rounded(weights), v, 'result * fade')}")


def _launches(
    region: Region, arithmetic: Arithmetic, tile: _Tile, setting: Setting, guard: Guard | None
) -> list[Launch]:
    return [_Kernel(region, arithmetic, tile, setting, guard).launch()]


def _estimates(region: Region, arithmetic: Arithmetic, setting: Setting) -> Iterator[tuple[float, _Tile]]:
    gpu, (q, k, v) = setting.gpu, region.operands[:3]
    heads, queries, keys = map(setting.hint, (sizes.product(q.shape[:2]), q.shape[2], k.shape[2]))
    depth, width = _width(q.shape[3]), _width(v.shape[3])
    is_fast = arithmetic.on_tensor_cores
    itemsize = arithmetic.itemsize if is_fast else FLOAT32.itemsize
    for rows, step in itertools.product((16, 32, 64, 128), (16, 32, 64, 128)):
        most_keys = max(sizes.bounds(k.shape[2])[1], _LEAST)
        if rows >= 2 * max(queries, _LEAST) or step >= 2 * most_keys or (not is_fast and rows * step > 64 * 32):
            continue
        steps, warps = -(-keys // step), (8 if rows * (step + width) > 128 * 128 else 4)
        stages = min(steps, 3) if is_fast else 1
        shared = (rows * (depth + step) + stages * step * (depth + width)) * itemsize
        if shared > gpu.shared_bytes_per_block or rows * (step + width) > 192 * 32 * warps:
            continue
        rate = gpu.tensor_operations * (1 if rows >= 64 else 0.4) if is_fast else 128
        work = rows * keys * (2 * (depth + width) / rate + 0.1) + steps * rows * width / 64
        work += (keys + rows) * (depth + width) * itemsize / 64
        blocks = -(-heads * -(-queries // rows) // gpu.multiprocessors)
        resident = max(min(gpu.shared_bytes_per_block // shared, 640 // (step + width) * 64 // max(rows, 64)), 1)
        cycles = blocks * work + -(-blocks // resident) * (1500 + 350 * steps)
        yield gpu.seconds_to_move(0) + cycles / gpu.hertz, _Tile(rows, step, warps, stages)


def attention_candidates(region: Region, arithmetic: Arithmetic, setting: Setting) -> Iterator[Candidate]:
    is_large = setting.hint(sizes.product(region.shape) * region.operands[1].shape[2]) >= _WORTH_TUNING
    if not is_large and region.result.buffer.storage is Storage.OUTPUT and region.result.buffer.dtype in HALVES:
        # Tensor cores take the weights rounded to 16 bits. In an output's last digits that shows.
        arithmetic = replace(arithmetic, on_tensor_cores=False)
    operands = [operand.placement.buffer for operand in region.operands]
    keys = region.operands[1].shape[2]
    guard = fast_guard(region.epilogue(axes_over(region.shape)[1]), [sizes.product(region.shape), keys], operands)
    ranked = sorted(_estimates(region, arithmetic, setting), key=lambda pair: pair[0])
    for cost, tile in ranked[: None if is_large else 1]:
        yield Candidate(str(tile), functools.partial(_launches, region, arithmetic, tile, setting, guard), cost, guard)
    yield last_resort("attention", functools.partial(_launches, region, arithmetic, _Tile(16, 16, 4, 1), setting, None))
