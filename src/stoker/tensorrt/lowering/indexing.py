"""Layers that read, write or produce indices."""

from collections.abc import Sequence

import numpy as np

from stoker.runtime.tensorrt import BoundingBoxFormat, DataType, GatherMode, LayerType, ScatterMode
from stoker.runtime.tensorrt.dtypes import to_numpy_dtype

from ..emitter import Emitter, Operand
from ..records import NetworkError
from .registry import lowers


@lowers(LayerType.GATHER)
def gather(
    emit: Emitter, x: Operand, indices: Operand, *, axis: int, mode: GatherMode, num_elementwise_dims: int
) -> str:
    """An index that is out of range gives zero."""
    if mode is GatherMode.ND:
        return _gather_nd(emit, x, indices, num_elementwise_dims)
    if not -x.rank <= axis < x.rank:
        raise NetworkError(f"axis is {axis}, but '{x}' has {x.rank} axes")
    axis %= x.rank
    places, inside = _inside(emit, x, indices, [axis])
    if mode is GatherMode.ELEMENT:
        return _zero_outside(emit, emit.op("GatherElements", x, places, axis=axis), inside, x.dtype)
    trailing = range(axis - x.rank + 1, 0)
    if num_elementwise_dims == 0:
        picked = emit.op("Gather", x, places, axis=axis)
        return _zero_outside(emit, picked, inside and emit.unsqueeze(inside, trailing), x.dtype)
    if num_elementwise_dims != 1 or not 1 <= axis < x.rank:
        raise NetworkError(
            f"num_elementwise_dims is {num_elementwise_dims}; it may be 0, or 1 with an axis after the first"
        )
    # Each item of the batch has indices of its own. GatherND does that, for the axis that follows the batch.
    fronted = emit.op("Transpose", x, perm=[0, axis, *range(1, axis), *range(axis + 1, x.rank)])
    if x.shape[0] == 1 and indices.shape[0] != 1:
        picked = emit.op("Gather", emit.op("Squeeze", fronted, emit.constant([0])), places)
    else:
        tuples = emit.unsqueeze(emit.cast(places, np.int64), [-1])
        if indices.shape[0] == 1:
            rows = emit.op("Concat", emit.op("Shape", x, end=1), emit.constant([1] * indices.rank), axis=0)
            tuples = emit.op("Expand", tuples, rows)
        picked = emit.op("GatherND", fronted, tuples, batch_dims=1)
    picked = _zero_outside(emit, picked, inside and emit.unsqueeze(inside, range(2 - x.rank, 0)), x.dtype)
    after = indices.rank + axis - 1
    order = [0, *range(indices.rank, after), *range(1, indices.rank), *range(after, indices.rank + x.rank - 2)]
    return emit.op("Transpose", picked, perm=order)


def _gather_nd(emit: Emitter, x: Operand, indices: Operand, batch_dims: int) -> str:
    depth = indices.shape[-1] if indices.rank else None
    if depth is None or batch_dims + depth > x.rank:
        raise NetworkError(f"the last axis of '{indices}' must have a fixed size, of at most {x.rank - batch_dims}")
    places, inside = _inside(emit, x, indices, range(batch_dims, batch_dims + depth))
    picked = emit.op("GatherND", x, emit.cast(places, np.int64), batch_dims=batch_dims)
    if inside is not None:
        all_inside = emit.op("ReduceMin", emit.cast(inside, np.int32), emit.constant([-1]), keepdims=0)
        inside = emit.unsqueeze(emit.cast(all_inside, np.bool_), range(batch_dims + depth - x.rank, 0))
    return _zero_outside(emit, picked, inside, x.dtype)


def _inside(emit: Emitter, x: Operand, indices: Operand, axes: Sequence[int]) -> tuple[str, str | None]:
    """The indices, brought inside these axes; and which of them were there already, unless all are known to be."""
    known = np.array([x.shape[axis] or 0 for axis in axes])
    if indices.constant is not None and np.all((-known <= indices.constant) & (indices.constant < known)):
        return indices, None
    extents = emit.op("Gather", emit.op("Shape", x), emit.constant(axes if len(axes) > 1 else axes[0]))
    wide = emit.cast(indices, np.int64)
    places = emit.op("Min", emit.op("Max", wide, emit.op("Neg", extents)), emit.op("Sub", extents, emit.constant(1)))
    return places, emit.op("Equal", places, wide)


def _zero_outside(emit: Emitter, picked: str, inside: str | None, dtype: np.dtype[np.generic]) -> str:
    return picked if inside is None else emit.op("Where", inside, picked, emit.constant(0, dtype))


@lowers(LayerType.SCATTER)
def scatter(emit: Emitter, x: Operand, indices: Operand, updates: Operand, *, axis: int, mode: ScatterMode) -> str:
    if mode is ScatterMode.ND:
        return emit.op("ScatterND", x, emit.cast(indices, np.int64), updates)
    return emit.op("ScatterElements", x, indices, updates, axis=axis)


