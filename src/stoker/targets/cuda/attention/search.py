"""The tiles that are offered for an attention, in the order of their estimates."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from stoker.ir import sizes
from stoker.ir.dtypes import HALVES
from stoker.loops.attention import Scores
from stoker.loops.buffers import Storage
from stoker.loops.contraction import axes_over
from stoker.loops.kernels import Candidate
from stoker.loops.nests import Store
from stoker.loops.regions import Region
from stoker.targets.cuda.attention.flash import LEAST, Tile, column_pieces, depth_pieces, flash_attention, operand_bytes
from stoker.targets.cuda.attention.split_kv import split_kv_candidates
from stoker.targets.cuda.attention.warp_specialized import warp_specialized_candidates
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.guards import fast_guard
from stoker.targets.cuda.setting import Setting, for_any_rows, last_resort

_WORTH_TUNING = 1 << 20
_QUERIES_BEYOND_SPLIT_KV = 128


def _estimates(region: Region, arithmetic: Arithmetic, setting: Setting) -> Iterator[tuple[float, Tile]]:
    gpu, (q, k, v) = setting.gpu, region.operands
    heads, queries, keys = map(setting.hint, (sizes.product(q.shape[:2]), q.shape[2], k.shape[2]))
    depth, width = sum(depth_pieces(q.shape[3], arithmetic)), sum(column_pieces(v.shape[3]))
    heads *= -(-setting.hint(v.shape[3]) // width)
    is_fast, itemsize = arithmetic.on_tensor_cores, operand_bytes(arithmetic)
    for rows, step in itertools.product((16, 32, 64, 128), (16, 32, 64, 128)):
        most_keys = max(sizes.bounds(k.shape[2])[1], LEAST)
        if (
            rows >= 2 * max(queries, LEAST)
            or step >= 2 * most_keys
            or (itemsize == 4 and not arithmetic.is_tf32 and rows * step > 64 * (64 if is_fast else 32))
        ):
            continue
        # A warp takes at least 16 whole rows, so with fewer than 128 rows a second warpgroup only repeats the first.
        steps, warps = -(-keys // step), (8 if rows == 128 and step + width > 128 else 4)
        stages = min(steps, 2 if arithmetic.splits else 3) if is_fast else 1
        shared = (rows * (depth + step) + stages * step * (depth + width)) * itemsize
        if shared > gpu.shared_bytes_per_block or rows * (step + width) > 192 * 32 * warps:
            continue
        # Without wgmma the keys and values pass through registers too, and so many of them spill.
        if gpu.sm < 90 and rows >= 64 and step == 128 and width >= 64:
            continue
        rate = gpu.tensor_operations * (1 if rows >= 64 else 0.4) if is_fast else 128
        rate /= 6 if arithmetic.splits else 1
        work = rows * keys * (2 * (depth + width) / rate + 0.1) + steps * rows * width / 64
        work += (keys + rows) * (depth + width) * itemsize / 64
        blocks = -(-heads * -(-queries // rows) // gpu.multiprocessors)
        resident = max(min(gpu.shared_bytes_per_block // shared, 640 // (step + width) * 64 // max(rows, 64)), 1)
        cycles = blocks * work + -(-blocks // resident) * (1500 + 350 * steps)
        yield gpu.seconds_to_move(0) + cycles / gpu.hertz, Tile(rows, step, warps, stages)


def attention_candidates(
    region: Region, scores: Scores, arithmetic: Arithmetic, setting: Setting
) -> Iterator[Candidate]:
    keys, result = region.operands[1].shape[2], region.result.buffer
    is_large = setting.hint(sizes.product(region.shape) * keys) >= _WORTH_TUNING
    if not is_large and result.storage is Storage.OUTPUT and result.dtype in HALVES:
        # Tensor cores take the weights rounded to 16 bits. In an output's last digits that shows.
        arithmetic = Arithmetic(arithmetic.left, arithmetic.right, on_tensor_cores=False)
    # The guard looks only at what stores load and count, so the score can stand in for one.
    stores = [*region.epilogue(axes_over(region.shape)[1]), Store(result, 0, scores.element)]
    guard = fast_guard(stores, [sizes.product(region.shape), keys], [x.placement.buffer for x in region.operands])
    # Splitting all four operands in the kernel costs much of what 3xTF32 gains, so plain multipliers compete.
    kinds = list(dict.fromkeys([arithmetic, arithmetic.unsplit()]))

    def flash(kind: Arithmetic, at: Setting) -> Iterator[Candidate]:
        for cost, tile in sorted(_estimates(region, kind, at), key=lambda pair: pair[0]):
            launches = functools.partial(flash_attention, region, scores, kind, tile, setting, guard)
            yield Candidate(f"{tile}{kind.label}", launches, cost, guard)

    for split, is_few in split_kv_candidates(region, scores, arithmetic, setting, guard):
        many = None if is_few == 1 else next(flash(arithmetic, setting.lengthened(is_few, _QUERIES_BEYOND_SPLIT_KV)))
        yield for_any_rows(split, many, is_few, like=split) if many else split
    yield from warp_specialized_candidates(region, scores, arithmetic, setting, guard)
    for kind in kinds:
        yield from itertools.islice(flash(kind, setting), (4 if len(kinds) > 1 else None) if is_large else 1)
    launches = functools.partial(flash_attention, region, scores, kinds[-1], Tile(16, 16, 4, 1), setting, None)
    yield last_resort("attention", launches)
