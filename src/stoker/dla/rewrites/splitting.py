"""Splitting a layer that exceeds a size limit into several that do not."""

from functools import reduce
from math import ceil

import numpy as np

from stoker.dla.eligibility import buffer_banks
from stoker.dla.network import PlanLayer, PlanTensor, window_of
from stoker.dla.rewrites.draft import Draft, rewrite


def _pieces(total: int, largest: int) -> list[int]:
    """Sizes of at most `largest`; equal ones if that takes few more, since a subgraph has one batch size."""
    fewest = ceil(total / largest)
    count = next((count for count in range(fewest, 2 * fewest + 1) if total % count == 0), fewest)
    return [total // count + (index < total % count) for index in range(count)]


def _cut(array: np.ndarray, sizes: list[int], axis: int = 0) -> list[np.ndarray]:
    return np.split(array, np.cumsum(sizes)[:-1], axis)


@rewrite(faults=["batch"])
def split_batch(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """Each item of a batch is computed alone."""
    batch = layer.y.batch
    alike = all(tensor.rank == 4 and tensor.batch == batch for tensor in (*layer.variables, layer.y))
    if not alike or len(layer.outputs) > 1 or layer.op == "Reshape":
        return None
    constants = [tensor for tensor in layer.operands if tensor.constant is not None]
    if "Conv" not in layer.op and any(tensor.rank == 4 and tensor.batch > 1 for tensor in constants):
        return None
    sizes = _pieces(batch, draft.target.limit("batch"))
    parts = {tensor: draft.split(tensor, 0, sizes) for tensor in dict.fromkeys(layer.variables)}
    results = [
        draft.again(*(parts[tensor][index] if tensor in parts else tensor for tensor in layer.inputs))
        for index in range(len(sizes))
    ]
    return draft.adapt("Concat", *results, axis=0)


@rewrite("Conv", faults=["conv.channels", "conv.groups", "conv.banks"])
def split_channels(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """Groups and output channels are computed apart and concatenated; parts of the input channels are summed."""
    x, weights, bias, target = layer.x, layer.constant(1), layer.constant(2), draft.target
    window, groups, limit = window_of(layer), layer.attributes.get("group", 1), target.limit("conv.channels")
    fitting = (
        channels
        for channels in range(min(x.shape[1], limit), 0, -1)
        if buffer_banks(channels, x.shape[3], window, target.element_bytes) <= target.limit("conv.banks")
    )
    widest = next(fitting, 0)
    if weights is None or not widest:
        return None

    def concatenated(inputs: list[PlanTensor], sizes: list[int], counts: list[int]) -> PlanTensor:
        biases = [None] * len(sizes) if bias is None else _cut(bias, sizes)
        parts = zip(inputs, _cut(weights, sizes), biases, counts, strict=True)
        return draft.adapt("Concat", *(draft.again(x, w, b, group=count) for x, w, b, count in parts), axis=1)

    if groups > 1:
        inputs_each, outputs_each = weights.shape[1], len(weights) // groups
        counts = _pieces(groups, max(1, min(widest // inputs_each, limit // outputs_each)))
        inputs = draft.split(x, 1, [count * inputs_each for count in counts])
        return concatenated(list(inputs), [count * outputs_each for count in counts], counts)
    if len(weights) > limit:
        sizes = _pieces(len(weights), limit)
        return concatenated([x] * len(sizes), sizes, [1] * len(sizes))
    sizes = _pieces(x.shape[1], widest)
    parts = zip(draft.split(x, 1, sizes), _cut(weights, sizes, axis=1), strict=True)
    sums = [draft.again(part, kernel, None if index else bias) for index, (part, kernel) in enumerate(parts)]
    return reduce(lambda total, term: draft.add("Add", total, term), sums)
