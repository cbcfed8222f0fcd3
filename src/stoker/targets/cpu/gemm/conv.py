"""Direct convolution, as a product whose rows are the output's pixels and whose terms are a window of the input."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stoker.ir import sizes
from stoker.ir.primitives import Conv
from stoker.ir.sizes import Shape, Size, Symbol
from stoker.loops.buffers import Placement
from stoker.loops.kernels import Candidate
from stoker.loops.regions import Operand, Region
from stoker.targets.cpu.epilogue import Stores
from stoker.targets.cpu.gemm.arithmetic import Arithmetic
from stoker.targets.cpu.gemm.macrokernel import RESIDENT_BYTES
from stoker.targets.cpu.gemm.packing import Panels, Terms
from stoker.targets.cpu.gemm.search import gemm_candidates
from stoker.targets.cpu.setting import Setting
from stoker.targets.cpu.staging import Stage

_SHORTEST_LINE = 24


@dataclass(frozen=True)
class Convolution:
    """What a region says of its convolution. A tactic may also make up one that serves its own ends."""

    conv: Conv
    x: Operand
    w: Operand
    shape: Shape
    epilogue: Callable[[Sequence[Size]], Stores]

    @staticmethod
    def of(region: Region) -> Convolution:
        x, w = region.operands
        assert isinstance(region.anchor, Conv)
        return Convolution(region.anchor, x, w, region.shape, region.epilogue)


def filters(conv: Conv, w: Operand) -> Panels:
    outputs = w.shape[0] // conv.groups
    return Panels(
        w, (conv.groups,), w.shape[2:], w.shape[1], outputs, lambda g, at, c, o: (g[0] * outputs + o, c, *at), 1
    )


def direct_candidates(problem: Convolution, setting: Setting) -> Iterator[Candidate]:
    conv, x, w = problem.conv, problem.x, problem.w
    pixels = (problem.shape[0], *problem.shape[2:])
    is_pointwise = all(n == 1 for n in (*w.shape[2:], *conv.strides)) and problem.shape[2:] == x.shape[2:]

    def describe(stage: Stage, kind: Arithmetic, is_flat: bool) -> Terms:
        # Within a line of pixels, finding a window takes no divisions. Lines must be long to make up for their tails.
        is_small = setting.hint(sizes.product(w.shape)) * kind.right.itemsize <= RESIDENT_BYTES
        by_lines = not (is_flat or is_pointwise) and is_small and setting.hint(pixels[-1]) >= _SHORTEST_LINE
        return window_terms(
            problem, stage, kind, [sizes.new_axis(extent) for extent in pixels[:-1]] if by_lines else ()
        )

    yield from gemm_candidates("conv", x, filters(conv, w), sizes.product(pixels), describe, setting)


def window_terms(problem: Convolution, stage: Stage, kind: Arithmetic, outer: Sequence[Symbol]) -> Terms:
    """The rows are the output's pixels at one position of the `outer` axes, of which the first counts images."""
    conv, x, w = problem.conv, problem.x, problem.w
    inner = (problem.shape[0], *problem.shape[2:])[len(outer) :]
    group, source = sizes.new_axis(conv.groups, "group"), _bordered(stage, conv, x, kind)
    words, taps = _runs(source, conv, [stage.setting.hint(extent) for extent in w.shape[2:]], kind)

    def pixel(row: Size) -> Shape:
        return (*(axis.size for axis in outer), *sizes.unravel(row, inner))

    def start(row: Size) -> Size:
        image, *place = pixel(row)
        return source.at((image, group.size, *(at * stride for at, stride in zip(place, conv.strides, strict=True)), 0))

    def stores(row: Size, column: Size) -> Stores:
        image, *place = pixel(row)
        return problem.epilogue((image, group.size * (w.shape[0] // conv.groups) + column, *place))

    return Terms([*outer, group], sizes.product(inner), words, source.buffer, start, stores, taps)


def _bordered(stage: Stage, conv: Conv, x: Operand, kind: Arithmetic) -> Placement:
    """The input as `[images, groups, *space, channels]`, with its padding in memory and whole words of channels.

    A copy costs a few percent of a convolution at most, and spares the micro-kernel any test of bounds.
    """
    images, _, *space = x.shape
    channels = x.shape[1] // conv.groups
    whole_words = sizes.round_up(channels, kind.group)
    placement, is_padded = x.placement, any(pad != 0 for pad in conv.before + conv.after)
    if x.dtype == placement.buffer.dtype == kind.left and whole_words == channels and not is_padded:
        image_stride, channel_stride, *strides = placement.strides
        if channel_stride == 1 or channels == 1:
            shape = (images, conv.groups, *space, channels)
            return Placement(
                placement.buffer, shape, (image_stride, channel_stride * channels, *strides, 1), placement.offset
            )

    def source(image: Size, group: Size, *rest: Size) -> tuple[Shape, Size]:
        *place, channel = rest
        original = [position - before for position, before in zip(place, conv.before, strict=True)]
        inside = sizes.product(map(sizes.in_range, original, space)) * sizes.less(channel, channels)
        return (image, group * channels + channel, *original), inside

    padded = (sizes.maximum(sizes.total(parts), 0) for parts in zip(space, conv.before, conv.after, strict=True))
    return stage.arrange(x, (images, conv.groups, *padded, whole_words), source, kind.left, kind.left_shift)


def _runs(
    source: Placement, conv: Conv, window: Sequence[int], kind: Arithmetic
) -> tuple[Size, tuple[tuple[int, Size], ...]]:
    """The words in each run of a window's memory, and the taps at which runs start."""
    steps = zip(window, source.strides[2:-1], conv.dilations, strict=True)
    taps = [(count, stride * dilation) for count, stride, dilation in steps if count != 1]
    run = source.shape[-1]
    while taps and taps[-1][1] == run:
        run *= taps.pop()[0]
    return run // kind.group, tuple(taps)
