"""How a rewrite is written: a function that drafts layers in place of one, or declines by returning None."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from stoker.dla.eligibility import Target
from stoker.dla.network import Layer, Network, Tensor
from stoker.dla.writing import in_opset, to_node
from stoker.onnx.writing import value_info

_DRAFT_OPSET = 13
# Shape inference reads sizes and scales, which are small; weights would be copied for nothing.
_LARGEST_SHAPE_DATA = 8

Operand = Tensor | np.ndarray | float | None


class Draft:
    """The layers that are to replace `layer`. Their names start with its name."""

    def __init__(self, layer: Layer, network: Network, target: Target) -> None:
        self.layer = layer
        self.network = network
        self.target = target
        self.layers: list[Layer] = []

    def add(self, op: str, *operands: Operand, **attributes: Any) -> Tensor:
        """Adds a layer of opset 13. Floating-point constants take the type of the first variable operand."""
        return self._append(op, operands, attributes, _DRAFT_OPSET)[0]

    def again(self, *operands: Operand, **changes: Any) -> Tensor:
        """Adds the layer's own operation on other operands. An attribute changed to None is dropped."""
        attributes = {key: value for key, value in {**self.layer.attributes, **changes}.items() if value is not None}
        return self._append(self.layer.op, operands, attributes, self.layer.opset)[0]

    def adapt(self, op: str, *operands: Operand, **attributes: Any) -> Tensor:
        """Adds an adapter, which need not be eligible for the DLA, and which its inverse next door cancels."""
        return self._append(op, operands, attributes, _DRAFT_OPSET, adapter=True)[0]

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.shape == tuple(shape):
            return x
        if x.constant is not None:
            return self._constant(f"{len(self.layers)}_{x.name}", x.constant.reshape(shape))
        return self.adapt("Reshape", x, integers(shape))

    def split(self, x: Tensor, axis: int, sizes: Sequence[int], *, adapter: bool = True) -> tuple[Tensor, ...]:
        return self._append("Split", [x], {"axis": axis, "split": list(sizes)}, _DRAFT_OPSET, adapter, len(sizes))

    def slice(self, x: Tensor, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int]) -> Tensor:
        return self.add("Slice", x, integers(starts), integers(ends), integers(axes))

    def swap(self, x: Tensor, axis: int) -> Tensor:
        """Exchanges `axis` with the channel axis."""
        if axis == 1:
            return x
        if x.constant is not None:
            return self._constant(f"swapped_{x.name}", x.constant.swapaxes(1, axis))
        order = list(range(x.rank))
        order[1], order[axis] = axis, 1
        return self.add("Transpose", x, perm=order)

    def finish(self, results: Sequence[Tensor]) -> list[Layer]:
        """The drafted layers, with `results` reshaped to the replaced layer's outputs and standing in for them."""
        renamed: dict[Tensor | None, Tensor] = {}
        for result, output in zip(results, self.layer.outputs, strict=False):
            if not output.name:
                continue
            drafted = any(result in layer.outputs for layer in self.layers) and result not in renamed
            fits = drafted and result.shape == output.shape
            renamed[result if fits else self.adapt("Reshape", result, integers(output.shape))] = output
        return [
            replace(
                layer,
                inputs=tuple(renamed.get(tensor, tensor) for tensor in layer.inputs),
                outputs=tuple(renamed.get(tensor, tensor) for tensor in layer.outputs),
            )
            for layer in self.layers
        ]

    def _constant(self, role: str, value: np.ndarray) -> Tensor:
        shape = "x".join(map(str, value.shape))
        return Tensor(f"{self.layer.name}/{role}_{shape}", value.dtype, value.shape, value)

    def _append(
        self,
        op: str,
        operands: Sequence[Operand],
        attributes: dict[str, Any],
        opset: int,
        adapter: bool = False,
        outputs: int = 1,
    ) -> tuple[Tensor, ...]:
        role = f"{op}_{len(self.layers)}"
        name = f"{self.layer.name}/{role}"
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Tensor))
        inputs: list[Tensor | None] = []
        for index, operand in enumerate(operands):
            if operand is not None and not isinstance(operand, Tensor):
                value = np.asarray(operand)
                keeps_type = value.dtype.kind == "i" or op == "Resize"
                operand = self._constant(f"{role}/{index}", value if keeps_type else value.astype(dtype, copy=False))
            inputs.append(operand)
        unknown = tuple(Tensor(f"{name}:{index}", dtype, None) for index in range(outputs))
        pin = None if adapter else self.layer.pin
        adapter = adapter or self.layer.adapter
        layer = Layer(name, op, tuple(inputs), unknown, attributes, opset, self.layer.source, pin, adapter)
        self.layers.append(replace(layer, outputs=_inferred_outputs(layer)))
        return self.layers[-1].outputs


def integers(values: ArrayLike) -> np.ndarray:
    return np.array(values, np.int64)


def _inferred_outputs(layer: Layer) -> tuple[Tensor, ...]:
    (written,) = in_opset(layer, layer.opset)
    types = {x.name: value_info(x.name, x.dtype, x.sizes).type for x in written.operands}
    data = {
        tensor.name: numpy_helper.from_array(tensor.constant)
        for tensor in written.operands
        if tensor.constant is not None and (tensor.size <= _LARGEST_SHAPE_DATA or layer.op == "Split")
    }
    schema = onnx.defs.get_schema(layer.op, layer.opset)
    inferred = onnx.shape_inference.infer_node_outputs(schema, to_node(written), types, data)
    found = {tensor.name: inferred[tensor.name].tensor_type for tensor in layer.outputs}
    return tuple(
        Tensor(
            name,
            helper.tensor_dtype_to_np_dtype(kind.elem_type),
            tuple(size.dim_value if size.HasField("dim_value") else None for size in kind.shape.dim),
        )
        for name, kind in found.items()
    )


RewriteFunction = Callable[[Layer, Draft], Tensor | Sequence[Tensor] | None]


@dataclass(frozen=True)
class Rewrite:
    """Applies to `ops` (any, if empty) that break one of the rules in `faults` (any or none, if empty)."""

    function: RewriteFunction
    ops: tuple[str, ...]
    faults: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", " ")


REWRITES: list[Rewrite] = []


_Function = TypeVar("_Function", bound=RewriteFunction)


def rewrite(*ops: str, faults: Sequence[str] = ()) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        REWRITES.append(Rewrite(function, ops, tuple(faults)))
        return function

    return register
