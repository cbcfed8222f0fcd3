"""Times attention alone: on a GPU in FP16 against PyTorch's, on a CPU in FP32 against onnxruntime's.

    python benchmarks/attention.py [--device cpu] [--only NAME ...] [--engines FOLDER]

Each model is a chain of attentions, spelt as PyTorch's exporter spells them. Outputs are checked before anything is
timed. The two take turns, and the speed-up is the median of the ratios within each round.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import stoker

LAYERS, ROUNDS = 4, 15


class Case(NamedTuple):
    batch: int
    heads: int
    groups: int
    queries: int
    keys: int
    size: int
    mask: str = ""


CASES = {
    "bert": Case(1, 12, 12, 128, 128, 64, "padding"),
    "bert_many": Case(64, 12, 12, 128, 128, 64, "padding"),
    "minilm": Case(1, 12, 12, 128, 128, 32, "padding"),
    "vit": Case(1, 12, 12, 197, 197, 64),
    "causal_2048": Case(1, 14, 2, 2048, 2048, 64, "causal"),
    "causal_8192": Case(1, 32, 8, 8192, 8192, 128, "causal"),
    "window_4096": Case(1, 8, 2, 4096, 4096, 128, "window"),
    "decode": Case(1, 32, 8, 1, 1024, 64),
    "head_40": Case(2, 8, 8, 4096, 4096, 40),
    "head_80": Case(2, 8, 8, 1024, 1024, 80),
    "head_160": Case(2, 8, 8, 1024, 1024, 160),
    "head_512": Case(1, 1, 1, 4096, 4096, 512),
}
MASKS = {
    "": "",
    "padding": "seen = Identity(kept)",
    "causal": "seen = LessOrEqual(column, row)",
    "window": "past = LessOrEqual(column, row)  near = Greater(column, far)  seen = And(past, near)",
}
WINDOW = 512


def model_and_feed(case, dtype):
    batch, heads, groups, queries, keys, size, mask = case
    random, row = np.random.default_rng(0), np.arange(queries)[:, None]
    feed = {"q0": (batch, heads, queries, size), "k": (batch, groups, keys, size), "v": (batch, groups, keys, size)}
    feed = {name: random.standard_normal(shape).astype(dtype) for name, shape in feed.items()}
    if mask == "padding":
        feed["kept"] = np.broadcast_to(np.arange(keys) < keys - 9, (batch, 1, 1, keys)).copy()
    lines = [f"{x}1 = Unsqueeze({x}, third)  {x}2 = Expand({x}1, spread)  {x}3 = Reshape({x}2, joined)" for x in "kv"]
    lines += ["t = Transpose<perm=[0,1,3,2]>(k3)", mask and f"{MASKS[mask]}  bias = Where(seen, zero, lowest)"]
    for n in range(LAYERS):
        lines += [f"p{n} = MatMul(q{n}, t)  s{n} = Mul(p{n}, scale)"]
        lines += [f"m{n} = Add(s{n}, bias)" if mask else f"m{n} = Identity(s{n})"]
        lines += [f"w{n} = Softmax(m{n})  a{n} = MatMul(w{n}, v3)  q{n + 1} = Add(a{n}, q{n})"]
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g () => (q{LAYERS}) {{{" ".join(lines)}}}'
    )
    for name, x in feed.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, x.shape))
    constants = {
        "third": [2],
        "spread": [batch, groups, heads // groups, keys, size],
        "joined": [batch, heads, keys, size],
    }
    constants |= {"column": np.arange(keys), "row": row, "far": row - WINDOW}
    constants |= {"zero": dtype(0), "lowest": np.finfo(dtype).min, "scale": dtype(size**-0.5)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model, feed


def on_cpu(case, model, feed, engine):
    """For Stoker and then its peer: a function that runs it and gives the milliseconds, and its output."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def timed(call):
        start = time.perf_counter()
        call()
        return 1e3 * (time.perf_counter() - start)

    calls = (lambda: engine.run(feed)[f"q{LAYERS}"]), (lambda: session.run(None, feed)[0])
    return [(lambda call=call: timed(call), call()) for call in calls]


def on_gpu(case, model, feed, engine):
    import torch

    tensors = {name: torch.from_numpy(x).cuda() for name, x in feed.items()}
    tensors[f"q{LAYERS}"] = torch.empty_like(tensors["q0"])
    context, graph, mask = engine.create_context(), torch.cuda.CUDAGraph(), tensors.get("kept")
    for name, tensor in tensors.items():
        context.set_address(name, tensor.data_ptr())
    if case.mask == "window":
        mask = torch.ones(case.queries, case.keys, dtype=torch.bool, device="cuda").tril().triu(1 - WINDOW)

    def peer(q=tensors["q0"]):
        options = {"is_causal": case.mask == "causal", "enable_gqa": case.groups < case.heads}
        for _ in range(LAYERS):
            q = q + torch.nn.functional.scaled_dot_product_attention(q, tensors["k"], tensors["v"], mask, **options)
        return q

    def timed(call, count=5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / count

    wanted = peer().cpu().numpy()
    with torch.cuda.graph(graph):
        peer()
    timed(lambda: context.enqueue(0))
    ours = tensors[f"q{LAYERS}"].cpu().numpy()
    return [(lambda: timed(lambda: context.enqueue(0)), ours), (lambda: (tensors, timed(graph.replay))[1], wanted)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--engines", type=Path, help="keep the engines here, and use those that are here")
    parser.add_argument("--build-only", action="store_true")
    options = parser.parse_args()
    is_gpu = options.device == "cuda"
    for name in options.only:
        model, feed = model_and_feed(CASES[name], np.float16 if is_gpu else np.float32)
        path = options.engines and options.engines / f"{name}.engine"
        if path and path.exists():
            engine = stoker.load(path)
        else:
            engine = stoker.build(model, device=options.device, precision="fp16" if is_gpu else "fp32")
            if path:
                engine.save(path)
        if options.build_only:
            continue
        (ours, got), (peer, wanted) = (on_gpu if is_gpu else on_cpu)(CASES[name], model, feed, engine)
        error = np.linalg.norm((got - wanted).astype(np.float32)) / np.linalg.norm(wanted.astype(np.float32))
        assert error < (2e-2 if is_gpu else 1e-3), f"{name} is off by {error}"
        rounds = [(ours(), peer()) for _ in range(ROUNDS)]
        own, other = (statistics.median(each) / LAYERS for each in zip(*rounds, strict=True))
        speed_up, tactics = statistics.median(b / a for a, b in rounds), {layer["tactic"] for layer in engine.layers}
        print(
            f"{name:12} {own:9.4f} ms a layer, peer {other:9.4f}, speed-up {speed_up:5.2f}  {sorted(tactics)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
