"""Layers that relate the items of a sequence: recurrent cells and attention."""

from collections.abc import Mapping

import numpy as np

from stoker.runtime.tensorrt import (
    AttentionNormalizationOp,
    DataType,
    KVCacheMode,
    LayerType,
    RNNDirection,
    RNNGateType,
    RNNInputMode,
    RNNOperation,
    Weights,
)
from stoker.runtime.tensorrt.dtypes import to_numpy_dtype

from ..emitter import Emitter, Operand
from ..records import NetworkError
from .registry import lowers

Gates = Mapping[tuple[int, RNNGateType, bool], Weights]
"""By the layer's index, in which each direction counts; the gate; and whether it applies to the input."""

# In ONNX's order.
_GATES = {
    RNNOperation.RELU: (RNNGateType.INPUT,),
    RNNOperation.TANH: (RNNGateType.INPUT,),
    RNNOperation.LSTM: (RNNGateType.INPUT, RNNGateType.OUTPUT, RNNGateType.FORGET, RNNGateType.CELL),
    RNNOperation.GRU: (RNNGateType.UPDATE, RNNGateType.RESET, RNNGateType.HIDDEN),
}


@lowers(LayerType.RNN_V2)
def recurrent(
    emit: Emitter,
    x: Operand,
    hidden: Operand | None = None,
    cell: Operand | None = None,
    lengths: Operand | None = None,
    *,
    num_layers: int,
    hidden_size: int,
    max_seq_length: int,
    op: RNNOperation,
    input_mode: RNNInputMode,
    direction: RNNDirection,
    weights: Gates,
    biases: Gates,
) -> list[str]:
    if x.rank < 2 or x.shape[-2] != max_seq_length or x.shape[-1] is None:
        raise NetworkError(f"'{x}' must end in two fixed axes, the first of which is max_seq_length, {max_seq_length}")
    ways, width = 1 + (direction is RNNDirection.BIDIRECTION), x.shape[-1]
    attributes: dict[str, object] = {"hidden_size": hidden_size, "direction": ("forward", "bidirectional")[ways - 1]}
    if op is RNNOperation.GRU:
        attributes["linear_before_reset"] = 1
    elif op is not RNNOperation.LSTM:
        attributes["activations"] = [op.name.title()] * ways

    def batch_second(value: str, *sizes: int) -> str:
        return emit.op("Transpose", emit.reshape(value, [-1, *sizes]), perm=[1, 0, 2])

    def stacked(gates: Gates, layer: int, is_input: bool, columns: int) -> np.ndarray:
        skips = is_input and not layer and input_mode is RNNInputMode.SKIP and gates is weights
        indices = range(layer * ways, (layer + 1) * ways)
        parts = [
            np.eye(hidden_size)
            if skips
            else _gate(gates, (index, gate, is_input), hidden_size * columns, gates is biases)
            for index in indices
            for gate in _GATES[op]
        ]
        return np.reshape(parts, (ways, -1, columns))

    if input_mode is RNNInputMode.SKIP and width != hidden_size:
        raise NetworkError(f"with RNNInputMode.SKIP the last axis of '{x}' must be hidden_size, {hidden_size}")
    given = [hidden, cell] if op is RNNOperation.LSTM else [hidden]
    states = [each and batch_second(each, num_layers * ways, hidden_size) for each in given]
    counts = lengths and emit.reshape(emit.cast(lengths, np.int32), [-1])
    sequence, finals = batch_second(x, max_seq_length, width), []
    for layer in range(num_layers):
        matrices = stacked(weights, layer, True, width), stacked(weights, layer, False, hidden_size)
        offsets = np.concatenate([stacked(biases, layer, side, 1)[..., 0] for side in (True, False)], 1)
        parameters = [emit.constant(each, x.dtype) for each in (*matrices, offsets)]
        rows = emit.constant(range(layer * ways, (layer + 1) * ways))
        initial = [each and emit.op("Gather", each, rows) for each in states]
        op_type = op.name if op in (RNNOperation.LSTM, RNNOperation.GRU) else "RNN"
        steps, *last = emit.op_with_outputs(
            1 + len(given), op_type, sequence, *parameters, counts, *initial, **attributes
        )
        width = ways * hidden_size
        sequence = emit.reshape(emit.op("Transpose", steps, perm=[0, 2, 1, 3]), [0, 0, width])
        finals.append(last)
    results = [(sequence, [max_seq_length, width])]
    results += [
        (emit.op("Concat", *parts, axis=0), [num_layers * ways, hidden_size]) for parts in zip(*finals, strict=True)
    ]
    leading = emit.op("Shape", x, end=-2)
    return [
        emit.op(
            "Reshape",
            emit.op("Transpose", value, perm=[1, 0, 2]),
            emit.op("Concat", leading, emit.constant(sizes), axis=0),
        )
        for value, sizes in results
    ]


def _gate(gates: Gates, key: tuple[int, RNNGateType, bool], count: int, is_optional: bool) -> np.ndarray:
    values = gates[key].numpy() if key in gates else np.zeros(count if is_optional else 0)
    if values.size != count:
        index, gate, is_input = key
        side = f"{'input' if is_input else 'recurrent'} {'bias' if is_optional else 'weights'}"
        raise NetworkError(f"the {side} of {gate} in its layer {index} must be {count} values, not {values.size}")
    return values.ravel()


