"""Reductions, large windows and strided slices as chains of the small pools that the DLA has."""

from itertools import zip_longest
from math import prod

import numpy as np

from stoker.dla.network import PlanLayer, PlanTensor, window_of
from stoker.dla.rewrites.draft import Draft, rewrite


def _factors(size: int, largest: int) -> tuple[list[int], int]:
    """Windows that divide `size`, and what is left of it."""
    windows = []
    while (window := max(n for n in range(1, largest + 1) if size % n == 0)) > 1:
        windows.append(window)
        size //= window
    return windows, size


def _tiling_pools(draft: Draft, op: str, x: PlanTensor, height: int, width: int) -> tuple[PlanTensor, list[int]]:
    """Pools whose windows do not overlap, and the part of the whole window that they could not cover."""
    (rows, row_rest), (columns, column_rest) = (_factors(n, draft.target.limit("pool.window")) for n in (height, width))
    for window in zip_longest(rows, columns, fillvalue=1):
        x = draft.add(op, x, kernel_shape=list(window), strides=list(window))
    return x, [row_rest, column_rest]


def _overlapping_maxima(
    draft: Draft, x: PlanTensor, kernel: list[int], strides: list[int], pads: list[int]
) -> PlanTensor:
    """A window of a + b - 1 is one of a followed by one of b."""
    largest = draft.target.limit("pool.window")
    # Odd steps share symmetric padding evenly: 9 is two windows of 5, and 13 is three.
    preferred = 5
    while max(kernel) > largest:
        step = [min(size, preferred) for size in kernel]
        kernel = [size - taken + 1 for size, taken in zip(kernel, step, strict=True)]
        now = [
            min(pad, max(taken // 2, pad - left + 1))
            for pad, taken, left in zip(pads, step * 2, kernel * 2, strict=True)
        ]
        pads = [pad - taken for pad, taken in zip(pads, now, strict=True)]
        x = draft.add("MaxPool", x, kernel_shape=step, pads=now)
    return draft.add("MaxPool", x, kernel_shape=kernel, strides=strides, pads=pads)


def _pool_everything(draft: Draft, x: PlanTensor, window: list[int], *, maximum: bool) -> PlanTensor:
    """Reduces each spatial axis whose entry in `window` is its whole size."""
    x, rest = _tiling_pools(draft, "MaxPool" if maximum else "AveragePool", x, *window)
    if rest == [1, 1]:
        return x
    if maximum:
        return _overlapping_maxima(draft, x, rest, [1, 1], [0] * 4)
    if max(rest) <= draft.target.limit("conv.kernel"):
        return draft.add("Conv", x, np.full((x.shape[1], 1, *rest), 1 / prod(rest)), group=x.shape[1])
    # A large prime: one zero of padding makes it even, and a scale takes that zero out of the average.
    pads = [size % 2 if size > 1 else 0 for size in rest]
    step = [min(size, 2) for size in rest]
    x = draft.add("AveragePool", x, kernel_shape=step, strides=step, pads=[0, 0, *pads], count_include_pad=1)
    halves = [(size + 1) // 2 for size in rest]
    return draft.add("Mul", _pool_everything(draft, x, halves, maximum=False), prod(halves) * prod(step) / prod(rest))


@rewrite("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceSum", "ReduceMax")
def reduction_as_pools(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """The mean of means is the mean, and likewise for maxima. Channels are summed by a 1x1 convolution."""
    x, maximum = layer.x, "Max" in layer.op
    if len(layer.operands) > 1 or x.dtype.kind != "f" or not 2 <= x.rank <= 4:
        return None
    axes = layer.reduced_axes()
    if 0 in axes:
        return None
    x = draft.reshape(x, x.shape + (1,) * (4 - x.rank))
    y = _pool_everything(draft, x, [x.shape[axis] if axis in axes else 1 for axis in (2, 3)], maximum=maximum)
    if 1 in axes and maximum:
        y = draft.swap(_pool_everything(draft, draft.swap(y, 2), [x.shape[1], 1], maximum=True), 2)
    elif 1 in axes:
        y = draft.add("Conv", y, np.full((1, x.shape[1], 1, 1), 1 / x.shape[1]))
    return draft.add("Mul", y, x.size / y.size) if layer.op == "ReduceSum" else y


@rewrite("MaxPool", "AveragePool", faults=["pool.window", "pool.padding", "pool.stride"])
def large_pool_as_chain(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    window, x, maximum = window_of(layer), layer.x, layer.op == "MaxPool"
    if max(window.dilations) > 1:
        return None
    if not any(window.pads) and window.kernel == list(x.shape[2:]):
        return _pool_everything(draft, x, window.kernel, maximum=maximum)
    if not any(window.pads) and window.kernel == window.strides:
        y, rest = _tiling_pools(draft, layer.op, x, *window.kernel)
        if rest == [1, 1]:
            return y
    if maximum:
        return _overlapping_maxima(draft, x, window.kernel, window.strides, window.pads)
    return average_as_convolution(layer, draft)


@rewrite("AveragePool", faults=["pool.divisor"])
def average_as_convolution(layer: PlanLayer, draft: Draft) -> PlanTensor:
    """A depthwise convolution sums each window, and a scale divides by the number of elements that count."""
    window, x = window_of(layer), layer.x
    kernel = np.full((x.shape[1], 1, *window.kernel), 1 / prod(window.kernel))
    y = draft.add("Conv", x, kernel, group=x.shape[1], **window.attributes())
    if layer.attributes.get("count_include_pad") or not any(window.pads):
        return y
    counts = []
    for i in range(2):
        starts = np.arange(y.shape[2 + i]) * window.strides[i] - window.pads[i]
        counts.append(np.minimum(starts + window.kernel[i], x.shape[2 + i]) - np.maximum(starts, 0))
    return draft.add("Mul", y, np.broadcast_to(prod(window.kernel) / np.outer(*counts), (1, *y.shape[1:])))


@rewrite("Slice", faults=["slice.step"])
def strided_slice_as_pool(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """A pool with a window of one takes every n-th row and column."""
    starts, ends, axes, steps = (layer.constant(index) for index in range(1, 5))
    if starts is None or ends is None or axes is None or steps is None:
        return None
    step_of = dict(zip((axes % 4).tolist(), steps.tolist(), strict=True))
    if steps.min() < 1 or step_of.get(0, 1) > 1 or step_of.get(1, 1) > 1:
        return None
    cropped = draft.add("Slice", layer.x, starts, ends, axes)
    return draft.add("MaxPool", cropped, kernel_shape=[1, 1], strides=[step_of.get(2, 1), step_of.get(3, 1)])
