"""`stoker.tensorrt` as a board's TensorRT: with only the calls that one release has, and a DLA that fails on cue."""

import ctypes
import sys

import onnx

import stoker.tensorrt as trt

_NEWEST_OPSET = {"7.1.3": 11, "8.5.2": 17, "10.3.0": 20}
_BINDINGS = {"execute_async_v2", "get_binding_index", "build_engine", "max_workspace_size"}
_SINCE_8 = {"execute_async_v3", "set_tensor_address", "build_serialized_network", "set_memory_pool_limit"}
_LACKING = {"7.1.3": {*_SINCE_8, "Runtime.DLA_core", "num_DLA_cores"}, "8.5.2": set(), "10.3.0": _BINDINGS}
_OPERATORS_AFTER_8_5 = {"LayerNormalization", "GroupNormalization", "Col2Im", "DeformConv", "Gelu"}
_WRAPPED = trt.Builder, trt.Runtime, trt.IBuilderConfig, trt.ICudaEngine, trt.IExecutionContext, trt.OnnxParser

FAULTS = ("returns false", "raises", "only logs", "writes nothing", "writes half")


def _bare(x):
    return x._own if isinstance(x, _Part) else x


class _Part:
    """An object or a class of TensorRT's, as the release has it."""

    def __init__(self, board, own):
        vars(self).update(_board=board, _own=own)

    def _check(self, name):
        if not self._board.lacking.isdisjoint({name, f"{type(self._own).__name__}.{name}"}):
            raise AttributeError(name)

    def __setattr__(self, name, value):
        self._check(name)
        self._board.settings[f"{type(self._own).__name__}.{name}"] = value
        setattr(self._own, name, value)

    def __getattr__(self, name):
        self._check(name)
        found, hook = getattr(self._own, name), getattr(type(self._board), f"_{name}", None)
        if hook and not isinstance(self._own, type):
            return _Part(self._board, lambda *arguments: hook(self._board, found, *arguments))
        return _Part(self._board, found) if callable(found) else found

    def __call__(self, *arguments):
        result = self._own(*map(_bare, arguments))
        return _Part(self._board, result) if isinstance(result, _WRAPPED) else result


class StandIn:
    """`fault()` gives one of `FAULTS` for each run, or None. `refuses(model)` decides for each build."""

    def __init__(self, monkeypatch, board="jetson-xavier", release="8.5.2"):
        self.__version__, self.lacking = release, _LACKING[release]
        self.fault, self.refuses = lambda: None, lambda model: False
        self.models, self.settings, self.streams, self._addresses = [], {}, set(), []
        self.Builder, self.OnnxParser = _Part(self, trt.Builder), _Part(self, trt.OnnxParser)
        monkeypatch.setenv("STOKER_TARGET", board)
        monkeypatch.setitem(sys.modules, "tensorrt", self)

    def __getattr__(self, name):
        return getattr(trt, name)

    def Runtime(self, logger):
        self._logger = logger
        return _Part(self, trt.Runtime(logger))

    def _parse(self, parse, content):
        model = onnx.load_model_from_string(content)
        self.models.append(model)
        is_old = self.__version__ != "10.3.0" and any(x.op_type in _OPERATORS_AFTER_8_5 for x in model.graph.node)
        return not is_old and model.opset_import[0].version <= _NEWEST_OPSET[self.__version__] and parse(content)

    def _build_engine(self, build, network, config):
        if self.refuses(self.models[-1]):
            self._logger.log(trt.ILogger.Severity.ERROR, "Could not find any implementation for node {ForeignNode}.")
            return None
        return build(network, config)

    _build_serialized_network = _build_engine

    def _set_tensor_address(self, set_address, name, address):
        self._addresses = [address]
        return set_address(name, address)

    def _execute_async_v2(self, execute, bindings, stream):
        self._addresses = bindings
        return self._execute_async_v3(lambda stream: execute(bindings, stream), stream)

    def _execute_async_v3(self, execute, stream):
        fault = self.fault()
        self.streams.add(stream)
        if fault == "raises":
            raise RuntimeError("NvMediaDlaSubmit failed")
        if fault in ("returns false", "writes nothing"):
            return fault == "writes nothing"
        execute(stream)
        if fault is not None:
            # What the DLA's own buffer held before, or what was in ours.
            self._overwrite(self._addresses[-1] + 64, 0x3C if fault == "only logs" else 0xFF, 64, stream)
        if fault == "only logs":
            self._logger.log(trt.ILogger.Severity.ERROR, "Failed to submit program to DLA engine.")
        return True

    @staticmethod
    def _overwrite(address, byte, count, stream):
        from stoker.runtime.cuda import find_gpu

        if gpu := find_gpu():
            gpu.driver.call("cuMemsetD8Async", address, byte, count, stream)
        else:
            ctypes.memset(address, byte, count)