@lowers(LayerType.ROTARY_EMBEDDING)
def rotary_embedding(
    emit: Emitter,
    x: Operand,
    cosines: Operand,
    sines: Operand,
    positions: Operand | None = None,
    *,
    interleaved: bool,
    rotary_embedding_dim: int,
) -> str:
    size = x.shape[3] if x.rank == 4 else None
    turned = rotary_embedding_dim or size or 0
    if size is None or turned % 2 or not 0 < turned <= size:
        raise NetworkError(
            f"'{x}' must be [batch, heads, sequence, a fixed size], and {turned} an even part of that size"
        )
    if {(each.rank, each.shape[-1:]) for each in (cosines, sines)} != {(2 if positions else 3, (turned // 2,))}:
        leading = "positions" if positions else "batch, sequence"
        raise NetworkError(f"its cos_cache and sin_cache must each be [{leading}, {turned // 2}]")
    # Each element takes its pair's angle. Those that are not turned are chosen again at the end.
    place, half = np.arange(size), turned // 2
    pair, side = np.divmod(place, 2) if interleaved else np.divmod(place, half)[::-1]
    is_turned = place < turned
    partner = np.where(is_turned, place + (1 - 2 * side) * (1 if interleaved else half), place)

    def table(angles: Operand) -> str:
        rows = emit.op("Gather", angles, positions) if positions else angles
        spread = emit.op("Gather", emit.cast(rows, x.dtype), emit.constant(pair * is_turned), axis=2)
        return emit.unsqueeze(spread, [1])

    across = emit.op("Mul", emit.op("Gather", x, emit.constant(partner), axis=3), emit.constant(2 * side - 1, x.dtype))
    y = emit.op("Add", emit.op("Mul", x, table(cosines)), emit.op("Mul", across, table(sines)))
    return y if turned == size else emit.op("Where", emit.constant(is_turned, np.bool_), y, x)


@lowers(LayerType.KV_CACHE_UPDATE)
def kv_cache_update(emit: Emitter, cache: Operand, update: Operand, starts: Operand, *, cache_mode: KVCacheMode) -> str:
    if (cache.rank, update.rank, starts.rank) != (4, 4, 1) or starts.dtype.kind != "i":
        raise NetworkError(
            "its cache and update must be [batch, heads, sequence, head size], and write_indices [batch]"
        )
    steps = emit.along(emit.count_to(emit.size(update, 2)), 2, 4)
    places = emit.op("Add", emit.along(emit.cast(starts, np.int64), 0, 4), steps)
    indices = emit.op("Expand", places, emit.op("Shape", update))
    return emit.op("ScatterElements", cache, indices, emit.cast(update, cache.dtype), axis=2)


@lowers(LayerType.ATTENTION_INPUT)
def attention_input(emit: Emitter, x: Operand, *, attention: object) -> str:
    return x


@lowers(LayerType.ATTENTION_OUTPUT)
def attention_output(
    emit: Emitter,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    weights_scale: Operand | None = None,
    *,
    attention: object,
    norm_op: AttentionNormalizationOp,
    causal: bool,
    normalization_quantize_to_type: DataType | None,
) -> str:
    """The scores are not scaled: TensorRT leaves that to the query."""
    if {query.rank, key.rank, value.rank} != {4}:
        raise NetworkError("its query, key and value must each be [batch, heads, sequence, head size]")
    keys, values = (_for_each_head(emit, each, query.shape[1]) for each in (key, value))
    scores = emit.op("MatMul", query, emit.op("Transpose", keys, perm=[0, 1, 3, 2]))
    allowed: list[str] = [mask] if mask and mask.dtype == np.bool_ else []
    if mask and not allowed:
        scores = emit.op("Add", scores, emit.cast(mask, query.dtype))
    if causal:
        rows, columns = (emit.count_to(emit.size(each, 2)) for each in (query, key))
        allowed.append(emit.op("LessOrEqual", columns, emit.unsqueeze(rows, [1])))
    is_softmax = norm_op is AttentionNormalizationOp.SOFTMAX
    for each in allowed:
        scores = emit.op("Where", each, scores, emit.constant(-np.inf if is_softmax else 0, query.dtype))
    weights = emit.op("Softmax", scores, axis=-1) if is_softmax else scores
    if weights_scale is not None:
        if normalization_quantize_to_type is None:
            raise NetworkError("normalization_quantize_scale needs a normalization_quantize_to_type")
        step = emit.reshape(emit.cast(weights_scale, query.dtype), [])
        zero = emit.constant(0, to_numpy_dtype(normalization_quantize_to_type))
        weights = emit.op("DequantizeLinear", emit.op("QuantizeLinear", weights, step, zero), step, zero)
    return emit.op("MatMul", weights, values)


def _for_each_head(emit: Emitter, x: Operand, heads: int | None) -> str:
    """Each group of query heads shares one head of keys and values."""
    own = x.shape[1]
    if own in (heads, 1):
        return x
    if own is None or heads is None or heads % own:
        raise NetworkError(f"the heads of '{x}' must be a fixed number that divides the query's")
    repeated = emit.op("Expand", emit.unsqueeze(x, [2]), emit.constant([1, 1, heads // own, 1, 1]))
    shape = emit.op("Concat", emit.op("Shape", x, end=1), emit.constant([heads]), emit.op("Shape", x, start=2), axis=0)
    return emit.op("Reshape", repeated, shape)
