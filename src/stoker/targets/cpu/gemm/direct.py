"""A contraction as it stands: the microkernel reads A's rows from memory, as runs of words at each of the taps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stoker.ir import sizes
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops.buffers import Buffer
from stoker.loops.contraction import Contraction, extents_of
from stoker.loops.kernels import Candidate
from stoker.loops.nests import count_of
from stoker.loops.scalars import extent_of
from stoker.targets.cpu.gemm.arithmetic import Arithmetic
from stoker.targets.cpu.gemm.macrokernel import RESIDENT_BYTES
from stoker.targets.cpu.gemm.packing import Panels, Terms
from stoker.targets.cpu.gemm.search import gemm_candidates
from stoker.targets.cpu.setting import Setting
from stoker.targets.cpu.staging import Stage

_SHORTEST_LINE = 24


def direct_candidates(contraction: Contraction, setting: Setting) -> Iterator[Candidate]:
    m, b = contraction.m, contraction.b.operand

    def describe(stage: Stage, kind: Arithmetic, is_flat: bool) -> Terms:
        # Within a line of pixels, finding a window takes no divisions. Lines must be long to make up for their tails.
        is_small = setting.hint(sizes.product(b.shape)) * kind.right.itemsize <= RESIDENT_BYTES
        is_long = setting.hint(extent_of(m[-1])) >= _SHORTEST_LINE
        by_lines = not (is_flat or contraction.is_pointwise) and is_small and is_long
        return rows_of(contraction, stage, kind, m[:-1] if by_lines else ())

    name = "conv" if contraction.conv else "gemm"
    return gemm_candidates(name, contraction.a.operand, Panels.of(contraction), count_of(m), describe, setting)


def rows_of(contraction: Contraction, stage: Stage, kind: Arithmetic, outer: Sequence[Symbol]) -> Terms:
    """The rows at one position of the `outer` axes, which stand for the first of M's."""
    inner, gates = extents_of(contraction.m[len(outer) :]), extent_of(contraction.gate)
    buffer, offset = _in_memory(contraction, stage, kind)

    def pixel(row: Size) -> Shape:
        return (*(axis.size for axis in outer), *sizes.unravel(row, inner))

    def start(row: Size) -> Size:
        values = dict(zip(contraction.m, pixel(row), strict=True)) | dict.fromkeys(contraction.k, 0)
        return sizes.recombine(sizes.substitute(offset, values))

    # Taps that lie next to each other make one run.
    line = sizes.as_affine(offset, contraction.taps)
    assert line
    counts = map(stage.setting.hint, contraction.window)
    taps = [(count, stride) for count, stride in zip(counts, line[1], strict=True) if count != 1]
    run = sizes.round_up(extent_of(contraction.channel), kind.group)
    while taps and taps[-1][1] == run:
        run *= taps.pop()[0]
    return Terms(
        [*outer, *contraction.batch],
        sizes.product(inner),
        run // kind.group,
        buffer,
        start,
        lambda row, column: contraction.stores((*contraction.m, contraction.n), (*pixel(row), column // gates)),
        tuple(taps),
    )


def _in_memory(contraction: Contraction, stage: Stage, kind: Arithmetic) -> tuple[Buffer, Size]:
    """Where A's element lies, with its padding in memory and whole words of channels side by side.

    A copy costs a few percent of a convolution at most, and spares the microkernel any test of bounds. It is also
    where a prologue is computed.
    """
    a, channels = contraction.a, extent_of(contraction.channel)
    x, axis, whole_words = a.operand, a.axis, sizes.round_up(channels, kind.group)
    if x.is_stored and x.dtype == kind.left and whole_words == channels and not a.is_padded:
        placement = x.placement
        if placement.buffer.dtype == x.dtype and (placement.strides[axis] == 1 or channels == 1):
            return placement.buffer, placement.at(a.index)

    # The channel's axis counts groups, and a new last one the channels within a group.
    def source(*index: Size) -> tuple[Shape, Size]:
        *outer, channel = index
        original = [at - before for at, (before, _) in zip(outer, a.borders, strict=True)]
        original[axis] = original[axis] * channels + channel
        return tuple(original), replace(a, index=tuple(original)).inside * sizes.less(channel, channels)

    shape = [sizes.maximum(extent + sizes.total(border), 0) for extent, border in zip(x.shape, a.borders, strict=True)]
    index = [at + before for at, (before, _) in zip(a.index, a.borders, strict=True)]
    shape[axis], index[axis] = 1, 0
    if contraction.conv:
        shape[axis], index[axis] = contraction.conv.groups, contraction.batch[0].size
    copy = stage.arrange(x, (*shape, whole_words), source, kind.left, kind.left_shift)
    return copy.buffer, copy.at((*index, contraction.channel.size))
