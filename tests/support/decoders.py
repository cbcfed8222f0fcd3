"""One small decoder with seeded weights, spelt as each exporter would, and its logits in float64."""

import functools
import re

import numpy as np
import onnx
from onnx import numpy_helper

import stoker

WORDS, WIDTH, HEADS, GROUPS, SIZE, POSITIONS = 40, 32, 4, 2, 8, 64
SPELLINGS = ("concat", "merged", "group_query", "attention", "tensor_scatter")

_random = np.random.default_rng(0)
IDS = np.random.default_rng(1).integers(0, WORDS, (2, 16))
_SHAPES = {
    "words": (WORDS, WIDTH),
    "places": (POSITIONS, WIDTH),
    "wq": (WIDTH, HEADS * SIZE),
    "wk": (WIDTH, GROUPS * SIZE),
    "wv": (WIDTH, GROUPS * SIZE),
    "head": (WIDTH, WORDS),
}
WEIGHTS = {name: (_random.standard_normal(shape) * 0.4).astype(np.float32) for name, shape in _SHAPES.items()}
_CONSTANTS = {
    **WEIGHTS,
    **{f"split_{x}": np.array([0, 0, heads, SIZE]) for x, heads in (("q", HEADS), ("k", GROUPS), ("v", GROUPS))},
    "join": np.array([0, 0, WIDTH]),
    "heads": np.array([0, HEADS]),
    "repeats": np.array([1, 1, HEADS // GROUPS, 1, 1]),
    "axis1": np.array([1]),
    "axis2": np.array([2]),
    "axes12": np.array([1, 2]),
    "zero": np.array(0),
    "one": np.array(1),
    "two": np.array(2),
    "scale": np.float32(SIZE**-0.5),
    "hidden": np.float32(-1e30),
}

_START = """
    tokens = Gather(words, input_ids)
    placed = Gather(places, position_ids)
    x = Add(tokens, placed)
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    v = MatMul(x, wv)
"""
_SPLIT = "".join(f"{x}4 = Reshape({x}, split_{x})\n{x}h = Transpose <perm = [0, 2, 1, 3]> ({x}4)\n" for x in "qkv")
_JOIN = "yt = Transpose <perm = [0, 2, 1, 3]> (yh)\ny = Reshape(yt, join)\n"
_END = "sum = Add(x, y)\nlogits = MatMul(sum, head)\n"
_REPEATED = "".join(
    f"{x}5 = Unsqueeze({x}s, axis2)\n{x}r = Expand({x}5, repeats)\n{x}a = Reshape({x}r, all_heads)\n" for x in "kv"
)
_SPELT_OUT = f"""
    matrix = Shape <start = 2> (ks)
    all_heads = Concat <axis = 0> (heads, matrix)
    {_REPEATED}
    kt = Transpose <perm = [0, 1, 3, 2]> (ka)
    products = MatMul(qh, kt)
    scores = Mul(products, scale)
    shape = Shape(ks)
    total = Gather(shape, two)
    keys = Range(zero, total, one)
    ids_shape = Shape(input_ids)
    count = Gather(ids_shape, one)
    first = Sub(total, count)
    queries = Range(first, total, one)
    column = Unsqueeze(queries, axis1)
    causal = LessOrEqual(keys, column)
    flags = Cast <to = 9> (attention_mask)
    unpadded = Unsqueeze(flags, axes12)
    allowed = And(causal, unpadded)
    masked = Where(allowed, scores, hidden)
    weights = Softmax(masked)
    yh = MatMul(weights, va)
"""
_APPEND = "ks = Concat <axis = 2> (past_key, kh)\nvs = Concat <axis = 2> (past_value, vh)\n"
_FIRST = "ks = Identity(kh)\nvs = Identity(vh)\n"
_PRESENT = "present_key = Identity(ks)\npresent_value = Identity(vs)\n"


def _branch(name, start):
    body = start + _SPELT_OUT
    for value in [line.split(" = ")[0].strip() for line in body.splitlines() if " = " in line]:
        body = re.sub(rf"\b{value}\b", f"{name}_{value}", body)
    return f"{name} () => ({name}_yh, {name}_ks, {name}_vs) {{ {body} }}"


_BODIES = {
    "concat": _SPLIT + _APPEND + _SPELT_OUT + _JOIN + _PRESENT,
    "merged": f"""{_SPLIT}
        yh, present_key, present_value = If (use_cache_branch) <
            then_branch = {_branch("later", _APPEND)},
            else_branch = {_branch("once", _FIRST)}>
        {_JOIN}""",
    "group_query": f"""
        lengths = ReduceSum <keepdims = 0> (attention_mask, axis1)
        lasts = Sub(lengths, one)
        lasts32 = Cast <to = 6> (lasts)
        shape = Shape(attention_mask)
        total = Gather(shape, one)
        total32 = Cast <to = 6> (total)
        y, present_key, present_value = com.microsoft.GroupQueryAttention <num_heads = {HEADS}, kv_num_heads = {GROUPS}>
            (q, k, v, past_key, past_value, lasts32, total32)
    """,
    "attention": f"""
        y, present_key, present_value = Attention <is_causal = 1, q_num_heads = {HEADS}, kv_num_heads = {GROUPS}>
            (q, k, v, "", past_key, past_value)
    """,
    "tensor_scatter": f"""{_SPLIT}
        present_key = TensorScatter(past_key, kh, write_indices)
        present_value = TensorScatter(past_value, vh, write_indices)
        yh = Attention <is_causal = 1> (qh, present_key, present_value, "", "", "", nonpad_kv_seqlen)
        {_JOIN}""",
}
_MASK = "int64[batch, total] attention_mask, "
_INPUTS = {
    "concat": _MASK,
    "merged": _MASK + "bool[1] use_cache_branch, ",
    "group_query": _MASK,
    "attention": "",
    "tensor_scatter": "int64[batch] write_indices, int64[batch] nonpad_kv_seqlen, ",
}


def decoder(spelling, room=16):
    """`room` is the length of a cache that the model scatters into."""
    before, after = (room, room) if spelling == "tensor_scatter" else ("past", "total")
    past, present = (f"float[batch, {GROUPS}, {length}, {SIZE}]" for length in (before, after))
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 24{', "com.microsoft": 1' * (spelling == "group_query")}]>
        decoder (int64[batch, count] input_ids, int64[batch, count] position_ids, {_INPUTS[spelling]}
                 {past} past_key, {past} past_value)
            => (float[batch, count, {WORDS}] logits, {present} present_key, {present} present_value)
        {{ {_START} {_BODIES[spelling]} {_END} }}""")
    text = str(model.graph)
    used = {name: array for name, array in _CONSTANTS.items() if f'input: "{name}"' in text}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in used.items())
    return model


def step_inputs(sequence, ids, past):
    """What a sequence takes for these tokens, after `past` others."""
    ids = np.array(ids, np.int64, ndmin=2)
    batch, count = ids.shape
    known = {
        "input_ids": ids,
        "position_ids": np.tile(np.arange(past, past + count), (batch, 1)),
        "attention_mask": np.ones((batch, past + count), np.int64),
        "write_indices": np.full(batch, past),
        "nonpad_kv_seqlen": np.full(batch, past + count),
    }
    return {tensor.name: known[tensor.name] for tensor in sequence.inputs}


def expected_logits(ids):
    """For all positions of each row at once, with no cache."""
    ids, w = np.array(ids, ndmin=2), {name: array.astype(np.float64) for name, array in WEIGHTS.items()}
    x = w["words"][ids] + w["places"][: ids.shape[1]]
    q, k, v = ((x @ w[name]).reshape(*ids.shape, -1, SIZE).transpose(0, 2, 1, 3) for name in ("wq", "wk", "wv"))
    k, v = (np.repeat(each, HEADS // GROUPS, 1) for each in (k, v))
    weights = np.exp(q @ k.swapaxes(2, 3) * SIZE**-0.5) * np.tri(ids.shape[1])
    y = weights / weights.sum(3, keepdims=True) @ v
    return (x + y.transpose(0, 2, 1, 3).reshape(x.shape)) @ w["head"]


def detector():
    """A voice detector in small: a recurrent state whose batch has no name, and a history that grows."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        detector (float[?, 4] frame, int64[1] pick, float[2, ?, 4] state, float[n] history)
            => (float[?, 4] speech, float[2, ?, 4] next_state, float[m] next_history)
        <float half = {0.5}, int64[1] flat = {-1}>
        {
            faded = Mul(state, half)
            next_state = Add(faded, frame)
            picked = Gather(next_state, pick)
            speech = ReduceSum <keepdims = 0> (picked, zero)
            peak = ReduceMax(frame)
            last = Reshape(peak, flat)
            next_history = Concat <axis = 0> (last, history)
        }""")
    model.graph.initializer.append(numpy_helper.from_array(np.array([0]), "zero"))
    return model


DETECTOR_STATE = {"next_state": "state", "next_history": "history"}


@functools.cache
def on_cpu(spelling, **options):
    model, state = (detector(), DETECTOR_STATE) if spelling == "detector" else (decoder(spelling), "auto")
    return stoker.build(model, device="cpu", state=state, optimization_level=0, **{"capacity": 16, **options})


def logits_in_steps(sequence, ids, counts, past=0):
    parts = []
    for count in counts:
        parts.append(sequence.run(step_inputs(sequence, ids[:, past : past + count], past))["logits"])
        past += count
    return np.concatenate(parts, 1)
