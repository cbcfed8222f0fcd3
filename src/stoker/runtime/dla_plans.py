"""Having the board's TensorRT compile a subgraph for the DLA, and run it.

Where the releases from 7.1 to 10.3 differ, this asks which call there is. None of this has met a DLA.
"""

import collections
import contextlib
import hashlib
import json
import logging
import os
from typing import Any, Deque, Dict, List, Mapping, Optional, Sequence

from .engine_file import save_atomically
from .errors import StokerError
from .host import cache_folder

_FORMAT = b"stoker-dla-plan 1\n"
_WORKSPACE_BYTES = 1 << 28
_ERRORS_QUOTED = 2
_log = logging.getLogger("stoker")
_relayed = logging.getLogger("tensorrt")  # Not Stoker's own, which `stoker.tensorrt` would pass on to this one again.


class DlaError(Exception):
    """TensorRT has refused something, or failed at it."""


class TensorRt:
    """The module, with a logger whose errors count. Some failures of the DLA are reported in no other way."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.error_count = 0
        self._latest: Deque[str] = collections.deque(maxlen=_ERRORS_QUOTED)
        grave = module.ILogger.Severity.INTERNAL_ERROR, module.ILogger.Severity.ERROR

        def log(_: object, severity: Any, message: str) -> None:
            _relayed.debug("%s", message)
            if severity in grave:
                self.error_count += 1
                self._latest.append(message)

        self.logger = type("Logger", (module.ILogger,), {"log": log})()

    def require(self, result: Any, what: str, since: int) -> Any:
        """The result of a call, unless it is None or False. `since` is how many errors there were before it."""
        if result is None or result is False:
            quoted = list(self._latest)[since - self.error_count :] if self.error_count > since else []
            raise DlaError(" ".join([f"{what}.", *quoted]))
        return result


class Loadable:
    """One subgraph, ready on a core. `described` is its entry in the engine's header."""

    def __init__(self, tensorrt: TensorRt, onnx: bytes, described: Mapping[str, Any], core: int, board: str) -> None:
        self._tensorrt, self._described, self._core = tensorrt, described, core
        self._names: List[str] = [*described["inputs"], *described["outputs"]]
        self._first_error = tensorrt.error_count
        self._runtime = runtime = tensorrt.module.Runtime(tensorrt.logger)
        cores = getattr(runtime, "num_DLA_cores", core + 1)
        if core >= cores:
            raise DlaError(f"there is no DLA core {core}: TensorRT sees {cores}.")
        if hasattr(runtime, "DLA_core"):
            runtime.DLA_core = core
        elif core:
            # Release 7 can load a plan only on the first core.
            self._engine = self._require(self._build(onnx, "build_engine"), "TensorRT could not build it")
            return
        settings = [tensorrt.module.__version__, board, described["ranges"], described["in_fp16"]]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode() + onnx).hexdigest()
        path = os.path.join(cache_folder(), "dla", f"{digest[:32]}.plan")
        kept = _recall(path)
        self._engine = runtime.deserialize_cuda_engine(kept) if kept else None
        if self._engine is None:
            plan = self._plan(onnx)
            _remember(path, plan)
            self._engine = self._require(runtime.deserialize_cuda_engine(plan), "TensorRT could not load it")

    def _require(self, result: Any, what: str) -> Any:
        return self._tensorrt.require(result, what, self._first_error)

    def _plan(self, onnx: bytes) -> bytes:
        if hasattr(self._tensorrt.module.Builder, "build_serialized_network"):
            return bytes(self._require(self._build(onnx, "build_serialized_network"), "TensorRT could not build it"))
        return bytes(self._require(self._build(onnx, "build_engine"), "TensorRT could not build it").serialize())

    def _build(self, onnx: bytes, method: str) -> Any:
        trt, logger, name = self._tensorrt.module, self._tensorrt.logger, self._described["name"]
        _log.warning("TensorRT is compiling %s for the DLA. That may take minutes, and is done once.", name)
        builder = trt.Builder(logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
        parser = trt.OnnxParser(network, logger)
        if not parser.parse(onnx):
            raise DlaError(f"TensorRT could not parse it. {parser.get_error(0) if parser.num_errors else ''}")
        config = builder.create_builder_config()
        if not hasattr(config, "set_memory_pool_limit"):
            config.max_workspace_size = _WORKSPACE_BYTES
        config.default_device_type, config.DLA_core = trt.DeviceType.DLA, self._core
        # The GPU brings plain tensors into the DLA's formats and back, which counts as falling back.
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
        config.set_flag(trt.BuilderFlag.FP16)
        layers = [network.get_layer(number) for number in range(network.num_layers)]
        if self._described["ranges"]:
            config.set_flag(trt.BuilderFlag.INT8)
            self._set_scales(network, layers)
        planned = [layer for layer in layers if layer.name in self._described["layers"]]
        refused = [layer.name for layer in planned if not config.can_run_on_DLA(layer)]
        if refused and len(refused) == len(planned):
            raise DlaError("the DLA takes none of its layers.")
        if refused:
            _log.warning("Against the plan, TensorRT keeps these layers on the GPU: %s.", ", ".join(refused))
        return getattr(builder, method)(network, config)

    def _set_scales(self, network: Any, layers: Sequence[Any]) -> None:
        ranges = self._described["ranges"]
        tensors = [network.get_input(number) for number in range(network.num_inputs)]
        for layer in layers:
            tensors += [layer.get_output(number) for number in range(layer.num_outputs)]
            if layer.name in self._described["in_fp16"]:
                layer.precision = self._tensorrt.module.float16
        for tensor in tensors:
            if tensor.name in ranges:
                tensor.set_dynamic_range(-ranges[tensor.name], ranges[tensor.name])

    def create_context(self) -> Any:
        since = self._tensorrt.error_count
        return self._tensorrt.require(self._engine.create_execution_context(), "TensorRT made no context", since)

    def enqueue(self, context: Any, addresses: Sequence[int], stream: int) -> None:
        """`addresses` are those of the inputs and then the outputs."""
        since, by_name = self._tensorrt.error_count, dict(zip(self._names, addresses))
        if hasattr(context, "execute_async_v3"):
            is_set = all(context.set_tensor_address(name, address) is not False for name, address in by_name.items())
            is_queued = is_set and context.execute_async_v3(stream)
        else:
            bindings: Dict[int, int] = {self._engine.get_binding_index(name): at for name, at in by_name.items()}
            is_queued = context.execute_async_v2([bindings[number] for number in range(len(bindings))], stream)
        self._tensorrt.require(is_queued, "TensorRT could not run it", since)


def _recall(path: str) -> Optional[bytes]:
    """TensorRT trusts a plan, so one that was damaged on disk must not reach it."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start, digest, plan = file.read(len(_FORMAT)), file.read(32), file.read()
        if start == _FORMAT and digest == hashlib.sha256(plan).digest():
            return plan
    return None


def _remember(path: str, plan: bytes) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        save_atomically(path, [_FORMAT, hashlib.sha256(plan).digest(), plan])
    except (OSError, StokerError) as error:
        _log.warning("The DLA's plan could not be kept for next time: %s Set XDG_CACHE_HOME to a folder.", error)
