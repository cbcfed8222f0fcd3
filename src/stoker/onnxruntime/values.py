"""`OrtValue`: a tensor on the host or on a GPU."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.onnxruntime.descriptions import type_name
from stoker.runtime.cuda import Gpu
from stoker.runtime.dlpack import borrow
from stoker.runtime.host import address_of, array_at, byte_count
from stoker.runtime.tensors import RawTensor

Array = NDArray[Any]
_DLPACK_CUDA = 2


@functools.cache
def gpu_named(device_type: str, device_id: int) -> Gpu | None:
    if device_type.lower() not in ("cpu", "cuda"):
        raise RuntimeError(f"Unsupported device type: {device_type}. Stoker has 'cpu' and 'cuda'.")
    return Gpu(ordinal=device_id) if device_type.lower() == "cuda" else None


def dtype_of(element_type: Any) -> np.dtype[Any]:
    """From a NumPy type, or from the number of one of ONNX's."""
    if isinstance(element_type, int):
        import onnx

        element_type = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    dtype: np.dtype[Any] = np.dtype(element_type)
    return dtype


def _free(gpu: Gpu, address: int) -> None:
    with gpu:
        gpu.free(address)


class OrtValue:
    """`owner` is whatever keeps the memory alive. A fallback's sequences and maps are held as they are."""

    def __init__(self, content: Any, owner: object = None) -> None:
        self._content, self._owner = content, owner

    @classmethod
    def _at(cls, gpu: Gpu | None, dtype: np.dtype[Any], shape: Sequence[int], address: int | None = None) -> OrtValue:
        """In new memory, if there is no address."""
        shape = tuple(map(int, shape))
        if gpu is None:
            return cls(np.zeros(shape, dtype) if address is None else array_at(address, dtype, shape))
        if address is not None:
            return cls(RawTensor(address, dtype, shape, gpu))
        with gpu:
            value = cls._at(gpu, dtype, shape, gpu.allocate(byte_count(dtype, shape)))
        weakref.finalize(value, _free, gpu, value.data_ptr())
        return value

    def _on(self, gpu: Gpu | None) -> OrtValue:
        """Itself, or a copy."""
        if getattr(self._gpu, "ordinal", None) == getattr(gpu, "ordinal", None):
            return self
        copy = self._at(gpu, self._content.dtype, self.shape())
        copy.update_inplace(self)
        return copy

    @property
    def _gpu(self) -> Gpu | None:
        return self._content.gpu if isinstance(self._content, RawTensor) else None

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """On the host it shares a contiguous array's memory."""
        return cls(np.require(numpy_obj, requirements=["C", "A"]))._on(gpu_named(device_type, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        return cls.ortvalue_from_numpy(data.view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls._at(gpu_named(device_type, device_id), dtype_of(element_type), shape)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        kind, ordinal = data.__dlpack_device__()
        borrowed = borrow("the tensor", data, gpu_named("cuda" if kind == _DLPACK_CUDA else "cpu", ordinal), 1)
        if borrowed.strides is not None:
            raise RuntimeError("An OrtValue takes only a contiguous tensor.")
        return cls(borrowed.tensor if borrowed.tensor.gpu else borrowed.tensor.strided(None), borrowed)

    def numpy(self) -> Any:
        if self._gpu is None:
            return self._content if self._owner is None else self._content.copy()
        with self._gpu:
            return self._content.read()

    def update_inplace(self, data: Array | OrtValue) -> None:
        array = data.numpy() if isinstance(data, OrtValue) else data
        if (array.dtype, array.size) != (self._content.dtype, np.prod(self.shape())):
            raise RuntimeError(f"{array.dtype}{list(array.shape)} does not fit {self.data_type()}{self.shape()}.")
        if self._gpu is None:
            self._content[...] = array.reshape(self.shape())
            return
        with self._gpu:
            self._content.write(array.reshape(self.shape()))

    def data_ptr(self) -> int:
        return int(self._content.address) if self._gpu else address_of(self._content)

    def device_name(self) -> str:
        return "cuda" if self._gpu else "cpu"

    def shape(self) -> list[int]:
        return list(self._content.shape)

    def data_type(self) -> str:
        return type_name(self._content.dtype.name)

    def element_type(self) -> int:
        from stoker.onnx.writing import element_type

        return element_type(self._content.dtype)

    def tensor_size_in_bytes(self) -> int:
        return int(self._content.nbytes)

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray | RawTensor)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CUDA, self._gpu.ordinal) if self._gpu else (1, 0)

    def __dlpack__(self, **keywords: Any) -> Any:
        if self._gpu:
            raise BufferError("An OrtValue on a GPU is shared by its address: bind your own tensor's as the output.")
        return self._content.__dlpack__(**keywords)
