"""Loops that run as one kernel: which do, and that each target's tactics give what the Loop means."""

import contextlib
import dataclasses
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from stoker.ir import control, functions, shaping
from stoker.ir.evaluate import evaluate
from stoker.ir.sizes import Symbol
from stoker.ir.trace import constant
from stoker.loops.steps import Repeat
from stoker.onnx.ops.control import slice_at
from stoker.targets.cpu.gemm import microkernel
from stoker.targets.cpu.gemm.microkernel import Tile
from tests.support import gpu_templates, templates
from tests.support.onnx_models import assert_matches, assert_same, floats, parse, reference

STEPS, ROWS = Symbol("steps", 0, 1000), Symbol("rows", 0, 1000)


def gated(x, mixes=lambda state: state):
    """Two GEMMs a step, of two gates and of one, for `x[steps, groups, rows, columns]`."""
    _, groups, _, width = x.shape
    first, second = (constant(templates.random((groups, width, gates * width)) / width) for gates in (2, 1))

    def step(count, carried):
        (state,), own = carried, slice_at(x, count)
        sums = functions.sigmoid(functions.matmul(state, first))
        keep, reset = (shaping.narrow(sums, 2, at, width) for at in (0, width))
        state = keep * mixes(state) + functions.tanh(own + functions.matmul(reset * state, second))
        return control.Round([state], [state])

    return control.loop(step, [shaping.full(x.shape[1:], 0.5, x.dtype)], limit=x.shape[0])[1]


def test_cpu_teams_give_the_same_bits_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(microkernel, "tiles_for", lambda kind, machine, *_: [Tile(kind, machine.lanes, 2, 3)])
    problem = templates.Problem(gated, [((STEPS.size, 2, ROWS.size, 150), np.float32)], {STEPS: 5, ROWS: 3})
    problem.check({STEPS: 5, ROWS: 3}, {STEPS: 2, ROWS: 50}, {STEPS: 0, ROWS: 1}, expect="in turn")


@pytest.mark.parametrize(("precision", "patterns"), [("fp16", [r"persistent \d"]), ("fp32", ["streamed gemv"])])
def test_gpu_tactics_need_no_second_block_to_be_running(cuda, precision, patterns):
    """The interpreter runs one block after another, so the first has to take over from all the others."""
    problem = gpu_templates.Problem(gated, (STEPS, 2, ROWS, 6), precision=precision, hints={STEPS: 2, ROWS: 16})
    problem.hints = {STEPS: 2, ROWS: 17 if precision == "fp16" else 2}
    problem.check(*patterns)


def test_blocks_that_run_together_give_the_bits_of_one_alone(cuda, monkeypatch):
    """Without a GPU, each block is a thread of the interpreter."""
    interpreter = pytest.importorskip("tests.support.interpreter")

    def side_by_side(kernel, arguments, grid, allowed, alone=interpreter.interpret):
        if kernel.kind != "recurrence":
            return alone(kernel, arguments, grid, allowed)
        with ThreadPoolExecutor(grid[0]) as pool:
            return list(pool.map(lambda _: alone(kernel, arguments, (1,), allowed), range(grid[0])))

    monkeypatch.setattr(interpreter, "interpret", side_by_side)
    monkeypatch.setattr(interpreter, "_lock", contextlib.nullcontext())
    problem, x = gpu_templates.Problem(gated, (2, 1, 3, 40)), templates.random((2, 1, 3, 40))
    *start, steps = problem.tactic("persistent 16x16").launches()
    assert steps.grid == (3,)
    results = [problem.run([*start, dataclasses.replace(steps, grid=(count,))], [x], {}) for count in (1, 2, 3)]
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0], evaluate(problem.graph, [x])[0].reshape(-1), atol=3e-3)


def test_a_nan_with_every_bit_set_is_not_taken_for_a_missing_element(cuda):
    x = np.ones((2, 1, 2, 4), np.float32)
    x.view(np.int32)[0, 0, 1, 2] = -1
    gpu_templates.Problem(gated, x.shape, precision="fp32").check("persistent", arrays=[x])


def test_the_oldest_gpus_take_the_kernel(tmp_path):
    triton = pytest.importorskip("triton")
    problem = gpu_templates.Problem(gated, (3, 1, 1, 4), sm=53, multiprocessors=1)
    (image,) = problem.target.compile([problem.tactic("streamed").launches()[-1].kernel]).images
    (tmp_path / "kernel.ptx").write_text(image.ptx)
    assembler = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    assert subprocess.run([assembler, "-arch", "sm_53", "kernel.ptx"], cwd=tmp_path).returncode == 0


def test_weights_that_are_stored_in_bytes_are_decoded_once():
    model = parse(
        "(float[3, 2, 4] x) => (y) { r = DequantizeLinear(bytes, scale)  y = GRU<hidden_size = 160>(x, w, r) }",
        w=floats(1, 480, 4),
        bytes=(floats(1, 480, 160) * 20).astype(np.int8),
        scale=np.float32(0.002),
    )
    assert [layer["kind"] for layer in assert_matches(model, {"x": floats(3, 2, 4)}).layers] == ["MatMul", "Loop"]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_state_that_crosses_rows_or_columns_stays_a_loop(axis):
    problem = templates.Problem(lambda x: gated(x, lambda h: shaping.flip(h, axis)), [((3, 2, 2, 4), np.float32)])
    assert any(isinstance(step, Repeat) for step in problem.program.steps)


@pytest.mark.parametrize(
    ("operator", "directions", "attributes"),
    [
        ("LSTM", 2, 'direction = "bidirectional", activations = ["Sigmoid", "Tanh", "Tanh", "Sigmoid", "Relu", "Elu"]'),
        ("GRU", 1, 'direction = "reverse"'),
    ],
)
def test_a_recurrent_layer_is_one_gemm_and_one_recurrence(build, operator, directions, attributes):
    gates, rest = (4, ", h, h, p") if operator == "LSTM" else (3, ", h")
    model = parse(
        f"""(float[3, N, 4] x, int32[N] lengths, float[{directions}, N, 5] h) => (float[] y, float[] last) {{
            y, last = {operator}<hidden_size = 5, {attributes}>(x, w, r, b, lengths{rest})
        }}""",
        w=floats(directions, gates * 5, 4),
        r=floats(directions, gates * 5, 5) / 2,
        b=floats(directions, gates * 10),
        p=floats(directions, 15),
    )
    engine = build(model)
    assert [layer["kind"] for layer in engine.layers if layer["kind"] != "Pointwise"] == ["MatMul", "Loop"]
    feed = {"x": floats(3, 2, 4), "lengths": np.int32([3, 1]), "h": floats(directions, 2, 5)}
    assert_same(engine.run(feed), reference(model)(feed))
