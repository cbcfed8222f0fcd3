"""`dump_kernels` writes each layer's kernels as text."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import stoker
from tests.support.onnx_models import floats, parse


def model(first="/head/fc 1"):
    proto = parse("(float[8,32] x) => (float[8,32] y) { h = MatMul(x, w) y = Softmax(h) }", w=floats(32, 32))
    proto.graph.node[0].name, proto.graph.node[1].name = first, "../../softmax"
    return proto


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_cpus_kernels_are_named_after_their_layers(tmp_path):
    engine = stoker.build(model(), device="cpu", dump_kernels=tmp_path)
    assert names(tmp_path) == ["000_head_fc_1.ll", "000_head_fc_1.s", "001_softmax.ll", "001_softmax.s", "kernels.tsv"]
    stem, symbol, tactic, layer = (tmp_path / "kernels.tsv").read_text().splitlines()[0].split("\t")
    assert (tactic, layer) == (engine.layers[0]["tactic"], "/head/fc 1")
    assert f"{symbol}:" in (tmp_path / f"{stem}.s").read_text() and symbol in (tmp_path / f"{stem}.ll").read_text()
    plain = stoker.build(model(), device="cpu")
    np.testing.assert_array_equal(engine.run({"x": floats(8, 32)})["y"], plain.run({"x": floats(8, 32)})["y"])


def test_perf_is_told_each_kernels_name_and_lines(tmp_path):
    stoker.build(model(), device="cpu", dump_kernels=tmp_path).save(tmp_path / "model.engine")
    script = "import sys, stoker; stoker.load(sys.argv[1])"
    environment = {**os.environ, "STOKER_JITDUMP": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.engine"], env=environment, check=True)
    (dump,), source = (path.read_bytes() for path in tmp_path.glob("jit-*.dump")), tmp_path / "001_softmax.ll"
    symbol = (tmp_path / "kernels.tsv").read_text().splitlines()[1].split("\t")[1]
    assert dump.startswith(b"DTiJ") and symbol.encode() in dump
    numbers = re.findall(b"(....)\0{4}" + re.escape(bytes(source)), dump, re.DOTALL)
    lines = [source.read_text().splitlines()[int.from_bytes(number, "little") - 1] for number in numbers]
    assert any(line.startswith("store") for line in lines) and not any(line.endswith(":") for line in lines)


def test_a_later_dump_replaces_an_earlier_one_and_nothing_else(tmp_path):
    (tmp_path / "000_mine.s").write_text("mine")
    for name in ("old", "new"):
        stoker.build(model(name), device="cpu", dump_kernels=tmp_path)
    assert [name for name in names(tmp_path) if name.startswith("000")] == ["000_mine.s", "000_new.ll", "000_new.s"]


@pytest.mark.filterwarnings("ignore:the engine runs on the CPU")
def test_ptx_points_at_the_lines_of_the_dumped_source(tmp_path):
    pytest.importorskip("triton")
    proto = parse("(float[64] x) => (float[64] y) { [bend] y = Tanh(x) }")
    engine = stoker.build(proto, target=["sm_80", "x86-64-v3"], dump_kernels=tmp_path)
    source, ptx = (tmp_path / "sm_80" / f"000_bend{suffix}" for suffix in (".py", ".ptx"))
    (number,) = re.findall(rf'\.file\s+(\d+) "{re.escape(str(source))}"', ptx.read_text())
    lines = source.read_text().splitlines()
    assert any("tl.store" in lines[int(line) - 1] for line in re.findall(rf"\.loc\s+{number} (\d+)", ptx.read_text()))
    assert str(source).encode() in engine.serialize() and (tmp_path / "x86-64-v3" / "000_bend.s").exists()


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(stoker.StokerError, match="taken"):
        stoker.build(model(), device="cpu", dump_kernels=tmp_path / "taken")
