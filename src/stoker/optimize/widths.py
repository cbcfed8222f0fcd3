"""In which types a graph's values are stored and multiplied."""

from __future__ import annotations

from stoker.ir.dtypes import DType
from stoker.ir.graph import Node, Value


class Widths:
    """Every value as the graph types it. A lower precision overrides these; kernels still compute in float32."""

    def stored(self, value: Value) -> DType:
        """The type of the value in memory, should fusion put it there."""
        return value.dtype

    def is_coarse(self, value: Value) -> bool:
        """Whether it is an activation on its way to a product of 16 bits, and needs no more digits than FP16 has."""
        return False

    def multiplied(self, anchor: Node, operand: Value) -> DType:
        """The type in which a MatMul, Conv or Attention takes an operand."""
        return operand.dtype

    def rounded_to(self, anchor: Node) -> DType:
        """The type that its operands are rounded to, which is narrower where a CPU imitates a GPU."""
        return anchor.inputs[0].dtype
