"""Terms of relative position, as DeBERTa's export spells them."""

import numpy as np
import pytest

from tests.support.onnx_models import assert_matches, floats, parse

TEXT = """(float[N, 2, 6, 8] q, float[N, 2, 9, 8] k) => (y) {
    batch = Shape<end = 1>(q)  repeats = Concat<axis = 0>(batch, ones)  every = Tile(positions, repeats)
    queries = Reshape(q, rows_6)  keys = Reshape(k, rows_9)  turned = Transpose<perm = [0, 2, 1]>(keys)
    count = Shape<end = 1>(queries)  shape = Concat<axis = 0>(count, ones)  indices = Expand(table, shape)
    by_distance = MatMul(queries, every)  term = GatherElements<axis = 2>(by_distance, indices)
    products = MatMul(queries, turned)  scores = Add(products, term)  weights = Softmax(scores)
    y = MatMul(weights, keys)
}"""
DISTANCES = np.subtract.outer(range(6), range(9))


@pytest.mark.parametrize(
    ("table", "is_toeplitz"), [(np.clip(DISTANCES // 2, -3, 2), True), (DISTANCES**2 * np.arange(9) % 5, False)]
)
def test_a_lookup_by_distance_moves_into_the_weights(device, table, is_toeplitz):
    shapes = {"ones": [1, 1], "rows_6": [-1, 6, 8], "rows_9": [-1, 9, 8]}
    model = parse(TEXT, positions=floats(2, 8, 5), table=table[None], **shapes)
    engine = assert_matches(model, {"q": floats(3, 2, 6, 8), "k": floats(3, 2, 9, 8)}, device=device)
    assert ([layer["kind"] for layer in engine.layers] == ["MatMul", "Attention"]) == is_toeplitz


@pytest.mark.parametrize(("op", "is_toeplitz"), [("Sub", True), ("Add", False)])
def test_so_does_one_that_is_computed_for_a_free_length(op, is_toeplitz):
    model = parse(
        f"""(float[1, S, 8] q) => (y) {{
            shape = Shape(q)  length = Gather(shape, one)  at = Range(zero, length, one)  down = Unsqueeze(at, axes)
            distance = {op}(down, at)  real = Cast<to = 1>(distance)  bent = Atan(real)  bucket = Cast<to = 7>(bent)
            by_distance = MatMul(q, positions)  term = GatherElements<axis = 2>(by_distance, bucket)
            turned = Transpose<perm = [0, 2, 1]>(q)  products = MatMul(q, turned)  scores = Add(products, term)
            weights = Softmax(scores)  y = MatMul(weights, q)
        }}""",
        positions=floats(8, 5),
        zero=0,
        one=1,
        axes=[0, 2],
    )
    engine = assert_matches(model, *({"q": floats(1, length, 8)} for length in (1, 8, 9, 30)))
    stored = [tensor["shape"] for layer in engine.layers for tensor in layer["outputs"]]
    assert ([1, "S", "S"] not in stored) == is_toeplitz