@lowers(LayerType.ONE_HOT)
def one_hot(emit: Emitter, indices: Operand, values: Operand, depth: Operand, *, axis: int) -> str:
    return emit.op("OneHot", emit.cast(indices, np.int64), emit.cast(depth, np.int64), values, axis=axis)


@lowers(LayerType.NON_ZERO)
def non_zero(emit: Emitter, x: Operand, *, indices_type: DataType) -> str:
    return emit.cast(emit.op("NonZero", x), to_numpy_dtype(indices_type))


@lowers(LayerType.REVERSE_SEQUENCE)
def reverse_sequence(emit: Emitter, x: Operand, lengths: Operand, *, batch_axis: int, sequence_axis: int) -> str:
    # ONNX takes the two axes only in front.
    order = [batch_axis, sequence_axis, *(axis for axis in range(x.rank) if axis not in (batch_axis, sequence_axis))]
    if sorted(order) != list(range(x.rank)):
        raise NetworkError(f"batch_axis and sequence_axis must be two different axes of the {x.rank} of '{x}'")
    fronted = emit.op("Transpose", x, perm=order)
    flipped = emit.op("ReverseSequence", fronted, emit.cast(lengths, np.int64), batch_axis=0, time_axis=1)
    return emit.op("Transpose", flipped, perm=np.argsort(order).tolist())


@lowers(LayerType.NMS)
def non_max_suppression(
    emit: Emitter,
    boxes: Operand,
    scores: Operand,
    most_per_class: Operand,
    iou_threshold: Operand | None = None,
    score_threshold: Operand | None = None,
    *,
    bounding_box_format: BoundingBoxFormat,
    topk_box_limit: int,
    indices_type: DataType,
) -> list[str]:
    """Rows of (batch item, class, box), ordered by batch item and then by falling score; and how many there are."""
    if scores.rank != 3 or boxes.rank not in (3, 4):
        raise NetworkError(
            "scores must be [batch, boxes, classes], and boxes [batch, boxes, 4] or [batch, boxes, classes, 4]"
        )
    by_class = emit.op("Transpose", _best_only(emit, emit.cast(scores, np.float32), topk_box_limit), perm=[0, 2, 1])
    limits = [emit.reshape(emit.cast(most_per_class, np.int64), [1])]
    for threshold in (iou_threshold, score_threshold):
        limits.append(
            emit.reshape(emit.cast(threshold, np.float32), [1]) if threshold else emit.constant([0], np.float32)
        )
    corners = emit.cast(boxes, np.float32)
    centred = int(bounding_box_format is BoundingBoxFormat.CENTER_SIZES)
    if boxes.rank == 3 or boxes.shape[2] == 1:
        shared = emit.reshape(corners, [0, 0, 4])
        rows = emit.op("NonMaxSuppression", shared, by_class, *limits, center_point_box=centred)
    else:
        rows = _suppress_own_boxes(emit, corners, by_class, limits, centred)
    count = emit.size(rows, 0)
    rows = _sorted_by(emit, rows, emit.op("GatherND", by_class, rows), largest=1)
    rows = _sorted_by(emit, rows, emit.op("Gather", rows, emit.constant(0), axis=1), largest=0)
    return [emit.cast(rows, to_numpy_dtype(indices_type)), emit.cast(count, np.int32)]


def _best_only(emit: Emitter, scores: str, limit: int) -> str:
    """Sets all but the `limit` best scores of each batch item to minus infinity."""
    flat = emit.reshape(scores, [0, -1])
    count = emit.op("Min", emit.op("Shape", flat, start=1), emit.constant([limit]))
    best, places = emit.op_with_outputs(2, "TopK", flat, count, axis=1)
    nothing = emit.op("Expand", emit.constant(-np.inf, np.float32), emit.op("Shape", flat))
    return emit.op("Reshape", emit.op("ScatterElements", nothing, places, best, axis=1), emit.op("Shape", scores))


def _suppress_own_boxes(emit: Emitter, boxes: str, by_class: str, limits: list[str], centred: int) -> str:
    """ONNX shares boxes between classes, so where each has its own, every class poses as a batch item."""
    scores = emit.unsqueeze(emit.op("Flatten", by_class, axis=2), [1])
    flat = emit.op("Flatten", emit.op("Transpose", boxes, perm=[0, 2, 1, 3]), axis=2)
    rows = emit.op("NonMaxSuppression", emit.reshape(flat, [0, -1, 4]), scores, *limits, center_point_box=centred)
    item, box = (emit.op("Gather", rows, emit.constant([column]), axis=1) for column in (0, 2))
    classes = emit.size(by_class, 1)
    return emit.op("Concat", emit.op("Div", item, classes), emit.op("Mod", item, classes), box, axis=1)


def _sorted_by(emit: Emitter, rows: str, keys: str, largest: int) -> str:
    """TopK over everything is a stable sort."""
    _, order = emit.op_with_outputs(2, "TopK", keys, emit.op("Shape", keys), axis=0, largest=largest)
    return emit.op("Gather", rows, order)
