"""No family of models has only the fallback in any precision, and a layer that does have a cliff is named."""

import dataclasses
import json
import logging

import numpy as np
import onnx
import pytest

from stoker.compiler.options import BuildOptions
from stoker.compiler.precision import compile_in_precision
from stoker.compiler.processors import processors_for
from stoker.ir.primitives import Attention, Conv, MatMul
from stoker.loops.kernels import THREADS
from stoker.loops.regions import Region
from stoker.loops.steps import Repeat
from stoker.onnx.importer import import_model
from stoker.onnx.reading import read_model
from stoker.optimize.precision import choose_widths
from stoker.optimize.rules import simplify
from stoker.optimize.schedule import expand_composites, schedule
from stoker.targets.cpu.bench import CpuBench
from stoker.targets.cpu.target import CpuTarget
from stoker.tune.cache import TimingCache
from stoker.tune.choosing import Chooser, Tuning
from stoker.tune.progress import Progress
from tests.cases.families import FAMILIES
from tests.cases.net import Net
from tests.support.command import command
from tests.support.onnx_models import build, floats, parse

TARGETS = {
    "fp32": ["sm_90", "x86-64-v3"],
    "tf32": ["sm_90"],
    "fp16": ["sm_90", "sm_75"],
    "bf16": ["sm_86"],
    "int8": ["sm_87", "aarch64"],
    "fp8": ["sm_90"],
}


def only_the_fallback(source, options, processors):
    """In place of a build: the products that are offered nothing better, with no workspace. Nothing is compiled."""
    model, hints, found = import_model(source, {}), {THREADS: 2}, []
    graph = expand_composites(simplify(model.graph, has_float8=options.precision == "fp8"))
    for target in (each.target for each in processors):
        narrowed, widths = choose_widths(graph, options.precision, target.device)
        program = schedule(dataclasses.replace(model, graph=narrowed), hints, widths)
        assert not any(isinstance(step, Repeat) for step in program.steps)
        chooser = Chooser(program, target, Tuning(TimingCache(), Progress(), workspace=0))
        regions = [step for step in program.steps if isinstance(step, Region)]
        products = [each for each in regions if isinstance(each.anchor, MatMul | Conv | Attention)]
        assert products
        for region in products:
            if all(each.is_fallback or each.guard.condition == 0 for each in chooser.offered((region,), 0).values()):
                found.append(f"{region.name} in {options.precision} for {target.architecture}")
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_has_only_the_fallback(family):
    pytest.importorskip("triton")
    g = Net(np.random.default_rng(0), 20)
    g.output("y", FAMILIES[family](g), None)
    model = onnx.helper.make_model(g.graph(family), opset_imports=[onnx.helper.make_opsetid("", 20)])
    for precision, targets in TARGETS.items():
        options = BuildOptions(precision=precision, target=targets, made_up_range=4.0)
        assert compile_in_precision(read_model(model), options, processors_for(options), only_the_fallback) == []


def test_a_heavy_fallback_is_named_in_the_log_and_by_inspect(tmp_path, caplog):
    model = parse("(double[128, 128] x, double[128, 128] w) => (y) { [wide] y = MatMul(x, w) }")
    build(model).save(path := tmp_path / "wide.engine")
    said = "The layer wide runs in the slow fallback 'loops', as no kernel takes a MatMul of float64[128, 128] by"
    assert said in caplog.text and "float32" in caplog.text
    assert said in " ".join(command("inspect", path).out.split())
    assert "fallback" in json.loads(command("inspect", path, "--json").out)["layers"][0]["cliff"]


MODEL = parse("(float[256, 1024] x) => (y) { [thin] y = MatMul(x, w) }", w=floats(1024, 8))


def test_a_fallback_after_wrong_kernels_says_so(monkeypatch):
    def idle(target, region, hints, offered=CpuTarget.candidates):
        best = next(iter(offered(target, region, hints)))
        return [dataclasses.replace(best, name=name, launches=list) for name in ("one", "other")]

    monkeypatch.setattr(CpuTarget, "candidates", idle)
    (layer,) = build(MODEL, optimization_level=1).layers
    assert "2 tactics were passed over (it failed the check of its results)" in layer["cliff"]


@pytest.mark.parametrize(("seconds", "is_named"), [(1e-4, False), (0.1, True)])
def test_a_layer_far_from_its_roofline_is_named_with_the_cause(monkeypatch, caplog, seconds, is_named):
    def twins(target, region, hints, offered=CpuTarget.candidates):
        best = next(iter(offered(target, region, hints)))
        return [best, dataclasses.replace(best, name="twin")]

    monkeypatch.setattr(CpuTarget, "candidates", twins)
    monkeypatch.setattr(CpuBench, "time", lambda self, contenders: [seconds] * len(contenders))
    with caplog.at_level(logging.INFO, "stoker"):
        (layer,) = build(MODEL, optimization_level=1).layers
    assert ("cliff" in layer) == ("of its roofline, as its 8 output channels" in caplog.text) == is_named
