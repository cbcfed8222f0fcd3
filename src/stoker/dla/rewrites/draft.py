"""How a rewrite is written: a function that drafts layers in place of one, or declines by returning None."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from stoker.dla.eligibility import Target
from stoker.dla.network import Network, PlanLayer, PlanTensor
from stoker.dla.writing import in_opset, to_node
from stoker.onnx.writing import value_info

_DRAFT_OPSET = 13
# Shape inference reads sizes and scales, which are small; weights would be copied for nothing.
_LARGEST_SHAPE_DATA = 8

Operand = PlanTensor | np.ndarray | float | None


class Draft:
    """The layers that are to replace `layer`. Their names start with its name."""

    def __init__(self, layer: PlanLayer, network: Network, target: Target) -> None:
        self.layer = layer
        self.network = network
        self.target = target
        self.layers: list[PlanLayer] = []

    def add(self, op: str, *operands: Operand, **attributes: Any) -> PlanTensor:
        """Adds a layer of opset 13. Floating-point constants take the type of the first variable operand."""
        return self._append(op, operands, attributes, _DRAFT_OPSET)[0]

    def again(self, *operands: Operand, **changes: Any) -> PlanTensor:
        """Adds the layer's own operation on other operands. An attribute changed to None is dropped."""
        attributes = {key: value for key, value in {**self.layer.attributes, **changes}.items() if value is not None}
        return self._append(self.layer.op, operands, attributes, self.layer.opset)[0]

    def adapt(self, op: str, *operands: Operand, **attributes: Any) -> PlanTensor:
        """Adds an adapter, which need not be eligible for the DLA, and which its inverse next door cancels."""
        return self._append(op, operands, attributes, _DRAFT_OPSET, adapter=True)[0]

    def reshape(self, x: PlanTensor, shape: Sequence[int]) -> PlanTensor:
        if x.shape == tuple(shape):
            return x
        if x.constant is not None:
            return self._constant(f"{len(self.layers)}_{x.name}", x.constant.reshape(shape))
        return self.adapt("Reshape", x, integers(shape))

    def split(self, x: PlanTensor, axis: int, sizes: Sequence[int], *, adapter: bool = True) -> tuple[PlanTensor, ...]:
        return self._append("Split", [x], {"axis": axis, "split": list(sizes)}, _DRAFT_OPSET, adapter, len(sizes))

    def slice(self, x: PlanTensor, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int]) -> PlanTensor:
        return self.add("Slice", x, integers(starts), integers(ends), integers(axes))

    def swap(self, x: PlanTensor, axis: int) -> PlanTensor:
        """Exchanges `axis` with the channel axis."""
        if axis == 1:
            return x
        if x.constant is not None:
            return self._constant(f"swapped_{x.name}", x.constant.swapaxes(1, axis))
        order = list(range(x.rank))
        order[1], order[axis] = axis, 1
        return self.add("Transpose", x, perm=order)

    def finish(self, results: Sequence[PlanTensor]) -> list[PlanLayer]:
        """The drafted layers, with `results` reshaped to the replaced layer's outputs and standing in for them."""
        renamed: dict[PlanTensor | None, PlanTensor] = {}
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

    def _constant(self, role: str, value: np.ndarray) -> PlanTensor:
        shape = "x".join(map(str, value.shape))
        return PlanTensor(f"{self.layer.name}/{role}_{shape}", value.dtype, value.shape, value)

    def _append(
        self,
        op: str,
        operands: Sequence[Operand],
        attributes: dict[str, Any],
        opset: int,
        adapter: bool = False,
        outputs: int = 1,
    ) -> tuple[PlanTensor, ...]:
        role = f"{op}_{len(self.layers)}"
        name = f"{self.layer.name}/{role}"
        dtype = next(operand.dtype for operand in operands if isinstance(operand, PlanTensor))
        inputs: list[PlanTensor | None] = []
        for index, operand in enumerate(operands):
            if operand is not None and not isinstance(operand, PlanTensor):
                value = np.asarray(operand)
                keeps_type = value.dtype.kind == "i" or op == "Resize"
                operand = self._constant(f"{role}/{index}", value if keeps_type else value.astype(dtype, copy=False))
            inputs.append(operand)
        unknown = tuple(PlanTensor(f"{name}:{index}", dtype, None) for index in range(outputs))
        pin = None if adapter else self.layer.pin
        adapter = adapter or self.layer.adapter
        layer = PlanLayer(name, op, tuple(inputs), unknown, attributes, opset, self.layer.source, pin, adapter)
        self.layers.append(replace(layer, outputs=_inferred_outputs(layer)))
        return self.layers[-1].outputs


def integers(values: ArrayLike) -> np.ndarray:
    return np.array(values, np.int64)


def _inferred_outputs(layer: PlanLayer) -> tuple[PlanTensor, ...]:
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
        PlanTensor(
            name,
            helper.tensor_dtype_to_np_dtype(kind.elem_type),
            tuple(size.dim_value if size.HasField("dim_value") else None for size in kind.shape.dim),
        )
        for name, kind in found.items()
    )


RewriteFunction = Callable[[PlanLayer, Draft], PlanTensor | Sequence[PlanTensor] | None]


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
