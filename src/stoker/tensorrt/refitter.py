"""`Refitter`: new weights for an engine that was built with REFIT."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from stoker import runtime
from stoker.compiler.regeneration import regenerate
from stoker.errors import ModelError, OptionError
from stoker.runtime import InputError, StokerError
from stoker.runtime.engine_file import EngineFile
from stoker.runtime.host import address_of
from stoker.runtime.tensorrt import ErrorCode, ICudaEngine, ILogger, TensorLocation, Weights, WeightsRole
from stoker.runtime.tensorrt.buffers import current
from stoker.runtime.tensorrt.memory import as_weights
from stoker.runtime.tensorrt.reporting import Reporter, fails_with, idle_setting
from stoker.runtime.tensors import RawTensor
from stoker.spelling import suggestion

from .emitter import WEIGHTS_LAYER, WEIGHTS_NAME, WEIGHTS_ROLE
from .parser import ErrorList, FilePath, ParserError, read_flat_model
from .refittable import Source
from .relaying import relayed_to
from .tensor import checked

_KERNEL_AND_BIAS = (WeightsRole.KERNEL, WeightsRole.BIAS)
# The roles of a parsed node's inputs, from the second on.
_ROLES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), _KERNEL_AND_BIAS),
    "BatchNormalization": (WeightsRole.SCALE, WeightsRole.SHIFT),
}


def _initializers(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for graph in model.graphs():
        yield from ((each, each.const_value) for each in graph.initializers.values() if each.const_value is not None)


class Refitter(Reporter):
    """A refit folds the model's weights again, so any weights may change without the others."""

    max_threads = idle_setting("max_threads", 1)

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        super().__init__(logger)
        self.logger = logger
        self.weights_validation = True
        self._engine: ICudaEngine = checked("engine", engine, ICudaEngine)
        self._source = Source.of(engine._plan()) if engine.refittable else None
        self._values: dict[str, list[ir.Value]] = defaultdict(list)
        self._roles: dict[tuple[str, WeightsRole], str] = {}
        self._given: dict[str, tuple[Weights, TensorLocation]] = {}
        if self._source is None:
            self._fail("Refitter", _not_refittable())
        else:
            for value, tensor in _initializers(self._source.model):
                self._index(value, tensor)

    def _index(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        tags = tensor.metadata_props
        name = tags.get(WEIGHTS_NAME, value.name or "")
        is_structural = tensor.dtype in (ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.DOUBLE) or not tensor.size
        if not name or (is_structural and WEIGHTS_ROLE not in tags):
            return
        self._values[name].append(value)
        if WEIGHTS_ROLE in tags:
            self._roles[tags[WEIGHTS_LAYER], WeightsRole.__members__.get(tags[WEIGHTS_ROLE], WeightsRole.ANY)] = name
            return
        for node, position in value.uses():
            roles = _ROLES.get(node.op_type, ())
            if 1 <= position <= len(roles):
                self._roles[node.name or "", roles[position - 1]] = name

    def _prototype(self, name: str) -> NDArray[Any]:
        if self._source is None:
            raise _not_refittable()
        if name not in self._values:
            raise InputError(f"the engine has no weights named '{name}'.{suggestion(name, self._values)}")
        tensor = self._values[name][0].const_value
        assert tensor is not None
        return tensor.numpy()

    def get_all_weights(self) -> list[str]:
        return list(self._values)

    def get_missing_weights(self) -> list[str]:
        return []

    def get_all(self) -> tuple[list[str], list[WeightsRole]]:
        return [layer for layer, _ in self._roles], [role for _, role in self._roles]

    def get_missing(self) -> tuple[list[str], list[WeightsRole]]:
        return [], []

    @fails_with(False)
    def set_named_weights(self, name: str, weights: Any, location: TensorLocation = TensorLocation.HOST) -> bool:
        given, old = as_weights(weights), self._prototype(name)
        dtype = given.numpy().dtype
        if given.size != old.size or (dtype != old.dtype and not dtype.kind == old.dtype.kind == "f"):
            raise InputError(f"'{name}' has {old.size} {old.dtype} values, and {given.size} {dtype} ones were given.")
        self._given[name] = given, location
        return True

    @fails_with(False)
    def set_weights(self, layer_name: str, role: WeightsRole, weights: Any) -> bool:
        if (layer_name, role) not in self._roles:
            raise InputError(f"the engine has no layer '{layer_name}' with {role.name} weights. See get_all().")
        return self.set_named_weights(self._roles[layer_name, role], weights)

    def get_named_weights(self, weights_name: str) -> Weights:
        return self._given.get(weights_name, (Weights(),))[0]

    def get_weights_location(self, weights_name: str) -> TensorLocation:
        return self._given.get(weights_name, (None, TensorLocation.HOST))[1]

    @fails_with(Weights())
    def get_weights_prototype(self, weights_name: str) -> Weights:
        return Weights(np.zeros_like(self._prototype(weights_name)))

    def unset_named_weights(self, weights_name: str) -> bool:
        return self._given.pop(weights_name, None) is not None

    @fails_with(False)
    def refit_cuda_engine(self) -> bool:
        """The engine's contexts see the new weights from their next run. None of them may be running."""
        if self._source is None:
            raise _not_refittable()
        with contextlib.ExitStack() as undo, relayed_to(self._logger):
            for name, (weights, location) in self._given.items():
                flat = self._on_host(weights, location)
                for value in self._values[name]:
                    old = value.const_value
                    assert old is not None
                    values = flat.astype(old.dtype.numpy()).reshape(old.shape.numpy())
                    undo.callback(setattr, value, "const_value", old)
                    value.const_value = ir.Tensor(values, name=value.name, metadata_props=dict(old.metadata_props))
            file, plan = self._source.refit(self._engine._description.engine.file)
            # A context sets itself up when it first runs, so a warm-up would be lost.
            self._engine._become(plan, runtime.load(file, regenerate=_regenerate, warm_up=False))
            undo.pop_all()
        return True

    def refit_cuda_engine_async(self, stream_handle: Any) -> bool:
        return self.refit_cuda_engine()

    def _on_host(self, weights: Weights, location: TensorLocation) -> NDArray[Any]:
        view, gpu = weights.numpy(), self._engine._description.program.gpu
        if gpu is None or location is TensorLocation.HOST:
            return view
        with current(gpu):
            gpu.driver.call("cuCtxSynchronize")
            return RawTensor(address_of(view), view.dtype, view.shape, gpu).read()


def _regenerate(file: EngineFile, _: str) -> EngineFile:
    return regenerate(file, "auto", None)


def _not_refittable() -> StokerError:
    return OptionError("the engine is not refittable. Build it with BuilderFlag.REFIT.")


class OnnxParserRefitter(ErrorList):
    """Gives a refitter the weights of a model with the same names."""

    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        super().__init__(logger)
        self._refitter: Refitter = checked("refitter", refitter, Refitter)

    def refit_from_file(self, model: FilePath) -> bool:
        return self._refit(Path(model), model)

    def refit_from_bytes(self, model: Any, path: FilePath | None = None) -> bool:
        return self._refit(bytes(memoryview(model)), path)

    def _refit(self, source: bytes | Path, path: FilePath | None) -> bool:
        try:
            model = read_flat_model(source, path)
        except ModelError as error:
            return self._refuse([ParserError(ErrorCode.MODEL_DESERIALIZE_FAILED, str(error))])
        LiftConstantsToInitializersPass(size_limit=0)(model)
        names = set(self._refitter.get_all_weights())
        found = {value.name or "": tensor for value, tensor in _initializers(model) if value.name in names}
        if not found:
            return self._refuse([ParserError(ErrorCode.REFIT_FAILED, "The model has none of the engine's weights.")])
        unfit = [
            ParserError(ErrorCode.REFIT_FAILED, f"The weights '{name}' do not fit the engine.")
            for name, tensor in found.items()
            if not self._refitter.set_named_weights(name, np.ascontiguousarray(tensor.numpy()))
        ]
        return not unfit or self._refuse(unfit)
