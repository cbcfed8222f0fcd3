"""Building for other machines, on one that has no GPU."""

import json
import re

import onnx
import pytest

import stoker
import stoker.tensorrt as trt
from stoker.runtime.engine_file import EngineFile
from stoker.targets.cuda.target import CudaTarget
from tests.cases import write_case
from tests.support.boards import BOARDS, check_kernels, ptx_kernels
from tests.support.command import command
from tests.support.emulated_gpu import emulate_gpu
from tests.support.onnx_models import assert_matches, assert_same, floats, parse, reference

MODEL = parse("(float[1,16,24,24] x) => (y) { c = Conv(x, w)  y = Softmax<axis=1>(c) }", w=floats(32, 16, 3, 3) / 12)


def dense_on_orin(dtype, precision):
    weights = {"w": (floats(768, 2304) / 28).astype(dtype), "b": floats(2304).astype(dtype)}
    text = f"({dtype.removesuffix('32')}[N,S,768] x) => (y) {{ m = MatMul(x, w)  y = Add(m, b) }}"
    options = {"precision": precision, "device": "cuda", "optimization_level": 0, "cache": False}
    return stoker.build(parse(text, **weights), target="jetson-orin", **options)


@pytest.mark.parametrize("board", BOARDS)
def test_a_boards_kernels_suit_its_oldest_driver(board, tmp_path):
    write_case("keras_dynamic_batch", tmp_path)
    engine = stoker.build(tmp_path / "model.onnx", target=board, precision="fp16", device="cuda", optimization_level=0)
    assert check_kernels(engine, board, tmp_path) > 0


@pytest.mark.parametrize(("dtype", "precision"), [("float16", "fp16"), ("float32", "fp32")])
def test_the_kernels_for_large_batches_and_for_any_size_do_not_spill(dtype, precision, tmp_path):
    assert check_kernels(dense_on_orin(dtype, precision), "jetson-orin", tmp_path) >= 2


def test_only_the_kernel_for_any_size_may_take_every_register():
    kernels = ptx_kernels(dense_on_orin("float16", "fp16"))
    assert [b".maxnreg 255" in each.ptx for each in kernels if b"mma.sync" in each.ptx] == [False, False, True]


def test_a_favourite_for_large_batches_that_spills_gives_way(monkeypatch):
    usual, large, resort = dense_on_orin("float16", "fp16").layers[0]["tactics"]
    monkeypatch.setattr(CudaTarget, "revised_cost", lambda _, each, __: each.cost * (4 if each.name == large else 1))
    first, other, last = dense_on_orin("float16", "fp16").layers[0]["tactics"]
    assert (first, last) == (usual, resort) and other != large


def test_a_board_gets_gpu_code_a_cpu_to_fall_back_on_and_runners_up(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    path = tmp_path / "m.engine"
    status, out, err = command(
        "build", tmp_path / "m.onnx", "-o", path, "--target", "jetson-nano", "--precision", "fp16"
    )
    assert re.search(
        r"On jetson-nano it needs [\d.]+ [KM]iB of the board's 4(\.0*)? GiB .* for weights", " ".join(out.split())
    )
    assert (status, "never run on such a board" in err) == (0, True)
    gpu, cpu = json.loads(command("inspect", path, "--json").out)["targets"]
    assert (gpu["architecture"], gpu["machine"], cpu["architecture"]) == ("sm_53", "aarch64", "cortex-a57")
    assert any(layer["runners_up"] for layer in gpu["layers"])
    assert {layer["precision"] for layer in cpu["layers"]} == {"fp32"}
    assert "sm_53" in command("inspect", path).out


def test_one_file_holds_several_targets_and_the_one_that_fits_runs():
    engine = stoker.build(MODEL, target=["aarch64", "x86-64"], optimization_level=0)
    assert [target["architecture"] for target in engine.header["targets"]] == ["aarch64", "x86-64"]
    feed = {"x": floats(1, 16, 24, 24)}
    assert_same(engine.run(feed), reference(MODEL)(feed))


def test_an_engine_for_elsewhere_says_why_it_does_not_run_and_loads_by_regenerating():
    engine, feed = stoker.build(MODEL, target="sm_53,carmel", optimization_level=0), {"x": floats(1, 16, 24, 24)}
    with pytest.raises(stoker.EngineFileError, match="needs an aarch64 processor"):
        engine.run(feed)
    assert_same(stoker.load(engine.serialize(), device="cpu").run(feed), reference(MODEL)(feed))


def test_the_environment_sets_the_target_of_a_tensorrt_script(monkeypatch):
    monkeypatch.setenv("STOKER_TARGET", "aarch64")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network()
    assert trt.OnnxParser(network, logger).parse(MODEL.SerializeToString())
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    assert [target["architecture"] for target in EngineFile(bytes(plan)).header["targets"]] == ["aarch64"]


def test_an_unknown_target_lists_the_choices():
    with pytest.raises(stoker.OptionError, match=r"Did you mean 'jetson-orin'.*sm_80"):
        stoker.build(MODEL, target="jetson-orion")


@pytest.mark.parametrize("target", ["jetson-orin-nano", "jetson-thor", "sm_60", "sm_103", "sm_121"])
def test_boards_go_by_the_names_that_they_are_sold_under_and_new_gpus_use_tensor_cores(target, tmp_path):
    pytest.importorskip("triton")
    model = parse("(float[64,64] x) => (y) { t = Tanh(x)  y = MatMul(t, w) }", w=floats(64, 64))
    stoker.build(model, target=target, device="cuda", precision="fp16", optimization_level=0, dump_kernels=tmp_path)
    assert any("mma" in path.read_text() for path in tmp_path.glob("*.ptx")) == (target != "sm_60")


def test_a_gpu_that_is_newer_than_any_known_runs_older_ptx(monkeypatch, caplog):
    pytest.importorskip("triton")
    emulate_gpu(monkeypatch, sm=130)
    engine = assert_matches(parse("(float[8] x) => (y) { y = Tanh(x) }"), {"x": floats(8)}, device="cuda")
    assert engine.header["targets"][0]["architecture"] == "sm_86" and "sm_130" in caplog.text
