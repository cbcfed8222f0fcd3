"""Convolutions whose outputs take turns: a transposed one, or one after an upsampling. Each phase is a plain one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker.ir import functions, shaping, sizes
from stoker.ir.graph import Value
from stoker.ir.sizes import Size


@dataclass(frozen=True)
class Phases:
    """One axis. Output `i * stride + phase` reads `taps` inputs, `gap` apart, from `i + first` on.

    `windows` has `(first, taps)` for each phase, and so its length is the stride.
    """

    windows: Sequence[tuple[Size, Size]]
    gap: int
    extent: Size

    @property
    def length(self) -> Size:
        return sizes.ceil_div(self.extent, len(self.windows))

    @property
    def runs(self) -> list[range]:
        """Of neighbouring phases with one window."""
        counts = [len(list(run)) for _, run in itertools.groupby(self.windows)]
        return [range(end - count, end) for count, end in zip(counts, itertools.accumulate(counts), strict=True)]


Filters = Callable[[Sequence[range]], Value]
"""The weights for a run of phases on each axis. Their outputs are in the order `[group, *phases, output]`."""


def convolve_in_phases(x: Value, axes: Sequence[Phases], filters: Filters, groups: int, outputs: Size) -> Value:
    """`outputs` counts the channels of one group.

    Only phases with equal windows are one convolution. To fill up a shorter window with zeros would spread an infinity
    or a NaN to outputs that never read it.
    """

    def joined(runs: Sequence[range]) -> Value:
        if len(runs) == len(axes):
            return _convolve(x, axes, runs, filters, groups, outputs)
        return shaping.concat([joined([*runs, run]) for run in axes[len(runs)].runs], 3 + 2 * len(runs))

    y = shaping.reshape(joined([]), (x.shape[0], groups * outputs, *(a.length * len(a.windows) for a in axes)))
    return shaping.view(y, (*y.shape[:2], *(axis.extent for axis in axes)), lambda *at: at)


def _convolve(
    x: Value, axes: Sequence[Phases], runs: Sequence[range], filters: Filters, groups: int, outputs: Size
) -> Value:
    """Gives `[image, channel, position, phase, position, phase, ...]`."""
    rank, windows = len(axes), [axis.windows[run[0]] for axis, run in zip(axes, runs, strict=True)]
    pairs = [n for axis, run in zip(axes, runs, strict=True) for n in (axis.length, len(run))]
    shape = (x.shape[0], groups * outputs, *pairs)
    if any(taps == 0 for _, taps in windows):
        return shaping.full(shape, 0, x.dtype)
    before, after = [], []
    for number, (axis, (first, taps)) in enumerate(zip(axes, windows, strict=True), 2):
        reach = axis.length + (taps - 1) * axis.gap
        start = sizes.clamp(first, 0, x.shape[number])
        count = sizes.clamp(first + reach, start, x.shape[number]) - start
        x = shaping.narrow(x, number, start, count)
        before.append(sizes.maximum(-first, 0) if sizes.at_most(-first, reach) else sizes.clamp(-first, 0, reach))
        after.append(reach - before[-1] - count)
    gaps = [axis.gap for axis in axes]
    y = functions.conv(x, filters(runs), strides=[1] * rank, dilations=gaps, before=before, after=after, groups=groups)
    y = shaping.with_shape(y, (x.shape[0], groups * math.prod(pairs[1::2]) * outputs, *pairs[::2]))
    y = shaping.reshape(y, (x.shape[0], groups, *pairs[1::2], outputs, *pairs[::2]))
    order = (at for number in range(rank) for at in (3 + rank + number, 2 + number))
    return shaping.reshape(shaping.transpose(y, (0, 1, 2 + rank, *order)), shape)
