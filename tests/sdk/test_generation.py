"""The C++ classes beside the Python ones that they are written from, and the command's refusals."""

import functools
import inspect

import pytest

import stoker.tensorrt as trt
from stoker.errors import OptionError
from stoker.sdk.adapters import ADAPTERS, Builder
from stoker.sdk.description import classes
from stoker.sdk.headers import building_headers
from stoker.sdk.writing import write_sdk
from stoker.tensorrt.adding import LayerAdder
from stoker.tensorrt.layer import LAYER_CLASSES, ILayer, Setting


def test_each_call_has_a_python_member_that_takes_its_arguments():
    builder = Builder(trt.Logger(), print)
    network = builder.create_network()
    x = network.add_input("x", trt.float32, (1, 1, 1, 1))
    attention = network.add_attention(x, x, x, trt.AttentionNormalizationOp.SOFTMAX, False)
    made = builder, network, builder.own_config, builder.create_optimization_profile(), attention
    instances = {type(each): each for each in made}
    for each in classes():
        for method in each.methods:
            *path, name = method.member.split(".")
            owner = functools.reduce(getattr, path, instances.get(each.python, each.python))
            member = ADAPTERS.get(name) or inspect.getattr_static(owner, name)
            if inspect.isfunction(member):
                inspect.signature(member).bind(None, *method.parameters)
            else:
                assert len(method.parameters) <= 1, method


def test_each_member_of_a_python_layer_is_in_cpp():
    reached = {each.python: {method.member for method in each.methods} for each in classes()}
    for kind in LAYER_CLASSES.values():
        own = {name for name in dir(kind) if not name.startswith("_")} - {"type", "op0", "op1"}
        assert own <= set().union(*(reached.get(base, ()) for base in kind.__mro__)), kind


def test_a_layer_added_to_python_appears_in_cpp(monkeypatch):
    class IWarpLayer(ILayer):
        num_turns = Setting(1)

    def add_warp(self, input: trt.ITensor, mode: trt.SampleMode, factor: float = 1):
        pass

    monkeypatch.setitem(LAYER_CLASSES, trt.LayerType.MOE, IWarpLayer)
    monkeypatch.setattr(LayerAdder, "add_warp", add_warp, raising=False)
    header = building_headers()["StokerBuilder.h"]
    assert "IWarpLayer* addWarp(ITensor& input, SampleMode mode, float factor) noexcept;" in header
    assert "void IWarpLayer::setNbTurns(int32_t value)" in header


def test_a_missing_compiler_and_anothers_files_are_refused(tmp_path):
    with pytest.raises(OptionError, match=r"cannot run 'absent\+\+'.*--compiler"):
        write_sdk(tmp_path / "sdk", (8, 6, 1), ["absent++"])
    with pytest.raises(OptionError, match="did not compile"):
        write_sdk(tmp_path / "sdk", (8, 6, 1), ["false"])
    assert not (tmp_path / "sdk").exists()
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "NvInfer.h").write_text("TensorRT's own")
    with pytest.raises(OptionError, match=r"would overwrite.*include/NvInfer\.h"):
        write_sdk(tmp_path, (8, 6, 1), ["absent++"])
