"""I/O binding: running on memory that the application holds, on the host or on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stoker.onnxruntime.values import OrtValue, dtype_of, gpu_named
from stoker.runtime.cuda import Gpu


class IOBinding:
    def __init__(self, session: Any) -> None:
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | Gpu | None] = {}
        """Where each goes: into this value, or into a new one on this device."""
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = OrtValue.ortvalue_from_numpy(arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._inputs[name] = OrtValue._at(gpu_named(device_type, device_id), dtype_of(element_type), shape, buffer_ptr)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        gpu = gpu_named(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = gpu
        elif element_type is None or shape is None:
            raise ValueError("`element_type` and `shape` are to be provided if pre-allocated memory is provided")
        else:
            self._outputs[name] = OrtValue._at(gpu, dtype_of(element_type), shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """Waits for what was queued on the default stream of each bound input's GPU."""
        for gpu in {value._gpu for value in self._inputs.values()}:
            if gpu is not None:
                with gpu:
                    gpu.synchronize(0)

    def synchronize_outputs(self) -> None:
        """A run has waited for its outputs already."""
