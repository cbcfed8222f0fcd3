"""A normalisation that a residual computes again, so that only its bytes are stored."""

import numpy as np
import pytest

from stoker.optimize import rematerialization
from tests.support.onnx_models import assert_matches, floats, parse

BLOCK = """(float[N,T,16] x) => (y{more}) {{
    a = MatMul(x, w)  n = LayerNormalization(a, gain, bias)
    q = QuantizeLinear(n, step, zero)  d = DequantizeLinear(q, step, zero)  u = DequantizeLinear(codes, tiny)
    m = MatMul(d, u)  y = Add(m, n)  {others} }}"""
ARRAYS = {
    "w": floats(16, 40),
    "gain": floats(40, seed=1),
    "bias": floats(40, seed=2),
    "step": np.float32(0.05),
    "zero": np.int8(0),
    "tiny": np.float32(1e-5),
    "codes": (40 * floats(40, 40, seed=3)).clip(-127, 127).astype(np.int8),
}


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(
    ("more", "others", "is_stored"),
    [("", "", False), (", n", "", True), (", z", "z = MatMul(n, codes_as_floats)", True)],
    ids=["a residual", "an output too", "an operand too"],
)
def test_only_a_residual_normalises_again(monkeypatch, more, others, is_stored):
    monkeypatch.setattr(rematerialization, "_FEWEST_ELEMENTS", 0)
    made, plain = [], rematerialization.laid_out
    monkeypatch.setattr(rematerialization, "laid_out", lambda *given: made.append(given) or plain(*given))
    model = parse(BLOCK.format(more=more, others=others), codes_as_floats=floats(40, 8), **ARRAYS)
    feeds = [{"x": floats(*shape) + 3} for shape in ((2, 9, 16), (1, 1, 16), (3, 0, 16))]
    assert_matches(model, *feeds, device="cuda", shapes={"x": ((1, 0, 16), (2, 9, 16), (4, 16, 16))})
    assert len(made) == (0 if is_stored else 2)
