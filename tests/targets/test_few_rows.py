"""The kernels of a decoder's step: GEMVs with a norm and a gate, and attention for a few queries."""

import numpy as np
import onnx
import pytest

from stoker.targets.cuda.gemm import gemv
from tests.support import decoders
from tests.support.onnx_models import assert_matches, assert_same, build, floats, parse

GATED = """n = {norm}Normalization(x, gain)  g = MatMul(n, a)  s = Sigmoid(g)  t = Mul(g, s)  u = MatMul(n, b)
    p = Mul(t, u)  d = MatMul(p, c)  y = Add(x, d)"""


@pytest.mark.parametrize(("norm", "precision", "tolerance"), [("Layer", "fp32", 1e-5), ("RMS", "fp16", 2e-2)])
def test_a_gated_block_of_one_row_is_two_gemvs(cuda, monkeypatch, norm, precision, tolerance):
    monkeypatch.setattr(gemv, "_FEWEST_WEIGHTS", 0)
    weights = {"a": floats(52, 300) / 7, "b": floats(52, 300, seed=1) / 7, "c": floats(300, 52) / 17}
    model = parse(f"(float[1,1,52] x) => (y) {{ {GATED.format(norm=norm)} }}", 23, gain=floats(52), **weights)
    engine = assert_matches(model, {"x": floats(1, 1, 52)}, tolerance=tolerance, device="cuda", precision=precision)
    assert [(x["kind"], x["tactic"][:4]) for x in engine.layers] == [("Reduce + MatMul", "gemv"), ("MatMul", "gemv")]


def test_encoded_weights_are_merged_and_serve_more_rows_than_were_hinted(device):
    codes = {
        f"q{name}": np.random.default_rng(at).integers(-128, 128, (64, 64), np.int8) for at, name in enumerate("abc")
    }
    decoded = "".join(f"{name} = DequantizeLinear<axis=0, block_size=32>(q{name}, scale) " for name in "abc")
    model = parse(
        f"(float[M,64] x) => (y) {{ {decoded} {GATED.format(norm='RMS')} }}",
        23,
        gain=floats(64),
        scale=floats(2, 64) / 500,
        **codes,
    )
    engine = assert_matches(model, *({"x": floats(rows, 64)} for rows in (1, 3, 21)), device=device)
    assert sum("MatMul" in layer["kind"] for layer in engine.layers) == 2


def test_weights_that_fit_16_bits_stay_so_for_a_cpus_gemv():
    model = parse(
        "(float[M,300] x) => (y) { y = MatMul(x, w) }", w=floats(300, 230).astype(np.float16).astype(np.float32)
    )
    engine = assert_matches(model, *({"x": floats(rows, 300)} for rows in (1, 40)), tolerance=1e-5)
    assert "decoding" in engine.layers[0]["tactic"]


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "target"), [(4, 32, False, None), (4, 16, True, "x86-64-v3"), (2, 64, True, None)]
)
def test_accuracy_level_4_multiplies_in_bytes(bits, block, zeros, target):
    random, (depth, width) = np.random.default_rng(0), (128, 75)
    codes, points = random.integers(0, 2**bits, (width, depth)), random.integers(0, 2**bits, (width, 8))

    def packed(x):
        return sum(x[:, at :: 8 // bits] << at * bits for at in range(8 // bits)).astype(np.uint8)

    arrays = {"q": packed(codes).reshape(width, depth // block, -1), "s": floats(width, depth // block)}
    arrays |= {"z": packed(points)[:, : -(-depth // block * bits // 8)]} if zeros else {}
    attributes = f"K={depth}, N={width}, bits={bits}, block_size={block}, accuracy_level=4"
    model = parse(
        f"(float[M,{depth}] x) => (y) {{ y = com.microsoft.MatMulNBits<{attributes}>(x, {','.join(arrays)}) }}",
        **arrays,
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    zero = points[:, : depth // block].repeat(block, 1) if zeros else 2 ** (bits - 1)
    weights, engine = (codes - zero) * arrays["s"].repeat(block, 1), build(model, target=target)
    if "int8" not in engine.layers[0]["tactic"]:
        pytest.skip("this processor does not multiply bytes")
    for rows in (1, 3, 21, 0):
        # Bytes hold these exactly, since every block reaches 127.
        x = random.integers(-127, 128, (rows, depth)).astype(np.float32)
        x[:, ::16], x[-1:] = 127, 0 if rows > 1 else x[-1:]
        assert_same(engine.run({"x": x}), {"y": (x @ weights.T).astype(np.float32)}, 1e-5)
    for special in (np.nan, np.inf):
        y = engine.run({"x": np.where(np.arange(2 * depth).reshape(2, depth) == 5, special, 1).astype(np.float32)})["y"]
        assert np.isfinite(y).any(1).tolist() == [False, True]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-2)])
def test_few_queries_attend_to_the_keys_within_a_length(device, precision, tolerance):
    text = """(float[2,4,S,24] q, float[2,2,150,24] k, float[2,2,150,40] v, int64[2] lengths) => (y) {
        y = Attention(q, k, v, , , , lengths) }"""
    engine = build(
        parse(text, 24), device=device, precision=precision, shapes={"q": [(2, 4, n, 24) for n in (1, 1, 9)]}
    )
    assert device == "cpu" or "split-kv" in engine.layers[-1]["tactic"]
    for queries, lengths in ((1, [150, 37]), (3, [1, 129]), (9, [20, 5])):
        q, k, v = floats(2, 4, queries, 24), floats(2, 2, 150, 24), floats(2, 2, 150, 40)
        expected = np.empty((2, 4, queries, 40), np.float32)
        for at, length in enumerate(lengths):
            k[at, :, length:] = v[at, :, length:] = np.nan
            weights = np.exp(q[at].astype(float) @ k[at, :, :length].repeat(2, 0).swapaxes(1, 2) / 24**0.5)
            expected[at] = weights / weights.sum(2, keepdims=True) @ v[at, :, :length].repeat(2, 0)
        assert_same(engine.run({"q": q, "k": k, "v": v, "lengths": np.array(lengths)}), {"y": expected}, tolerance)


@pytest.mark.parametrize("spelling", ["concat", "group_query"])
def test_a_steps_writes_to_the_cache_share_a_launch(cuda, spelling):
    engine = build(decoders.decoder(spelling), device="cuda", state="auto")
    shared = [layer for layer in engine.layers if "side by side" in layer["tactic"]]
    assert [layer["kernels"] for layer in shared] == [1]
