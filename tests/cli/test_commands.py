"""`stoker run`, `build` and `inspect`."""

import json

import numpy as np
import onnx
import pytest

from tests.support.command import command
from tests.support.onnx_models import floats, parse

TABLE, WEIGHTS = floats(11, 8), floats(8, 4)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "(int64[N,T] ids) => (y) { [embed] e = Gather(table, ids)  [dense] m = MatMul(e, w)  [act] y = Relu(m) }"
    onnx.save(parse(text, table=TABLE, w=WEIGHTS), "model.onnx")
    np.save("ids.npy", np.array([[3, 10]]))
    return "model.onnx"


def test_run_prints_the_outputs_of_the_given_input(model):
    status, out, _ = command("run", model, "--input", "ids=ids.npy", "--json")
    (output,) = json.loads(out)["outputs"]
    assert (status, output["shape"]) == (0, [1, 2, 4])
    np.testing.assert_allclose(output["first"], np.maximum(TABLE[[3, 10]] @ WEIGHTS, 0).ravel()[:6], atol=1e-5)


def test_the_table_of_commands_has_whole_summaries():
    out = command("--help").out
    assert "..." not in out.partition("Commands:")[2]
    assert "such as tritonclient." in " ".join(out.split())


def test_run_makes_up_ids_that_fit_their_table_and_says_so(model):
    status, out, err = command("run", model)
    assert status == 0
    assert "made up" in err
    assert "y: float32[1, 128, 4]" in out
    assert "Latency" in out


@pytest.mark.parametrize("shape", ["2x5", "2,5", "[2, 5]", "1x1/2x5/4x9"])
def test_shapes_are_read_as_people_type_them(model, shape):
    assert "y: float32[2, 5, 4]" in command("run", model, "--shape", f"ids={shape}").out


def test_a_built_engine_is_inspected_and_run(model):
    status, _, err = command("build", model, "-o", "out.engine", "--device", "CPU", "--verbose")
    assert status == 0
    assert "chose" in err
    text = command("inspect", "out.engine").out
    assert all(word in text for word in ("input ids: int64[N, T]", "dense + act", "MatMul", "Tactic", "arena"))
    layers = json.loads(command("inspect", "out.engine", "--profile", "--json").out)["layers"]
    assert all(layer["ms"] > 0 for layer in layers)
    assert "Share" in command("inspect", "out.engine", "--profile").out
    assert "y: float32[1, 2, 4]" in command("run", "out.engine", "--input", "ids.npy").out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run", "absent.onnx"], 1, "absent.onnx"),
        (["run", "ids.npy"], 1, "ids.npy"),
        (["run", "model.onnx", "--input", "idz=ids.npy"], 1, "Did you mean 'ids'"),
        (["run", "model.onnx", "--input", "ids=absent.npy"], 1, "absent.npy"),
        (["run", "model.onnx", "--input", "ids=model.onnx"], 1, "model.onnx"),
        (["run", "model.onnx", "--input", "ids.npy", "--shape", "ids=3x3"], 1, "'ids' has shape [1, 2]"),
        (["run", "model.onnx", "--shape", "ids=3xx"], 2, "NAME=1x3x224x224"),
        (["run", "model.onnx", "--precision", "fp61"], 2, "Did you mean"),
        (["build", "model.onnx", "-o", "model.onnx"], 1, "overwrite"),
        (["build", "model.onnx", "-o", "absent/model.engine"], 1, "absent/model.engine"),
        (["inspect", "model.onnx"], 1, "model.onnx"),
    ],
)
def test_a_mistake_gets_a_message_and_its_status(model, arguments, status, message):
    finished = command(*arguments)
    assert (finished.status, finished.out) == (status, "")
    assert message in finished.err
