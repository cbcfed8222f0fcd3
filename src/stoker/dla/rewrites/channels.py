"""Moving data by turning an axis into the channels, where Concat works and a 1x1 convolution can pick or sum."""

import numpy as np

from stoker.dla.network import PlanLayer, PlanTensor
from stoker.dla.rewrites.draft import Draft, rewrite

# The weights grow with the square of the axis, and beyond this they cost more than the GPU layer that they replace.
_LONGEST_AXIS = 2048


def _mixable(x: PlanTensor, axis: int) -> bool:
    return (
        x.dtype.kind == "f" and x.constant is None and 2 <= x.rank <= 4 and axis > 0 and x.shape[axis] <= _LONGEST_AXIS
    )


def _mix(draft: Draft, x: PlanTensor, axis: int, matrix: np.ndarray) -> PlanTensor:
    """Applies `matrix` along `axis`. The result has rank 4."""
    lifted = draft.reshape(x, x.shape + (1,) * (4 - x.rank))
    weights = matrix.astype(x.dtype)[:, :, None, None]
    return draft.swap(draft.add("Conv", draft.swap(lifted, axis), weights, kernel_shape=[1, 1]), axis)


def _along(array: np.ndarray, axis: int) -> np.ndarray | None:
    """The vector that `array` repeats, if it varies along `axis` alone."""
    rows = np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])
    return np.asarray(rows[0]) if (rows == rows[0]).all() else None


@rewrite("Concat", faults=["concat.axis"])
def concat_along_channels(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    axis = layer.axis(0)
    if layer.y.rank != 4 or axis == 0:
        return None
    return draft.swap(draft.add("Concat", *(draft.swap(x, axis) for x in layer.operands), axis=1), axis)


@rewrite("Gather", "GatherElements", "GatherND")
def gather_as_convolution(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """Picking constant positions along one axis is a product with rows of the identity."""
    x, indices, axis = layer.x, layer.constant(1), layer.axis(0)
    if layer.op == "GatherND":
        axis = layer.attributes.get("batch_dims", 0)
    if indices is None or not _mixable(x, axis):
        return None
    if layer.op == "GatherND":
        indices = _along(indices, axis) if indices.shape[axis + 1 :] == (1,) else None
    elif layer.op == "GatherElements":
        whole = all(size == x.shape[other] for other, size in enumerate(indices.shape) if other != axis)
        indices = _along(indices, axis) if whole else None
    return None if indices is None else _mix(draft, x, axis, np.eye(x.shape[axis])[indices.reshape(-1)])


@rewrite("ScatterElements")
def scatter_as_convolution(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """The data with the written slices masked out, plus the updates spread to their places."""
    x, indices, updates, axis = layer.x, layer.constant(1), layer.operands[2], layer.axis(0)
    if indices is None or layer.attributes.get("reduction", "none") != "none" or not _mixable(updates, axis):
        return None
    places = _along(indices, axis)
    if places is None or x.size // x.shape[axis] != updates.size // len(places) or x.shape[axis] > _LONGEST_AXIS:
        return None
    spread = np.eye(x.shape[axis])[places].T
    mask = (1 - spread.sum(axis=1)).reshape((-1,) + (1,) * (3 - axis))
    kept = draft.add("Mul", draft.reshape(x, x.shape + (1,) * (4 - x.rank)), mask)
    return draft.add("Add", kept, _mix(draft, updates, axis, spread))


@rewrite("Where")
def where_as_convolution(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """A constant condition along one axis picks from the concatenation of both branches."""
    condition, branches, y = layer.constant(0), layer.operands[1:], layer.y
    if condition is None or any(branch.shape != y.shape for branch in branches):
        return None
    for axis in range(1, y.rank):
        choice = _along(np.broadcast_to(condition, y.shape), axis)
        if choice is not None and all(_mixable(branch, axis) for branch in branches):
            picks = np.hstack([np.diag(choice), np.diag(~choice)])
            return _mix(draft, draft.add("Concat", *branches, axis=axis), axis, picks)
    return None


@rewrite("CumSum")
def running_sum_as_convolution(layer: PlanLayer, draft: Draft) -> PlanTensor | None:
    """A running sum is a product with a triangle of ones."""
    given = layer.constant(1)
    if given is None or not _mixable(layer.x, axis := given.item() % layer.x.rank):
        return None
    triangle = np.tri(layer.x.shape[axis], k=-layer.attributes.get("exclusive", 0))
    return _mix(draft, layer.x, axis, triangle.T if layer.attributes.get("reverse") else triangle)
