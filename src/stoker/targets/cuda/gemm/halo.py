"""Hopper's convolution from a halo tile: TMA brings a box of pixels once, and every tap reads it in shared memory.

An implicit GEMM fetches each pixel again for each tap, and so waits for the L2 cache unless N is large. Here a tap only
moves the start of wgmma's A. Producer and consumers work as in `warp_specialized`, with one ring for the input, whose
stages each hold some channels, and one for the weights.

A prologue, such as a normalisation with its activation, is applied by one more warpgroup while a stage is in shared
memory: once for each pixel, and not for each tap.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stoker.ir import sizes
from stoker.ir.dtypes import BOOL, HALVES
from stoker.ir.sizes import Size, Symbol
from stoker.loops import scalars
from stoker.loops.contraction import Contraction, axes_over, extents_of
from stoker.loops.kernels import Candidate, Guard, Launch
from stoker.loops.nests import Store, count_of, parts_of
from stoker.loops.regions import Operand
from stoker.loops.scalars import Apply, Load, Scalar
from stoker.targets.cuda import blocks
from stoker.targets.cuda.gemm import halo_tiles, pdl, tma
from stoker.targets.cuda.gemm.arithmetic import Arithmetic
from stoker.targets.cuda.gemm.cost_model import work_of
from stoker.targets.cuda.gemm.halo_tiles import CORE_ROWS, WGMMA_ROWS, HaloTile, Stencil
from stoker.targets.cuda.gemm.operands import Gemm
from stoker.targets.cuda.gemm.scheduler import Results, along
from stoker.targets.cuda.gemm.staging import after_staging
from stoker.targets.cuda.gemm.tiles import Part
from stoker.targets.cuda.gemm.warp_specialized import HOPPER
from stoker.targets.cuda.guards import fast_guard
from stoker.targets.cuda.operations import approximable_parts, type_name
from stoker.targets.cuda.scope import Scope
from stoker.targets.cuda.setting import VECTOR_BYTES, Setting
from stoker.targets.cuda.source import Term
from stoker.targets.cuda.writer import PARAMETERS

_MOST_OFFERED = 3
_WORTH_OFFERING = 1 << 21
_WARPS = 4
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS, _PROLOGUE_REGISTERS = 232, 40, 88
_CONSUMER_REGISTERS_BESIDE_PROLOGUE = 192


class _Prologue(NamedTuple):
    """A's element is `value`, which depends on the pixel only through the load `source`."""

    value: Scalar
    source: Load
    image: Symbol
    channel: Symbol


class _Operands(NamedTuple):
    """The input, the weights as `[taps, outputs, channels]`, and the zeros before each of the input's axes."""

    a: tma.TmaTensor
    b: tma.TmaTensor
    before: Sequence[Size]
    prologue: _Prologue | None


def _input(x: Operand, arithmetic: Arithmetic) -> tuple[tma.TmaTensor | None, _Prologue | None]:
    (image, channel, *pixel), index = axes_over(x.shape)
    value = x.element(index)
    varying = [part for part in scalars.walk([value]) if not scalars.symbols_behind(part.sizes).isdisjoint(pixel)]
    if len(varying) != 1 or not isinstance(source := varying[0], Load) or source.dtype != value.dtype:
        return None, None
    tensor = tma.tensor_of(source, [[axis] for axis in (image, *pixel, channel)])
    if value is source:
        return tensor, None
    is_rounded = arithmetic.left in HALVES and isinstance(value, Apply) and value.op == "cast"
    return tensor if is_rounded else None, _Prologue(value, source, image, channel)


def halo_candidates(contraction: Contraction, gemm: Gemm, setting: Setting) -> Iterator[Candidate]:
    conv, window, x = contraction.conv, sizes.static(contraction.window), contraction.a.operand
    if conv and window and _takes(gemm, window, setting) and set(conv.strides) == {1} and not x.is_constant:
        stencil = Stencil(work_of(gemm, setting), window, conv.dilations)
        yield from _candidates(gemm, stencil, *_input(x, gemm.arithmetic), conv.before, setting)


