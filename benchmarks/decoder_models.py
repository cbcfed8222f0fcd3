"""Models with seeded weights: a Llama as exporters spell it, and bare products."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import onnx_ir


class Llama(NamedTuple):
    layers: int = 16
    width: int = 2048
    heads: int = 32
    groups: int = 8
    hidden: int = 8192
    words: int = 128256

    @property
    def size(self):
        return self.width // self.heads


def _norm(x, y):
    return f"""{y}_2 = Pow({x}, two)  {y}_m = ReduceMean({y}_2, last)  {y}_e = Add({y}_m, epsilon)  {y}_s = Sqrt({y}_e)
        {y}_r = Reciprocal({y}_s)  {y}_n = Mul({x}, {y}_r)  {y} = Mul({y}_n, gain)"""


def _heads(name, at):
    x = f"{name}{at}"
    text = f"{x}_p = MatMul(n{at}, w{x})  {x}_r = Reshape({x}_p, split)  {x}_t = Transpose<perm=[0,2,1,3]>({x}_r)"
    if name == "v":
        return f"{text}  {x} = Identity({x}_t)"
    return f"""{text}  {x}_1, {x}_2 = Split<axis=-1, num_outputs=2>({x}_t)  {x}_n = Neg({x}_2)
        {x}_h = Concat<axis=-1>({x}_n, {x}_1)  {x}_c = Mul({x}_t, cos)  {x}_s = Mul({x}_h, sin)
        {x} = Add({x}_c, {x}_s)"""


def _layer(at):
    return f"""{_norm(f"x{at}", f"n{at}")}  {" ".join(_heads(name, at) for name in "qkv")}
        present_key{at} = Concat<axis=2>(past_key{at}, k{at})  present_value{at} = Concat<axis=2>(past_value{at}, v{at})
        a{at} = Attention(q{at}, present_key{at}, present_value{at})  t{at} = Transpose<perm=[0,2,1,3]>(a{at})
        j{at} = Reshape(t{at}, joined)  o{at} = MatMul(j{at}, wo{at})  h{at} = Add(x{at}, o{at})
        {_norm(f"h{at}", f"m{at}")}  g{at} = MatMul(m{at}, wg{at})  s{at} = Sigmoid(g{at})  l{at} = Mul(g{at}, s{at})
        u{at} = MatMul(m{at}, wu{at})  p{at} = Mul(l{at}, u{at})  d{at} = MatMul(p{at}, wd{at})
        x{at + 1} = Add(h{at}, d{at})"""


def llama(shape, batch=1, past="past"):
    """One step. It is an `onnx_ir.Model`, since a proto holds 2 GB at most."""
    random, (layers, width, _, groups, hidden, words) = np.random.default_rng(0), shape
    noise = random.standard_normal(1_000_003, np.float32)

    def weights(rows, columns):
        return np.resize(np.roll(noise, random.integers(noise.size)) / np.float32(rows**0.5), (rows, columns))

    arrays = {
        "table": weights(words, width) * np.float32(words**0.5),
        "head": weights(width, words),
        "gain": 1 + noise[:width] / 8,
        "two": np.float32(2),
        "epsilon": np.float32(1e-5),
        "last": np.array([-1]),
        "split": np.array([batch, 1, -1, shape.size]),
        "joined": np.array([batch, 1, width]),
    }
    sizes = {"q": width, "k": groups * shape.size, "v": groups * shape.size, "o": width, "g": hidden, "u": hidden}
    for at in range(layers):
        arrays |= {f"w{name}{at}": weights(width, size) for name, size in sizes.items()}
        arrays[f"wd{at}"] = weights(hidden, width)
    caches = [f"{kind}{at}" for at in range(layers) for kind in ("key", "value")]
    inputs = ", ".join(f"float[{batch},{groups},{past},{shape.size}] past_{name}" for name in caches)
    model = onnx_ir.from_proto(
        onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 23]>
        llama (int64[{batch},1] ids, float[{shape.size}] cos, float[{shape.size}] sin, {inputs})
            => (logits, {", ".join(f"present_{name}" for name in caches)})
            <{", ".join(f"{'int64' if x.dtype == np.int64 else 'float'} {name} = {{0}}" for name, x in arrays.items())}>
        {{ x0 = Gather(table, ids)  {" ".join(map(_layer, range(layers)))}  {_norm(f"x{layers}", "final")}
           logits = MatMul(final, head) }}""")
    )
    for name, value in model.graph.initializers.items():
        value.const_value, value.shape = (
            onnx_ir.tensor(np.asarray(arrays[name]), name=name),
            onnx_ir.Shape(arrays[name].shape),
        )
    return model


def step_inputs(shape, batch=1, past=1023):
    random = np.random.default_rng(1)
    angles, cache = (
        np.tile(random.standard_normal(shape.size // 2, np.float32), 2),
        (batch, shape.groups, past, shape.size),
    )
    names = [f"past_{kind}{at}" for at in range(shape.layers) for kind in ("key", "value")]
    feed = {"ids": np.arange(batch).reshape(batch, 1) + 7, "cos": np.cos(angles), "sin": np.sin(angles)}
    return feed | {name: random.standard_normal(cache, np.float32) for name in names}


def matmuls(count, is_blocked):
    """One row through products of 2048 x 3072 and 3072 x 2048 weights by turns: float32, or INT4 in blocks of 32."""
    random, nodes, arrays = np.random.default_rng(0), [], {}
    for at in range(count):
        depth, width = (3072, 2048) if at % 2 else (2048, 3072)
        if is_blocked:
            arrays[f"q{at}"] = random.integers(-8, 8, (depth, width), np.int8).astype(ml_dtypes.int4)
            arrays[f"s{at}"] = random.standard_normal((depth // 32, width), np.float32) / 200
            nodes.append(f"w{at} = DequantizeLinear<axis=0, block_size=32>(q{at}, s{at})")
        else:
            arrays[f"w{at}"] = random.standard_normal((depth, width), np.float32) / 50
        nodes.append(f"x{at + 1} = MatMul(x{at or ''}, w{at})")
    text = f"""<ir_version: 10, opset_import: ["": 21]> g (float[1,2048] x) => (x{count}) {{ {" ".join(nodes)} }}"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model
