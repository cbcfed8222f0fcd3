"""Computing single results as plain sums, where a faster algorithm cannot vouch for its own.

Winograd's algorithms add operands that a plain sum only ever multiplies, and a Toeplitz matrix multiplies inputs by
zeros. So an infinity, a NaN or an outlier can reach a result that does not depend on it. Each such tactic tests its
results, and replaces the doubtful ones. The test depends on the data alone, and so not on the number of threads.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from stoker.ir import functions, shaping, sizes
from stoker.ir.dtypes import FLOAT32
from stoker.ir.graph import Value as Tensor
from stoker.ir.primitives import Conv
from stoker.ir.sizes import Size
from stoker.loops import scalars
from stoker.loops.buffers import whole
from stoker.loops.regions import Region
from stoker.native import F32, Function, Value
from stoker.targets.cpu.epilogue import first_lanes
from stoker.targets.cpu.scope import Scope

_BUSY_VECTORS = 4


@contextlib.contextmanager
def when_any(f: Function, doubts: Value) -> Iterator[None]:
    """A branch that is seldom taken, and so is kept out of the usual path's registers."""
    with f.when(f.reduce("or", doubts), is_rare=True):
        yield


def convolution_at(scope: Scope, region: Region, index: Sequence[Size]) -> Value:
    """One element of a convolution of floats with constant weights, in one group."""
    f, conv, (x, w), (image, output, *place) = scope.f, region.anchor, region.operands, index
    channels = w.shape[1]
    assert isinstance(conv, Conv) and isinstance(channels, int)

    def channels_last(filters: Tensor) -> Tensor:
        return shaping.move_axis(functions.cast(filters, w.dtype), 1, -1)

    filters, channel = whole(w.packed(channels_last)), sizes.new_axis(channels)
    taps = [sizes.new_axis(extent) for extent in w.shape[2:]]
    steps = zip(place, conv.strides, taps, conv.dilations, conv.before, strict=True)
    pixel = [at * stride + tap.size * gap - before for at, stride, tap, gap, before in steps]
    inside = sizes.product(map(sizes.in_range, pixel, x.shape[2:]))
    operands = (
        scalars.convert(
            scalars.load(x.placement.buffer, x.placement.at((image, channel.size, *pixel)), inside), x.dtype
        ),
        scalars.load(filters.buffer, filters.at((output, *(tap.size for tap in taps), channel.size))),
    )
    lanes = min(_BUSY_VECTORS * scope.writer.machine.lanes, 1 << channels.bit_length() - 1)
    total = f.variable(0, F32.vector(lanes))
    with contextlib.ExitStack() as loops:
        window = scope.at(
            {tap: loops.enter_context(f.loop(0, scope.at({}).size(scalars.extent_of(tap)))) for tap in taps}
        )
        with f.loop(0, channels, lanes) as first:
            mask = first_lanes(f, channels - first, lanes) if channels % lanes else None
            terms = window.at({channel: first}, along=channel, lanes=lanes, mask=mask)
            left, right = (terms.value(scalars.convert(each, FLOAT32)) for each in operands)
            added = f.fma(left, right, total.value)
            total.value = added if mask is None else f.select(mask, added, total.value)
    return f.reduce("add", total.value)
