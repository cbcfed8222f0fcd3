"""Writing ONNX nodes, for the layers that are built by hand."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike, NDArray

from stoker.onnx.writing import GraphBuilder, element_type
from stoker.runtime.tensorrt import Weights

from .records import Facts, NetworkError, weights_identity

# The nodes written here are valid in this operator set and in every later one.
OPSET = 21
# Tags on the initializers of hand-built layers, by which a refitter finds them.
WEIGHTS_LAYER, WEIGHTS_ROLE, WEIGHTS_NAME = "stoker.layer", "stoker.role", "stoker.weights"


class Operand(str):
    """The name of a layer's input, which also knows its type and shape."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    rank: int
    constant: NDArray[Any] | None

    def __new__(cls, name: str, facts: Facts) -> Operand:
        operand = super().__new__(cls, name)
        operand.dtype, operand.shape, operand.rank = facts.dtype, facts.shape, len(facts.shape)
        operand.constant = facts.constant
        return operand

    def axes_in(self, mask: int) -> list[int]:
        if mask <= 0 or mask >> self.rank:
            raise NetworkError(f"axes is a bit mask, and {mask:#b} does not choose among the {self.rank} of '{self}'")
        return [axis for axis in range(self.rank) if mask >> axis & 1]

    def axis_in(self, mask: int) -> int:
        axes = self.axes_in(mask)
        if len(axes) != 1:
            raise NetworkError(f"axes must have exactly one bit set, as in 1 << axis, but is {mask:#b}")
        return axes[0]


class Emitter(GraphBuilder):
    """Also writes weights that a refitter can find, and the idioms that layers share."""

    def __init__(self, reserved: set[str], weight_names: dict[tuple[int, int], str]) -> None:
        super().__init__(reserved)
        self._weight_names = weight_names

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = np.int64) -> str:
        name = super().constant(np.asarray(value).astype(dtype))
        self.initializers[name].metadata_props[WEIGHTS_NAME] = ""
        return name

    def weights(self, role: str, weights: Weights, shape: Sequence[int], dtype: DTypeLike | None = None) -> str:
        """An initializer named by `set_weights_name`, or else `LAYER.role`. One size in `shape` may be -1."""
        values = weights.numpy()
        known = math.prod(size for size in shape if size != -1)
        if values.size != known and not (-1 in shape and known and values.size and values.size % known == 0):
            raise NetworkError(f"its {role} has {values.size} values, which do not fill the shape {list(shape)}")
        wanted = self._weight_names.get(weights_identity(values), f"{self.prefix}.{role}")
        name, tags = self.unique(wanted), {WEIGHTS_LAYER: self.prefix, WEIGHTS_ROLE: role.upper(), WEIGHTS_NAME: wanted}
        values = values.reshape(shape).astype(values.dtype if dtype is None else dtype, copy=False)
        self.initializers[name] = ir.Tensor(values, name=name, metadata_props=tags)
        return name

    def cast(self, value: str, dtype: DTypeLike) -> str:
        if isinstance(value, Operand) and value.dtype == np.dtype(dtype):
            return value
        if isinstance(value, Operand) and value.constant is not None and value.dtype.kind == "i":
            return self.constant(value.constant, dtype)  # ONNX's operators want axes to be constants themselves.
        return self.op("Cast", value, to=element_type(dtype))

    def integers(self, tensor: str | None, otherwise: ArrayLike) -> str:
        """A setting that an optional input overrides, as int64."""
        return self.constant(otherwise) if tensor is None else self.cast(tensor, np.int64)

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", value, self.constant(shape))

    def unsqueeze(self, value: str, axes: Sequence[int]) -> str:
        return self.op("Unsqueeze", value, self.constant(axes)) if axes else value

    def pick(self, vector: str, index: int) -> str:
        return self.op("Gather", vector, self.constant(index))

    def size(self, value: str, axis: int) -> str:
        return self.pick(self.op("Shape", value), axis)

    def count_to(self, limit: str) -> str:
        return self.op("Range", self.constant(0), limit, self.constant(1))

    def along(self, vector: str, axis: int, rank: int) -> str:
        """Shapes a vector so that it broadcasts along one axis."""
        return self.unsqueeze(vector, [other for other in range(rank) if other != axis])

    @contextmanager
    def subgraph(self) -> Iterator[list[onnx.NodeProto]]:
        """Diverts the nodes written inside the block into a list of their own."""
        outer, prefix = self.nodes, self.prefix
        self.nodes = []
        try:
            yield self.nodes
        finally:
            self.nodes, self.prefix = outer, prefix
