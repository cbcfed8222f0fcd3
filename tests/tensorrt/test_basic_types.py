"""Enumerations, shapes, weights, loggers and build settings behave as scripts expect."""

import re

import numpy as np
import pytest

import stoker.tensorrt as trt
from stoker.runtime.tensorrt.logger import report


def test_enumerations_act_as_pybind_ones():
    assert trt.float32 and int(trt.float32) == 0 and trt.float32 != trt.BuilderFlag.FP16
    assert (str(trt.float32), repr(trt.float32)) == ("DataType.FLOAT", "<DataType.FLOAT: 0>")
    assert 1 << trt.BuilderFlag.BF16 == 1 << 17
    assert trt.Logger.ERROR <= trt.ILogger.Severity.WARNING
    assert [int(trt.LayerType[name]) for name in ("PLUGIN", "SELECT", "DYNAMIC_QUANTIZE")] == [10, 30, 50]


def test_data_types():
    assert trt.nptype(trt.bool) is np.bool_
    assert (trt.int4.itemsize, trt.bfloat16.itemsize) == (0.5, 2)
    with pytest.raises(TypeError):
        trt.nptype(trt.bfloat16)


def test_dims():
    dims = trt.Dims([1, 3, 5])
    dims[0] = -1
    assert dims == (-1, 3, 5) and dims[1:] == (3, 5) and str(dims) == "(-1, 3, 5)" and trt.volume(dims) == -15
    assert np.empty(trt.DimsHW(w=3, h=2)).shape == (2, 3)
    with pytest.raises(ValueError):
        trt.Dims(range(9))


def test_weights_view_the_callers_memory():
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    for weights in (trt.Weights(array), trt.Weights(trt.float32, array.ctypes.data, 6)):
        assert np.shares_memory(weights.numpy(), array) and weights.nbytes == 24
    for wrong in (array.T, array.astype(np.float64)):
        with pytest.raises(ValueError):
            trt.Weights(wrong)


def test_logger_filters_and_survives_a_broken_subclass(capsys):
    logger = trt.Logger()
    logger.log(trt.Logger.INFO, "quiet")
    logger.log(trt.Logger.WARNING, "loud")
    report(trt.ILogger(), trt.Logger.ERROR, "lost")
    printed = capsys.readouterr()
    assert re.fullmatch(r"\[\d\d/\d\d/\d{4}-[\d:]{8}\] \[TRT\] \[W\] loud\n", printed.out)
    assert printed.err.startswith("[ERROR] Exception caught in log()")


def test_profile_refuses_inconsistent_shapes():
    profile = trt.IOptimizationProfile()
    profile.set_shape("x", (1, 3), (2, 3), (4, 3))
    assert (profile.get_shape("x"), profile.get_shape("y")) == ([(1, 3), (2, 3), (4, 3)], [])
    for wrong in [(5, 3), (1,), (-1, 3)]:
        with pytest.raises(RuntimeError, match="'x'"):
            profile.set_shape("x", wrong, (2, 3), (4, 3))


def test_config_reads_back(bench):
    config = trt.IBuilderConfig(bench.logger)
    config.set_flag(trt.BuilderFlag.FP16)
    config.max_workspace_size = 1 << 20
    config.set_memory_pool_limit(trt.MemoryPoolType.DLA_MANAGED_SRAM, 5000)
    assert config.flags == 0b1000001
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 1 << 20
    assert "power of two" in bench.logger.text


def test_enumerations_list_their_entries_as_pybind11s_do():
    assert getattr(trt.TopKOperation.MIN, "__entries") == {
        "MAX": (trt.TopKOperation.MAX, None),
        "MIN": (trt.TopKOperation.MIN, None),
    }
    assert trt.tensorrt.DataType is trt.DataType
