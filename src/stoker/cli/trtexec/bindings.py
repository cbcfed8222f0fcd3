"""A context with its inputs filled and its outputs allocated."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import stoker.tensorrt as trt
from stoker.cli.trtexec import files, log
from stoker.cli.trtexec.arguments import Options
from stoker.cli.trtexec.values import Shape, check_names, lookup
from stoker.errors import OptionError
from stoker.runtime import RunError
from stoker.runtime.cuda import Gpu
from stoker.runtime.host import address_of, array_at, byte_count, check_fits
from stoker.runtime.tables import CACHE_FLAG
from stoker.runtime.tensorrt.buffers import Block
from stoker.runtime.tensorrt.dtypes import to_numpy_dtype
from stoker.runtime.tensors import RawTensor
from stoker.samples import made_up_inputs

Array = NDArray[Any]


def spelled(shape: Shape) -> str:
    return "x".join(map(str, shape))


def read_raw(path: Path, name: str, dtype: np.dtype[Any], shape: Shape) -> Array:
    data, expected = files.read(path, f"the values of {name} from"), byte_count(dtype, shape)
    if len(data) != expected:
        raise OptionError(
            f"Unexpected file size for {name}: '{path}' has {len(data)} bytes, and {spelled(shape) or 'one value'} "
            f"of {dtype} takes {expected}. Write the raw values alone, as NumPy's tofile() does."
        )
    return np.frombuffer(data, dtype).reshape(shape)


class Bindings(trt.IOutputAllocator):
    """On a GPU, its CUDA context must be current. Outputs whose size depends on the data grow as they need."""

    def __init__(self, engine: trt.ICudaEngine, options: Options, gpu: Gpu | None) -> None:
        context = engine.create_execution_context()
        if context is None:
            raise RunError("Unable to create an execution context")
        self.context, self.gpu = context, gpu
        self._engine = engine
        self._blocks: dict[str, tuple[Block, int]] = {}
        self._values: dict[str, Array] = {}
        names = [binding.name for binding in engine._description.bindings]
        self.inputs = [name for name in names if engine.get_tensor_mode(name) is trt.TensorIOMode.INPUT]
        self.outputs = names[len(self.inputs) :]
        engine._description.check_profile(options["useProfile"])
        context.set_optimization_profile_async(options["useProfile"], 0)
        self._set_shapes(options)
        self._fill_inputs(options)
        for name in self.outputs:
            if -1 in context.get_tensor_shape(name):
                context.set_output_allocator(name, self)
            else:
                context.set_tensor_address(name, self._allocate(name, context.get_max_output_size(name)))

    def _set_shapes(self, options: Options) -> None:
        engine, context, profile = self._engine, self.context, options["useProfile"]
        given = options["shapes"] or options.profiles.get(profile, {}).get("optShapes", {})
        check_names(given, self.inputs, "input tensor")
        for name in self.inputs:
            wanted = lookup(given, name)
            if engine.is_shape_inference_io(name):
                self._set_values(name, wanted, profile)
            elif not context.set_input_shape(
                name, engine.get_tensor_profile_shape(name, profile)[1] if wanted is None else wanted
            ):
                raise OptionError(f"The engine does not take this shape for {name}")
        context._execution.resolve()

    def _set_values(self, name: str, wanted: Shape | None, profile: int) -> None:
        shape = tuple(self._engine.get_tensor_shape(name))
        bounds = self._engine.get_tensor_profile_values(name, profile)
        values = wanted or (bounds[1] if bounds else [1] * math.prod(shape))
        if len(values) != math.prod(shape):
            raise OptionError(f"The shape input {name} holds {math.prod(shape)} values, not {len(values)}")
        self._values[name] = np.array(values).astype(self._dtype(name)).reshape(shape)
        self.context.set_tensor_address(name, address_of(self._values[name]))

    def _fill_inputs(self, options: Options) -> None:
        paths = options["loadInputs"] or {}
        check_names(paths, self.inputs, "input tensor")
        shapes = {name: self.tensor(name).shape for name in self.inputs}
        # trtexec's random integers would be out of range as indices, which Stoker does not let pass.
        safe, random = made_up_inputs(self._engine._description.engine, shapes), np.random.default_rng(0)
        for name, shape in shapes.items():
            dtype, path = self._dtype(name), lookup(paths, name)
            if name in self._values:
                if path is not None:
                    self._values[name][...] = read_raw(path, name, dtype, shape)
                continue
            if path is not None:
                values = read_raw(path, name, dtype, shape)
            elif dtype.kind == "b" and name != CACHE_FLAG:
                values = np.asarray(random.integers(0, 2, shape, dtype))
            else:
                values = safe[name] if dtype.kind in "iub" else np.asarray(random.uniform(-1, 1, shape)).astype(dtype)
            self.context.set_tensor_address(name, self._allocate(name, values.nbytes))
            self.tensor(name).write(values)

    def announce(self, options: Options) -> None:
        for name in self.inputs:
            path = lookup(options["loadInputs"] or {}, name)
            if path or name not in self._values:
                log.info(f"Using {f'values loaded from {path}' if path else 'random values'} for input {name}")
        for kind, names in (("Input", self.inputs), ("Output", self.outputs)):
            for name in names:
                log.info(f"{kind} binding for {name} with dimensions {spelled(self.tensor(name).shape)} is created.")

    def _dtype(self, name: str) -> np.dtype[Any]:
        return to_numpy_dtype(self._engine.get_tensor_dtype(name))

    def _allocate(self, name: str, count: int) -> int:
        if name not in self._blocks or self._blocks[name][1] < count:
            self._blocks[name] = Block(self.gpu, count), count
        return self._blocks[name][0].address

    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        return self._allocate(tensor_name, size)

    def tensor(self, name: str) -> RawTensor:
        """As it lies in memory, so with its channels last if that is its format."""
        binding = self._engine._description.named(name)
        shape = binding.to_engine(self.context._execution.shape(binding), 1)
        address = self.context.get_tensor_address(name)
        return RawTensor(address, self._dtype(name), shape, None if name in self._values else self.gpu)


class Staging:
    """Page-locked host memory, to and from which a query's copies go."""

    def __init__(self, gpu: Gpu, stack: contextlib.ExitStack) -> None:
        self._gpu, self._stack = gpu, stack
        self._blocks: dict[str, tuple[int, int]] = {}

    def copies(self, bindings: Bindings, names: list[str]) -> Iterator[tuple[int, int, int]]:
        """The host address, the device address and the size of each."""
        for name in names:
            tensor = bindings.tensor(name)
            if tensor.gpu is None or not tensor.nbytes:
                continue
            if self._blocks.get(name, (0, 0))[1] < tensor.nbytes:
                check_fits(tensor.nbytes, f"a copy of {name}")
                address = self._gpu.allocate_pinned(tensor.nbytes)
                self._stack.callback(self._gpu.free_pinned, address)
                self._blocks[name] = address, tensor.nbytes
                array_at(address, tensor.dtype, tensor.shape)[...] = tensor.read()
            yield self._blocks[name][0], tensor.address, tensor.nbytes