def staged_halo_candidates(gemm: Gemm, setting: Setting) -> Iterator[Candidate]:
    """For a GEMM whose staging leaves its input as `cells`."""
    if gemm.cells and (window := sizes.static(gemm.cells.taps)) and _takes(gemm, window, setting):
        conv, a = gemm.cells.conv, tma.windowed_tensor(gemm.cells)
        stencil = Stencil(work_of(gemm, setting), window, conv.dilations)
        yield from after_staging(gemm, setting, _candidates(gemm, stencil, a, None, conv.before, setting))


def _takes(gemm: Gemm, window: Sequence[int], setting: Setting) -> bool:
    gpu, arithmetic = setting.gpu, gemm.arithmetic
    has_wgmma = gpu.sm == 90 and gpu.has_tma and arithmetic.on_tensor_cores and not arithmetic.splits
    return has_wgmma and math.prod(window) > 1 and gemm.gates == 1 and gemm.b.is_packed


def _candidates(
    gemm: Gemm,
    stencil: Stencil,
    a: tma.TmaTensor | None,
    prologue: _Prologue | None,
    before: Sequence[Size],
    setting: Setting,
) -> Iterator[Candidate]:
    work = stencil.work
    b = tma.tensor_of(gemm.b.element, [[*gemm.batch, gemm.gate, gemm.n], [gemm.b.k]])
    is_large = work.batch * work.m * work.n * work.k >= _WORTH_OFFERING
    if not (a and b and is_large) or stencil.channels * work.itemsize % VECTOR_BYTES:
        return
    shape, strides = (stencil.taps, b.shape[0], stencil.channels), (stencil.channels, *b.strides)
    operands = _Operands(a, tma.TmaTensor(b.buffer, b.offset, shape, strides), (0, *before), prologue)
    guard = fast_guard(gemm.stores, [count_of((*gemm.batch, *gemm.m, gemm.n))], gemm.operands)
    for cost, tile in halo_tiles.ranked_tiles(stencil, setting.gpu)[:_MOST_OFFERED]:
        launches = functools.partial(_launches, gemm, operands, tile, setting, guard)
        yield Candidate(f"{gemm.kind} halo {tile}", launches, cost, guard)


def _launches(gemm: Gemm, operands: _Operands, tile: HaloTile, setting: Setting, guard: Guard) -> list[Launch]:
    return [_Kernel(gemm, operands, tile, setting, guard).launch()]


class _Coordinates(NamedTuple):
    """Of a tile: its first pixel, its group, and its first column within that."""

    scope: Scope
    corner: list[str]
    group: str
    column: str


