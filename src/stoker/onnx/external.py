"""Weights in external files. A file is mapped once, however many tensors it holds, and is not kept open."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir

from stoker.ir.dtypes import Array

# A process may have only some 65,000 maps.
_SMALLEST_MAPPED = 1 << 16

# Python's own `mmap` holds a descriptor for as long as the map lives.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def _contents(path: str) -> Array:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size < _SMALLEST_MAPPED:
            return np.frombuffer(file.read(), np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


class _SharingTensor(onnx_ir.ExternalTensor):
    """One that takes its bytes from `files`, which all the tensors of a model share."""

    def __init__(self, tensor: onnx_ir.ExternalTensor, folder: Path, files: dict[str, Array]) -> None:
        place = tensor.location, tensor.offset, tensor.length
        super().__init__(*place, tensor.dtype, shape=tensor.shape, name=tensor.name, base_dir=folder)
        self._files = files

    def _bytes(self) -> Array:
        if self.path not in self._files:
            # Loading a tensor of no elements applies the library's checks on the path, and maps nothing.
            nothing = onnx_ir.Shape([0])
            onnx_ir.ExternalTensor(
                self.location, 0, 0, self.dtype, shape=nothing, name="", base_dir=self.base_dir
            ).numpy()
            self._files[self.path] = _contents(self.path)
        start = self.offset or 0
        data = self._files[self.path][start : start + self.nbytes]
        if start < 0 or data.size != self.nbytes:
            raise ValueError(f"'{self.location}' does not have {self.nbytes} bytes from offset {start} on")
        return data

    def tobytes(self) -> bytes:
        return self._bytes().tobytes()

    def numpy(self) -> Array:
        shape = self.shape.numpy()
        if self.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=self.dtype, dims=shape, raw_data=self.tobytes())
            return onnx_ir.serde.TensorProtoTensor(packed).numpy()
        return self._bytes().view(self.dtype.numpy()).reshape(shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)


def find_external_data(model: onnx_ir.Model, folder: Path) -> None:
    """Have the model's external tensors read their files, which lie under `folder`, when they are first used."""
    files: dict[str, Array] = {}
    graphs: list[onnx_ir.Graph | onnx_ir.Function] = [model.graph, *model.functions.values()]
    nodes = [node for graph in graphs for node in onnx_ir.traversal.RecursiveGraphIterator(graph)]
    holders = [model.graph]
    for node in nodes:
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, onnx_ir.ExternalTensor):
                node.attributes[name] = onnx_ir.AttrTensor(name, _SharingTensor(attribute.value, folder, files))
            elif isinstance(attribute.value, onnx_ir.Graph):
                holders.append(attribute.value)
    for value in (value for graph in holders for value in graph.initializers.values()):
        if isinstance(value.const_value, onnx_ir.ExternalTensor):
            value.const_value = _SharingTensor(value.const_value, folder, files)
