import json

import onnx
import pytest
import typer
from typer.testing import CliRunner

from stoker.cli.dla import dla
from stoker.errors import ModelError, OptionError
from tests.support.dla import model_of

FIXED = ("--shape", "x=1x4x8x8")


@pytest.fixture
def run(tmp_path):
    body = "conv = Conv(x, w) erf = Erf(conv) relu = Relu(erf) y = Tanh(relu)"
    onnx.save(model_of(("batch", 4, 8, 8), body, w=(4, 4, 3, 3)), tmp_path / "model.onnx")
    app = typer.Typer()
    app.command()(dla)
    return lambda *words: CliRunner().invoke(app, [str(tmp_path / "model.onnx"), *words], catch_exceptions=False)


def test_json_is_one_document_with_a_row_for_each_node(run, tmp_path):
    document = json.loads(run(*FIXED, "--json", "--export", str(tmp_path / "out")).stdout)
    assert document["subgraphs"] == 1
    assert [(layer["name"], layer["op"], layer["device"]) for layer in document["layers"]] == [
        ("conv", "Conv", "DLA"),
        ("erf", "Erf", "GPU"),
        ("relu", "Relu", "GPU"),
        ("y", "Tanh", "GPU"),
    ]
    assert [tensor["bytes"] for tensor in document["loadables"][0]["outputs"]] == [4 * 6 * 6 * 2]


def test_the_report_gives_causes_before_followers_and_labels_its_claims(run):
    text = run(*FIXED).stdout
    assert text.index("erf (Erf)") < text.index("2 layer(s) that only follow")
    for words in ("Nothing was run on a DLA", "Estimate:", "slower than the GPU"):
        assert words in text


def test_dynamic_shapes_come_first(run):
    result = run()
    assert result.exit_code == 0
    assert result.stdout.startswith("Dynamic shapes: input 'x'")
    assert "--shape x=Nx4x8x8" in result.stdout


def test_layers_are_pinned_by_pattern(run):
    layers = json.loads(run(*FIXED, "--json", "--place", "co*=GPU").stdout)["layers"]
    assert (layers[0]["device"], layers[0]["reason"]) == ("GPU", "pinned to the GPU")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--precision", "fp32"), "fp16, int8"),
        (("--target", "jetson-orion"), "unknown target .*jetson-xavier,.*jetson-orin,"),
        (("--target", "jetson-orin-nano"), "has no DLA.*jetson-xavier,.*jetson-orin,"),
        (("--tensorrt", "7.1"), r"7\.1 \(jetson-xavier\)"),
        (("--shape", "image=1x4x8x8"), "Its inputs are: x"),
        (("--shape", "x=1x5x8x8"), "does not fit"),
        (("--place", "conv=CPU"), "DLA, GPU"),
    ],
)
def test_a_wrong_option_lists_the_choices(run, words, message):
    with pytest.raises(OptionError, match=message):
        run(*words)


@pytest.mark.parametrize("shape", ["x", "x=1x0x8x8", "x=1x4x8x8/2x4x8x8/4x4x8x8"])
def test_a_malformed_shape_is_a_usage_error(run, shape):
    assert run("--shape", shape).exit_code == 2


def test_export_never_overwrites_the_model(run, tmp_path):
    with pytest.raises(OptionError, match="overwrite"):
        run(*FIXED, "--export", str(tmp_path))


def test_a_file_that_is_no_model_is_an_error(run, tmp_path):
    (tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(ModelError):
        run()