class _Kernel:
    def __init__(self, gemm: Gemm, operands: _Operands, tile: HaloTile, setting: Setting, guard: Guard) -> None:
        self._gemm, self._tile, self._setting, self._operands = gemm, tile, setting, operands
        self._writer = setting.writer("halo", guard)
        self._writer.use(HOPPER, "*")
        boxes = map(sizes.ceil_div, extents_of(gemm.m), tile.box)
        self._counts = [*boxes, count_of(gemm.batch), sizes.ceil_div(gemm.n_extent, tile.n)]
        self._most_blocks = tile.most_blocks(setting.gpu)
        self._blocks = sizes.minimum(sizes.product(self._counts), self._most_blocks)
        self._row_bytes = tile.k * gemm.arithmetic.itemsize
        self._steps_per_chunk, self._b_stages = tile.steps // tile.chunks, tile.b_stages or tile.steps
        self._layout = f"accumulator_layout({tile.n}, {_WARPS}, {gemm.arithmetic.itemsize})"
        parameters, rounds = self._writer.parameters, gemm.arithmetic.is_tf32
        self._left = operands.a.descriptor(parameters, tile.halo_box, tile.k, WGMMA_ROWS, rounds=rounds)
        self._right = operands.b.descriptor(parameters, (tile.taps, tile.n), tile.k, tile.n, rounds=rounds)
        stored, *others = gemm.stores
        self._result = None if others or stored.value.dtype == BOOL else self._over_results(stored)
        alike = (x for x in parts_of(gemm.stores) if isinstance(x, Load) and x.dtype == stored.value.dtype)
        residuals = ((load, source) for load in alike if (source := self._over_results(load)))
        self._residual = next(residuals, None) if self._result else None

    def _over_results(self, access: Load | Store) -> str | None:
        """A descriptor of the patches of what the epilogue loads or stores, if TMA can move those."""
        gemm, tile = self._gemm, self._tile
        tensor = tma.tensor_of(access, [*([axis] for axis in gemm.m), [*gemm.batch, gemm.n]])
        is_wide = tile.n * access.buffer.dtype.itemsize > VECTOR_BYTES
        return tensor.descriptor(self._writer.parameters, tile.stencil.patch, tile.n) if tensor and is_wide else None

    def launch(self) -> Launch:
        tile, writer = self._tile, self._writer
        line = writer.body.block.line
        pdl.prefetch_weights(writer, self._gemm, self._blocks, self._setting)
        line(f"left = stages_for({self._left}, {tile.a_stages * tile.a_blocks})")
        line(f"right = stages_for({self._right}, {self._b_stages * tile.taps})")
        for name, memory, stages in (("inputs", "left", tile.a_stages), ("weights", "right", self._b_stages)):
            line(f"{name} = ({memory}, barriers({stages}), barriers({stages}, {tile.sharers}))")
        outputs = f"stages_for({self._result}, {len(tile.patches) * tile.ping_pong})" if self._result else "left"
        prologue = self._operands.prologue
        line(f"arrived = barriers({tile.a_stages})" if prologue else "arrived = inputs[1]")
        line(f"consumers = ({outputs}, barriers({tile.consumers}), barriers({tile.consumers}))")
        line("fence_barriers()")
        most = _CONSUMER_REGISTERS_BESIDE_PROLOGUE if prologue else _CONSUMER_REGISTERS
        jobs = {f"consumer{consumer}": (_WARPS, most) for consumer in range(tile.consumers)}
        for consumer, name in enumerate(jobs):
            self._write_consumer(self._function(name), consumer)
        if prologue:
            jobs["prologue"] = _WARPS, _PROLOGUE_REGISTERS
            self._write_prologue(self._function("prologue"), prologue)
        jobs["producer"] = 1, _PRODUCER_REGISTERS
        self._write_producer(self._function("producer"))
        calls = ", ".join(f"({name}, (inputs, arrived, weights, consumers, {PARAMETERS}))" for name in jobs)
        # The first job runs on the kernel's own warps.
        warps, registers = (list(each[1:]) for each in zip(*jobs.values(), strict=True))
        line(f"specialize([{calls}], {warps}, {registers})")
        line("keep_barriers(inputs[1:] + weights[1:] + consumers[1:])")
        return writer.launch((self._blocks,), warps=_WARPS, unsigned=self._gemm.arithmetic.unsigned, gluon=True)

    def _function(self, name: str) -> Scope:
        scope = self._writer.function(name, ["inputs", "arrived", "weights", "consumers"])
        scope.block.line("left, left_full, left_empty = inputs")
        scope.block.line("right, right_full, right_empty = weights")
        scope.block.line("outputs, turns, loaded = consumers")
        return scope

    def _coordinates(self, scope: Scope, number: str) -> _Coordinates:
        *boxes, group, column = blocks.program_index(scope, self._counts, number)
        corner = [scope.block.value(f"{at} * {step}") for at, step in zip(boxes, self._tile.box, strict=True)]
        scope = blocks.flattened(scope, self._gemm.batch, group, 1)[0]
        return _Coordinates(scope, corner, group, scope.block.value(f"{column} * {self._tile.n}"))

    def _each_tile(self, scope: Scope, first: int, step: int) -> _Coordinates:
        most = self._most_blocks
        count = f"({scope.size(sizes.product(self._counts) + most - 1)} - tl.program_id(0)) // {most}"
        loop = scope.nested(f"for turn in range({first}, {count}, {step}):")
        return self._coordinates(loop, f"(tl.program_id(0) + turn * {most})")

    def _channel(self, at: _Coordinates) -> str:
        """The tile's first column among those of all groups."""
        return f"{at.group} * {at.scope.size(self._gemm.n_extent)} + {at.column}"

    def _first_input(self, at: _Coordinates) -> list[str]:
        pairs = zip(at.corner, self._operands.before, strict=True)
        return [at.scope.block.value(f"{first} - {at.scope.size(zeros)}") for first, zeros in pairs]

    # The producer

    def _copy_weights(self, at: _Coordinates, loop: Scope, slot: str, condition: str = "True") -> None:
        tile, count = self._tile, self._steps_per_chunk
        corner = f"[step % {count} * {tile.taps}, {self._channel(at)}, step // {count} * {tile.k}]"
        loop.block.line(f"expect(right_full.index({slot}), {tile.taps * tile.n * self._row_bytes}, {condition})")
        target = f"right_full.index({slot}), right.index({slot} * {tile.taps})"
        loop.block.line(f"tma_load({self._right}, {corner}, {target}, {condition})")

    def _write_producer(self, scope: Scope) -> None:
        tile, ahead = self._tile, min(self._b_stages, self._tile.steps)
        start = self._coordinates(scope, "tl.program_id(0)")
        self._copy_weights(start, scope.nested(f"for step in range({ahead}):"), "step")
        self._writer.wait(scope)

        at = self._each_tile(scope, 0, 1)
        pixel = ", ".join(self._first_input(at))
        loop = at.scope.nested(f"for chunk in range({tile.chunks}):")
        position = loop.block.value(f"turn * {tile.chunks} + chunk")
        slot = loop.block.value(f"{position} % {tile.a_stages}")
        loop.block.line(f"wait(left_empty.index({slot}), {position} // {tile.a_stages} + 1)")
        loop.block.line(f"expect(arrived.index({slot}), {math.prod(tile.halo_box) * self._row_bytes})")
        corner = f"[{pixel}, {at.group} * {tile.stencil.channels} + chunk * {tile.k}]"
        target = f"arrived.index({slot}), left.index({slot} * {tile.a_blocks})"
        loop.block.line(f"tma_load({self._left}, {corner}, {target})")
        if tile.b_stages:
            count = self._steps_per_chunk
            loop = loop.nested(f"for step in range(chunk * {count}, chunk * {count} + {count}):")
            position = loop.block.value(f"turn * {tile.steps} + step")
            slot = loop.block.value(f"{position} % {tile.b_stages}")
            loop.block.line(f"wait(right_empty.index({slot}), {position} // {tile.b_stages} + 1)")
            self._copy_weights(at, loop, slot, f"{position} >= {ahead}")

    def _write_prologue(self, scope: Scope, prologue: _Prologue) -> None:
        tile, layout = self._tile, f"vector_layout({self._tile.k}, {_WARPS})"
        self._writer.wait(scope)
        at = self._each_tile(scope, 0, 1)
        firsts, at.scope.approximable = self._first_input(at), approximable_parts((), [prologue.value])
        loop = at.scope.nested(f"for chunk in range({tile.chunks}):")
        first = f"{at.group} * {tile.stencil.channels} + chunk * {tile.k}"
        loop = along(loop, prologue.channel, f"{first} + lanes({tile.k}, 1, {layout})", tile.k)
        if tile.box[0] == 1:
            loop = along(loop, prologue.image, firsts[0], 1)
            for part in scalars.walk([prologue.value]):
                if prologue.source not in scalars.walk([part]):
                    loop.give(part, loop.scalar(part))
        position = loop.block.value(f"turn * {tile.chunks} + chunk")
        slot = loop.block.value(f"{position} % {tile.a_stages}")
        loop.block.line(f"wait(arrived.index({slot}), {position} // {tile.a_stages})")
        inner = loop.nested(f"for block in range({tile.a_blocks}):")
        rows = inner.block.value(f"block * {WGMMA_ROWS} + lanes({WGMMA_ROWS}, 0, {layout})")
        steps = zip(firsts, sizes.strides_of(tile.halo_box), tile.halo_box, strict=True)
        pixel = [inner.block.value(f"{first} + {rows} // {step} % {extent}") for first, step, extent in steps]
        if tile.box[0] > 1:
            inner = along(inner, prologue.image, pixel[0], None)
        limits = zip(pixel[1:], self._operands.a.shape[1:], strict=False)
        inside = Term(" & ".join(f"({place} >= 0) & ({place} < {inner.size(extent)})" for place, extent in limits))
        memory = inner.block.value(f"left.index({slot} * {tile.a_blocks} + block)")
        inner.give(prologue.source, Term(inner.block.variable(f"{memory}.load({layout})")))
        (wide,), kept = prologue.value.operands, inner.mask([prologue.channel], inside)
        inner.block.line(f"{memory}.store(tl.where({kept}, {inner.scalar(wide)}, 0).to({memory}.dtype))")
        loop.block.line("publish_shared()")
        loop.block.line(f"release(left_full.index({slot}))")

    # The consumers

    def _write_consumer(self, outer: Scope, consumer: int) -> None:
        tile, count = self._tile, len(self._tile.patches) // self._tile.sharers
        patches = tile.patches[consumer % tile.sharers * count :][:count]
        memories = [f"outputs.index({consumer * count + number})" for number in range(count)]
        self._writer.wait(outer)
        at = self._each_tile(outer, consumer % tile.ping_pong, tile.ping_pong)
        at.scope.approximable = approximable_parts(self._gemm.stores)
        line, own = at.scope.block.line, f"turn // {tile.ping_pong}"
        corners = [self._result_corner(at, patch) for patch in patches]
        if self._residual:
            load, source = self._residual
            line("await_tma_stores()")
            line(f"expect(loaded.index({consumer}), {count * WGMMA_ROWS * tile.n * load.dtype.itemsize})")
            for corner, memory in zip(corners, memories, strict=True):
                line(f"tma_load({source}, {corner}, loaded.index({consumer}), {memory})")
        if tile.ping_pong > 1:
            line(f"wait(turns.index({consumer}), {own} + {1 - consumer})")
        totals = self._sums(at.scope, patches, consumer)
        if self._result:
            line(f"wait(loaded.index({consumer}), {own})" if self._residual else "await_tma_stores()")
        for patch, total, memory in zip(patches, totals, memories, strict=True):
            self._finish(self._results(at, patch), total, memory)
        if self._result:
            line("publish_shared()")
            for corner, memory in zip(corners, memories, strict=True):
                line(f"tma_store_shared({self._result}, {corner}, {memory})")
            outer.block.line("await_tma_stores()")

    def _row_of(self, pixel: Sequence[Size]) -> Size:
        """Where a pixel lies in a stage of the input."""
        return sizes.dot(pixel, sizes.strides_of(self._tile.halo_box))

    def _sums(self, scope: Scope, patches: Sequence[Sequence[int]], consumer: int) -> list[str]:
        tile, arithmetic, count = self._tile, self._gemm.arithmetic, self._steps_per_chunk
        zeros = f"zero_accumulator({WGMMA_ROWS}, {tile.n}, {type_name(arithmetic.accumulator)}, {self._layout})"
        totals = [scope.block.variable(zeros) for _ in patches]
        listed = "".join(f"{total}, " for total in totals)
        loop = scope.nested(f"for step in range({tile.steps}):")
        line = loop.block.line
        chunk, position = (loop.block.value(f"turn * {tile.chunks} + step // {count}"), f"(turn * {tile.steps} + step)")
        line(f"wait(left_full.index({chunk} % {tile.a_stages}), {chunk} // {tile.a_stages})")
        slot = loop.block.value(f"{position} % {tile.b_stages}") if tile.b_stages else "step"
        line(f"wait(right_full.index({slot}), {f'{position} // {tile.b_stages}' if tile.b_stages else 0})")
        left = loop.block.value(f"left.index({chunk} % {tile.a_stages} * {tile.a_blocks})")

        step, stencil = sizes.new_axis(count), tile.stencil
        first = sizes.unravel(step.size * tile.taps, stencil.window)
        shift = self._row_of([0, *(at * gap for at, gap in zip(first, stencil.dilations, strict=True))])
        start = along(loop, step, f"step % {count}", 1).size(shift)
        pitch = tile.halo_box[-1] if len(stencil.window) > 1 else CORE_ROWS
        running = list(totals)
        for tap in range(tile.taps):
            right = loop.block.value(f"right.index({slot} * {tile.taps} + {tap})")
            for number, patch in enumerate(patches):
                row = self._row_of(patch) + tap * stencil.dilations[-1]
                line(f"move_a({start} + {row}, {pitch}, {self._row_bytes})")
                operands = f"{left}, {right}, {arithmetic.seen_as}, {'True' if tap else 'step > 0'}"
                running[number] = loop.block.variable(f"wgmma({running[number]}, {operands})")
        # The stages before are free once no more than this step's products are under way.
        line(f"{listed}= await_wgmma(({', '.join(running)},), {len(totals) * tile.taps})")
        if tile.b_stages:
            line(f"release(right_empty.index(({position} + {tile.b_stages - 1}) % {tile.b_stages}), step > 0)")
        if tile.chunks > 1:
            previous = f"left_empty.index(({chunk} + {tile.a_stages - 1}) % {tile.a_stages})"
            line(f"release({previous}, (step > 0) & (step % {count} == 0))")

        line = scope.block.line
        if tile.ping_pong > 1:
            line(f"release(turns.index({1 - consumer}))")
        finished = [f"sum{number}" for number in range(len(totals))]
        line(f"{', '.join(finished)}, = await_wgmma(({listed}), 0)")
        line(f"release(left_empty.index((turn * {tile.chunks} + {tile.chunks - 1}) % {tile.a_stages}))")
        if tile.b_stages:
            line(f"release(right_empty.index((turn * {tile.steps} + {tile.steps - 1}) % {tile.b_stages}))")
        return finished

    def _result_corner(self, at: _Coordinates, patch: Sequence[int]) -> str:
        pixel = (f"{first} + {offset}" for first, offset in zip(at.corner, patch, strict=True))
        return f"[{', '.join(pixel)}, {self._channel(at)}]"

    def _results(self, at: _Coordinates, patch: Sequence[int]) -> Results:
        gemm, tile, scope = self._gemm, self._tile, at.scope
        rows, columns = (
            scope.block.value(f"lanes({n}, {d}, {self._layout})") for d, n in enumerate((WGMMA_ROWS, tile.n))
        )
        shape = tile.stencil.patch
        for axis, first, offset, extent, inner, step in zip(
            gemm.m, at.corner, patch, shape, sizes.strides_of(shape), tile.box, strict=True
        ):
            scope = along(scope, axis, f"{first} + {offset} + {rows} // {inner} % {extent}", step)
        scope = along(scope.where({gemm.gate: 0}), gemm.n, f"{at.column} + {columns}", tile.n)
        return Results(Part(0, tile.n), scope, frozenset({*gemm.m, gemm.n}), (), gemm.exact)

    def _finish(self, results: Results, total: str, memory: str) -> None:
        scope = results.given({results.part: total})
        if not self._result:
            scope.store_all(self._gemm.stores)
            return
        if self._residual:
            scope.give(self._residual[0], Term(scope.block.variable(f"{memory}.load({self._layout})"), results.axes))
        scope.block.line(f"{memory}.store(tl.broadcast({scope.scalar(self._gemm.stores[0].value)}, {total})[0])")
