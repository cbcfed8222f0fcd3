"""Tiled GEMMs of weights that stay encoded. Like the GEMV, they read the one packing of `loops.decoding`.

The multistage main loop decodes B in registers, once for each tile of rows. Or a kernel first decodes all of B into
scratch memory, for any main loop.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from stoker.ir import sizes
from stoker.loops.buffers import Buffer, whole
from stoker.loops.contraction import extents_of
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.nests import Store, count_of
from stoker.loops.scalars import Accumulator, Load
from stoker.targets.cuda import blocks
from stoker.targets.cuda.gemm.gemv import decoding_guard, instruction_seconds
from stoker.targets.cuda.gemm.operands import Gemm, GemmOperand
from stoker.targets.cuda.gemm.scheduler import along, decoded_block, lanes, lanes_of_words
from stoker.targets.cuda.setting import VECTOR_BYTES, Setting
from stoker.targets.cuda.source import Term

_INSTRUCTIONS_PER_WEIGHT = 6
_ROWS_PER_DECODING = 32
_STAGED_K, _STAGED_N = 128, 32
_OFFERED_OF_A_KIND = 3


MainLoops = Callable[[Gemm, Setting], Iterable[Candidate]]
"""The tiled kernels of a generation of GPUs."""


def slower(candidate: Candidate, seconds: float) -> Candidate:
    refined = candidate.cost_with
    return replace(candidate, cost=candidate.cost + seconds, cost_with=refined and (lambda n: refined(n) + seconds))


def decoding_candidates(gemm: Gemm, setting: Setting, main_loops: MainLoops) -> Iterator[Candidate]:
    decodings = -(-setting.hint(count_of(gemm.m)) // _ROWS_PER_DECODING)
    seconds = instruction_seconds(gemm, 2 * decodings * _INSTRUCTIONS_PER_WEIGHT, setting)
    for each in itertools.islice(main_loops(gemm, setting), _OFFERED_OF_A_KIND):
        yield replace(slower(each, seconds), name=f"{each.name} decoding")
    yield from _staged_candidates(gemm, setting, main_loops)


def _staged_candidates(gemm: Gemm, setting: Setting, main_loops: MainLoops) -> Iterator[Candidate]:
    """B is laid out as constant weights are packed."""
    dtype, guard = gemm.b.element.dtype, decoding_guard(gemm)
    k = sizes.new_axis(sizes.round_up(gemm.a.k_extent, VECTOR_BYTES // gemm.arithmetic.itemsize))
    axes = (*gemm.batch, *((gemm.gate, gemm.n, k) if gemm.arithmetic.on_tensor_cores else (k, gemm.gate, gemm.n)))
    scratch = whole(Buffer(dtype, extents_of(axes), name="decoded weights"))
    offset, size = scratch.at([axis.size for axis in axes]), scratch.buffer.nbytes
    b = GemmOperand(Load(dtype, scratch.buffer, sizes.substitute(offset, {k: gemm.a.k.size}), 1), gemm.a.k)
    seconds = setting.gpu.seconds_to_move(setting.hint(size))
    seconds += instruction_seconds(gemm, _INSTRUCTIONS_PER_WEIGHT, setting)

    def launches(after: Candidate) -> list[Launch]:
        writer, matrices = setting.writer("decoding", after.guard), (*gemm.batch, gemm.gate)
        counts = (
            count_of(matrices),
            sizes.ceil_div(gemm.n_extent, _STAGED_N),
            sizes.ceil_div(gemm.b.k_extent, _STAGED_K),
        )
        outer, column, step = blocks.program_index(writer.body, counts)
        scope = blocks.flattened(writer.body, matrices, outer, 1)[0]
        first_n, first_k = scope.block.value(f"{column} * {_STAGED_N}"), scope.block.value(f"{step} * {_STAGED_K}")
        on_columns = along(scope, gemm.n, f"{first_n} + {lanes_of_words(scope, _STAGED_N, 1)}", _STAGED_N)
        block = decoded_block(on_columns, gemm.b, first_k, _STAGED_K, _STAGED_N, _STAGED_K)
        scope = along(scope, gemm.n, f"{first_n} + {lanes(scope, _STAGED_N, 1)}", _STAGED_N)
        scope = along(scope, k, f"{first_k} + {lanes(scope, _STAGED_K, 0)}", _STAGED_K)
        scope.accumulator = Term(block, frozenset({k, gemm.n}))
        writer.wait()
        scope.store(Store(scratch.buffer, offset, Accumulator(dtype, ())))
        return [writer.launch((sizes.product(counts),), warps=4), *after.launches()]

    for each in itertools.islice(main_loops(replace(gemm, b=b), setting), _OFFERED_OF_A_KIND):
        yield replace(
            slower(each, seconds),
            name=f"{each.name} after decoding",
            launches=functools.partial(launches, each),
            guard=Guard(each.guard.condition * guard.condition, each.guard.aligned),
            workspace=each.workspace + size,
        )
