"""Attention as one kernel. A thread packs one head's keys and values, and then takes its queries a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

from stoker.ir import sizes
from stoker.ir.dtypes import FLOAT32, DType
from stoker.ir.primitives import Attention
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.kernels import THREADS, Candidate, Launch
from stoker.loops.nests import count_of, store
from stoker.loops.regions import Region
from stoker.native import F32, Value
from stoker.targets.cpu.attention.packing import Head, pack_keys, pack_values
from stoker.targets.cpu.elements import sums_to_memory
from stoker.targets.cpu.epilogue import Stores, accumulator
from stoker.targets.cpu.gemm import arithmetic, microkernel
from stoker.targets.cpu.gemm.macrokernel import PackedGemm, multiply
from stoker.targets.cpu.kernel import KernelWriter
from stoker.targets.cpu.math import exp_nonpositive, rough_exp_nonpositive
from stoker.targets.cpu.scope import Scope
from stoker.targets.cpu.setting import (
    Setting,
    address,
    each_step,
    grain,
    scratch,
    thread_axis,
    unravel,
)
from stoker.targets.cpu.staging import Stage

_BLOCK_TILES = 4
_TASKS_PER_THREAD = 4


def attention_candidates(region: Region, attention: Attention, setting: Setting) -> Iterator[Candidate]:
    q, k, v, *bias = region.operands
    images, heads, queries, width = region.shape
    keys, depth = k.shape[2:]
    kinds = {arithmetic.widened(operand.dtype, FLOAT32) for operand in region.operands}
    if not isinstance(depth, int) or not isinstance(width, int) or kinds != {arithmetic.FLOATS}:
        return
    kind = arithmetic.for_floats((q.dtype, k.dtype, v.dtype), depth, setting.machine)
    stage, thread, key_words = Stage(setting), thread_axis(), sizes.ceil_div(keys, kind.group)
    left = q.placement if q.dtype == kind.left else stage.arrange(q, q.shape, lambda *index: (index, 1), FLOAT32)
    usual_keys, usual_rows = setting.hint(keys), queries if isinstance(queries, int) else 24
    scoring = microkernel.tiles_for(kind, setting.machine, usual_rows, max(usual_keys, 64), depth // kind.group)[0]
    mixing = microkernel.tiles_for(kind, setting.machine, usual_rows, width, setting.hint(key_words))[0]
    block_rows = _BLOCK_TILES * max(scoring.rows, mixing.rows)
    # A row of scores ends in a spare vector, and an odd length keeps the rows out of each other's cache sets.
    score_stride = sizes.round_up(keys, 32) + 16
    packed_keys = scratch(thread, sizes.round_up(keys, scoring.width) * depth, "keys", kind.right)
    packed_values = scratch(thread, key_words * kind.group * sizes.round_up(width, mixing.width), "values", kind.right)
    scores = scratch(thread, block_rows * score_stride, "scores")
    weights = scores if kind.left == FLOAT32 else scratch(thread, block_rows * score_stride, "weights", kind.left)

    blocks = sizes.ceil_div(queries, block_rows)
    # A head is divided only where the threads would otherwise be short of work, since each part packs it again.
    parts = sizes.minimum(blocks, sizes.ceil_div(_TASKS_PER_THREAD * THREADS.size, sizes.maximum(images * heads, 1)))
    axes = [sizes.new_axis(extent) for extent in (images, heads, parts)]
    head = axes[0].size, axes[1].size
    first, count, line = Symbol("first"), Symbol("count", 1, block_rows), sizes.new_axis(block_rows)
    cycles = (queries + 8) * keys * ((depth + width) // kind.group + 32) // (2 * setting.machine.lanes)

    def score(row: Size, key: Size) -> Stores:
        value = scalars.apply("mul", accumulator(FLOAT32, row, key), scalars.literal(attention.scale, FLOAT32))
        for operand in bias:
            added = scalars.load(operand.placement.buffer, operand.placement.at((*head, first.size + row, key)))
            value = scalars.apply("add", value, added)
        return [store(scores.buffer, scores.offset + row * score_stride + key, value)]

    def launches() -> list[Launch]:
        writer, per_task = KernelWriter(setting.machine, "attention"), grain(cycles // sizes.maximum(parts, 1))
        f, rows = writer.f, queries if isinstance(queries, int) and blocks == 1 else count.size
        factors, length = f.stack(F32, block_rows), writer.argument(keys)
        scored = PackedGemm(
            scoring,
            rows,
            keys,
            depth // kind.group,
            left.buffer,
            lambda row: left.at((*head, first.size + row, 0)),
            packed_keys.buffer,
            packed_keys.offset,
            score,
        )
        mixed = PackedGemm(
            mixing,
            rows,
            width,
            key_words,
            weights.buffer,
            lambda row: weights.offset + row * score_stride,
            packed_values.buffer,
            packed_values.offset,
            lambda row, column: region.epilogue((*head, first.size + row, column)),
            adjust=lambda scope, row, _column, _start, total: total * f.load(F32, factors.at(scope.size(row), F32)),
        )
        with each_step(Scope(writer), count_of(axes), per_task) as step:
            scope = unravel(Scope(writer).at({thread: writer.thread}), step, axes)
            pack_keys(scope, Head(k.placement, head, keys, depth), scoring, packed_keys)
            pack_values(scope, Head(v.placement, head, keys, width), mixing, packed_values)
            part, total = scope.size(axes[2].size), writer.argument(queries)
            block_count, part_count = writer.argument(blocks), writer.argument(parts)
            with f.loop(part * block_count // part_count, (part + 1) * block_count // part_count) as block:
                start = block * block_rows
                height = f.minimum(total - start, block_rows)
                inner = scope.at({first: start, count: height})
                multiply(inner, scored)
                with f.loop(0, height) as row:
                    source, target = (
                        address(inner.at({line: row}), each.buffer, each.offset + line.size * score_stride)
                        for each in (scores, weights)
                    )
                    factor = _softmax(writer, source, target, kind.left, length, attention.zero_masked_rows)
                    f.store(factor, factors.at(row, F32))
                multiply(inner, mixed)
        return [*stage.launches(), writer.launch(sizes.ceil_div(count_of(axes), per_task))]

    memory = dict.fromkeys((packed_keys, packed_values, scores, weights))
    workspace = stage.workspace + sizes.total(each.buffer.nbytes for each in memory)
    cost = setting.seconds(setting.hint(cycles * images * heads))
    yield Candidate(f"attention {scoring}", launches, cost, workspace=workspace)


def _softmax(writer: KernelWriter, scores: Value, weights: Value, dtype: DType, length: Value, zeroes: bool) -> Value:
    """Writes a row's weights, and returns the factor that makes them sum to one. Both rows have room for 16 more."""
    f, vector = writer.f, F32.vector(min(2 * writer.machine.lanes, 16))
    f.store(f.constant(-math.inf, vector), scores.at(length, F32))
    greatest, total = f.variable(-math.inf, vector), f.variable(0, vector)
    with f.loop(0, length, vector.lanes) as at:
        greatest.value = f.maximum(f.load(vector, scores.at(at, F32)), greatest.value)
    peak = f.reduce("maximum", greatest.value)
    if zeroes:
        peak = f.select(peak == -math.inf, 0, peak)
    with f.loop(0, length, vector.lanes) as at:
        shifted = f.load(vector, scores.at(at, F32)) - peak
        weight = (exp_nonpositive if dtype == FLOAT32 else rough_exp_nonpositive)(f, shifted)
        stored = sums_to_memory(f, writer.machine, weight, dtype)
        f.store(stored, weights.at(at, stored.type.element))
        total.value += weight
    whole = f.reduce("add", total.value)
    return f.select(whole == 0, 0, 1 / whole)
